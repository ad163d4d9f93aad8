"""Makes the reference checkpoints with the `full` profile's recipes.

baseline -> subnet (FastNAS at 60M FLOPs) -> pruned (fine-tuned)
baseline -> distilled (two blocks removed, FastNAS at 36.9M FLOPs, then distilled) -> compact (int8)
transformer (a small vision transformer, trained from scratch; the one for shapes starts from CIFAR-10's)

With `--data shapes` it makes that set's own, with shorter schedules. An interrupted run resumes.

They train on 45,000 images, with Muon and cutout; the transformer with AdamW and neither. Each checkpoint's `record`
holds its results, measured in PyTorch. None has a control of its own: the other studies have them, at smaller budgets.
The transformer has hardly learned `shapes`, and serves there only to show the mechanics.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from course_utils import Recipe, load_checkpoint, measure, save_checkpoint
from course_utils.compression import blocks
from course_utils.compression.model_optimizer import require_model_optimizer
from course_utils.data import load_data
from course_utils.models import ResNet, VisionTransformer
from course_utils.profiles import PROFILES
from course_utils.run.steps import Step, StepContext, StepResult, StepRunner
from course_utils.run.techniques import distill_from_stage, prune_with_fastnas, quantize_to_int8, train_on_labels
from course_utils.storage.checkpoints import REFERENCE_FOLDER, SUFFIX
from studies.common import provenance, resume_file, run_study

COMPACT_FLOPS = 36.9e6  # those of Hinge's ResNet20
SLOWEST_BLOCKS = ("layer1.1", "layer1.2")  # with the most pixels and the fewest channels, as lesson 07 measures
TRANSFORMER = Recipe(epochs=24, learning_rate=3e-3, adamw=True, weight_decay=0.05, warmup=0.05, shift=2, check_every=2)


def shrink_and_distill(context: StepContext, recipe: Recipe) -> StepResult:
    """Remove the slowest blocks, prune with FastNAS, and distil from the baseline."""
    # Kept beside the resume state, which fits only these very weights. Another machine's search would differ.
    start_file = context.resume_file.with_suffix(SUFFIX)
    if not start_file.exists():
        assert isinstance(context.model, ResNet)
        shallow = blocks.remove(context.model, SLOWEST_BLOCKS)
        subnet = prune_with_fastnas(replace(context, model=shallow), COMPACT_FLOPS, divisor=16)
        save_checkpoint(subnet.model, start_file, context.data)
    small = load_checkpoint(start_file, context.data.name).model
    result = distill_from_stage(replace(context, model=small), "baseline", recipe)
    start_file.unlink()
    return replace(result, record={**result.record, "subnet_test_accuracy": measure.accuracy(small, context.data.test)})


def measured_step(name: str, technique: Callable[..., StepResult], **settings: Any) -> Step:
    """Return a step that also records its model's test results, and keeps its working files out of the output."""
    made_with = provenance()

    def run(context: StepContext) -> StepResult:
        state = resume_file(context.data.name, name)
        started = time.perf_counter()
        result = technique(replace(context, resume_file=state), **settings)
        record = {
            "seconds": time.perf_counter() - started,
            **result.record,
            "script": "studies/reference_checkpoints.py",
            "test_accuracy": measure.accuracy(result.model, context.data.test),
            "parameters": measure.count_parameters(result.model),
            "flops": measure.count_flops(result.model),
            **made_with,
        }
        state.unlink(missing_ok=True)
        return replace(result, record=record)

    return Step(name, run)


def make_checkpoints(source: str, out: Path) -> None:
    """Make the checkpoints that `out` lacks for this data."""
    require_model_optimizer()
    data = load_data(source)
    full = PROFILES["full"]
    training, tuning, distillation = full.baseline, full.fine_tuning, full.distillation
    compact_profile = full
    transformer: nn.Module = VisionTransformer(seed=full.seed)
    transformer_recipe = TRANSFORMER
    if data.name == "shapes":
        training = replace(training, epochs=3, muon_rate=0.03, warmup=0.1, cutout=0, check_every=0.5)
        tuning = replace(tuning, epochs=1, muon_rate=0.008, cutout=0, check_every=0.5)
        distillation = replace(tuning, muon_rate=0.012)
        compact_profile = replace(full, scan_images=1000, int8_tuning=PROFILES["quick"].int8_tuning)
        # From new weights, a transformer stays at chance on shapes for longer than this.
        transformer = load_checkpoint("transformer").model
        transformer_recipe = replace(TRANSFORMER, epochs=4, check_every=1)

    baseline = measured_step("baseline", train_on_labels, recipe=training)
    pruning = [
        measured_step("subnet", prune_with_fastnas, flops=60e6, divisor=16),
        measured_step("pruned", train_on_labels, recipe=tuning),
    ]
    compacting = [
        measured_step("distilled", shrink_and_distill, recipe=distillation),
        measured_step("compact", quantize_to_int8, recipe=compact_profile.int8_tuning),
    ]
    runner = StepRunner(out / data.name, data, full, full.seed)
    runner.run([baseline, *pruning], ResNet(seed=full.seed))
    replace(runner, profile=compact_profile).run([baseline, *compacting], ResNet(seed=full.seed))
    runner.run([measured_step("transformer", train_on_labels, recipe=transformer_recipe)], transformer)


if __name__ == "__main__":
    run_study(__doc__, REFERENCE_FOLDER, make_checkpoints)
