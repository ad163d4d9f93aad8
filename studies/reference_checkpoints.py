"""Makes the reference checkpoints with the `full` profile's recipes.

baseline -> subnet (FastNAS at 60M FLOPs) -> pruned (fine-tuned)
baseline -> distilled (two blocks removed, FastNAS at 36.9M FLOPs, then distilled) -> compact (int8)
transformer (a small vision transformer, trained from scratch; the one for shapes starts from CIFAR-10's)

With `--data shapes` it makes that set's own, with shorter schedules. An interrupted run resumes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from course_utils import Recipe, load_checkpoint, measure, save_checkpoint
from course_utils.compression import blocks
from course_utils.compression.model_optimizer import require_model_optimizer
from course_utils.data import load_data
from course_utils.engine.stages import Made, distilled, quantized, searched, trained
from course_utils.models import ResNet, VisionTransformer
from course_utils.profiles import PROFILES, read_settings
from course_utils.storage.checkpoints import REFERENCE_FOLDER, SUFFIX, Checkpoint
from studies.common import provenance, run_study, work_folder

COMPACT_FLOPS = 36.9e6  # those of Hinge's ResNet20
SLOWEST_BLOCKS = ("layer1.1", "layer1.2")  # with the most pixels and the fewest channels, as lesson 07 measures
TRANSFORMER = Recipe(epochs=24, learning_rate=3e-3, adamw=True, weight_decay=0.05, warmup=0.05, shift=2, check_every=2)


def make_checkpoints(source: str, out: Path) -> None:
    require_model_optimizer()
    settings = read_settings(profile="full", data=source)
    data = load_data(source)
    training, tuning, teaching = settings.profile.baseline, settings.profile.fine_tuning, settings.profile.distillation
    for_compact, its_recipe = settings, TRANSFORMER
    transformer: nn.Module = VisionTransformer(seed=settings.seed)
    if data.name == "shapes":
        training = replace(training, epochs=3, muon_rate=0.03, warmup=0.1, cutout=0, check_every=0.5)
        tuning = replace(tuning, epochs=1, muon_rate=0.008, cutout=0, check_every=0.5)
        teaching = replace(tuning, muon_rate=0.012)
        # From new weights, a transformer stays at chance on shapes for longer than this.
        transformer, its_recipe = load_checkpoint("transformer").model, replace(TRANSFORMER, epochs=4, check_every=1)
        brief = replace(settings.profile, scan_images=1000, int8_tuning=PROFILES["quick"].int8_tuning)
        for_compact = replace(settings, profile=brief)

    def stage(name: str, make: Callable[[Path], Made]) -> Checkpoint:
        path = out / data.name / f"{name}{SUFFIX}"
        if not path.exists():
            made_with = provenance()
            resume_file = work_folder() / f"{data.name}-{name}.state"
            model, recipe, record = make(resume_file)
            figures = {
                "validation_accuracy": measure.accuracy(model, data.validation),
                "test_accuracy": measure.accuracy(model, data.test),
                "parameters": measure.count_parameters(model),
                "flops": measure.count_flops(model),
            }
            record |= {"script": "studies/reference_checkpoints.py", **figures, **made_with}
            save_checkpoint(model, path, data, recipe=recipe, record=record)
            resume_file.unlink(missing_ok=True)
            print(name, figures, flush=True)
        return load_checkpoint(path, data.name)

    baseline = stage("baseline", partial(trained, ResNet(seed=settings.seed), data, training, settings.seed))
    subnet = stage("subnet", lambda _: searched(baseline, data, settings, 60e6, 16, work_folder()))
    stage("pruned", partial(trained, subnet.model, data, tuning, settings.seed))

    def shrunk_and_distilled(resume_file: Path) -> Made:
        # Kept beside the resume state, which fits only these very weights. Another machine's search would differ.
        start_file = resume_file.with_suffix(SUFFIX)
        if not start_file.exists():
            assert isinstance(baseline.model, ResNet)
            shallow = replace(baseline, model=blocks.remove(baseline.model, SLOWEST_BLOCKS))
            small, _, search = searched(shallow, data, for_compact, COMPACT_FLOPS, 16, work_folder())
            save_checkpoint(small, start_file, data, record=search)
        small = load_checkpoint(start_file, data.name).model
        model, recipe, record = distilled(small, baseline, data, teaching, settings.seed, resume_file)
        start_file.unlink()
        return model, recipe, record | {"subnet_test_accuracy": measure.accuracy(small, data.test)}

    stage("compact", partial(quantized, stage("distilled", shrunk_and_distilled), data, for_compact))
    stage("transformer", partial(trained, transformer, data, its_recipe, settings.seed))


if __name__ == "__main__":
    run_study(__doc__, REFERENCE_FOLDER, make_checkpoints)
