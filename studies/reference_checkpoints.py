"""Makes the reference checkpoints with the `full` profile's recipes.

baseline -> subnet (FastNAS at 60M FLOPs) -> pruned (fine-tuned)
baseline -> distilled (two blocks removed, FastNAS at 36.9M FLOPs, then distilled) -> compact (int8)
transformer (a small vision transformer, trained from scratch; the one for shapes starts from CIFAR-10's)

With `--data shapes` it makes that set's own, with shorter schedules. An interrupted run resumes.

They train on 45,000 images, with Muon and cutout; the transformer with AdamW and neither. Each checkpoint's `record`
holds its figures, measured in PyTorch. None has a control of its own: the other studies have them, at smaller budgets.
The transformer has hardly learned `shapes`, and serves there only to show the mechanics.
"""

from dataclasses import replace
from pathlib import Path

from torch import nn

from course_utils import Recipe, load_checkpoint, measure, save_checkpoint
from course_utils.compression import blocks
from course_utils.compression.model_optimizer import require_model_optimizer
from course_utils.data import load_data
from course_utils.models import ResNet, VisionTransformer
from course_utils.profiles import PROFILES
from course_utils.run.steps import Engine, Job, Made, Step
from course_utils.run.techniques import distilled, quantized, searched, trained
from course_utils.storage.checkpoints import REFERENCE_FOLDER, SUFFIX
from studies.common import Row, provenance, run_study, work_folder

COMPACT_FLOPS = 36.9e6  # those of Hinge's ResNet20
SLOWEST_BLOCKS = ("layer1.1", "layer1.2")  # with the most pixels and the fewest channels, as lesson 07 measures
TRANSFORMER = Recipe(epochs=24, learning_rate=3e-3, adamw=True, weight_decay=0.05, warmup=0.05, shift=2, check_every=2)


def shrunk_and_distilled(job: Job, recipe: Recipe) -> Made:
    # Kept beside the resume state, which fits only these very weights. Another machine's search would differ.
    start_file = job.resume_file.with_suffix(SUFFIX)
    if not start_file.exists():
        assert isinstance(job.model, ResNet)
        subnet = searched(replace(job, model=blocks.remove(job.model, SLOWEST_BLOCKS)), COMPACT_FLOPS, 16)
        save_checkpoint(subnet.model, start_file, job.data)
    small = load_checkpoint(start_file, job.data.name).model
    made = distilled(replace(job, model=small), "baseline", recipe)
    start_file.unlink()
    return replace(made, record={**made.record, "subnet_test_accuracy": measure.accuracy(small, job.data.test)})


def make_checkpoints(source: str, out: Path) -> None:
    require_model_optimizer()
    data, full, made_with = load_data(source), PROFILES["full"], provenance()
    training, tuning, teaching = full.baseline, full.fine_tuning, full.distillation
    for_compact, its_recipe = full, TRANSFORMER
    transformer: nn.Module = VisionTransformer(seed=full.seed)
    if data.name == "shapes":
        training = replace(training, epochs=3, muon_rate=0.03, warmup=0.1, cutout=0, check_every=0.5)
        tuning = replace(tuning, epochs=1, muon_rate=0.008, cutout=0, check_every=0.5)
        teaching = replace(tuning, muon_rate=0.012)
        # From new weights, a transformer stays at chance on shapes for longer than this.
        transformer, its_recipe = load_checkpoint("transformer").model, replace(TRANSFORMER, epochs=4, check_every=1)
        for_compact = replace(full, scan_images=1000, int8_tuning=PROFILES["quick"].int8_tuning)

    def figures(model: nn.Module) -> Row:
        return {
            "script": "studies/reference_checkpoints.py",
            "test_accuracy": measure.accuracy(model, data.test),
            "parameters": measure.count_parameters(model),
            "flops": measure.count_flops(model),
            **made_with,
        }

    def resume_file(name: str) -> Path:
        return work_folder() / f"{data.name}-{name}.state"

    engine = Engine(out / data.name, data, full, full.seed, resume_file=resume_file, figures=figures)
    baseline = Step("baseline", trained, {"recipe": training})
    pruning = [Step("subnet", searched, {"flops": 60e6, "divisor": 16}), Step("pruned", trained, {"recipe": tuning})]
    compacting = [
        Step("distilled", shrunk_and_distilled, {"recipe": teaching}),
        Step("compact", quantized, {"recipe": for_compact.int8_tuning}),
    ]
    engine.run([baseline, *pruning], ResNet(seed=full.seed))
    replace(engine, profile=for_compact).run([baseline, *compacting], ResNet(seed=full.seed))
    engine.run([Step("transformer", trained, {"recipe": its_recipe})], transformer)


if __name__ == "__main__":
    run_study(__doc__, REFERENCE_FOLDER, make_checkpoints)
