"""What each stage of a run does. The reference checkpoints are made by the same functions."""

import io
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from course_utils._system.devices import default_device
from course_utils._system.files import write_atomically
from course_utils.compression import fastnas
from course_utils.compression.distillation import distill
from course_utils.compression.quantization import to_int8
from course_utils.data import ImageData
from course_utils.profiles import Settings
from course_utils.recipes import Recipe
from course_utils.storage.checkpoints import Checkpoint
from course_utils.training import TrainingResult, train

MODELOPT_FILE = "pruned.modelopt.pth"

Made = tuple[nn.Module, Recipe | None, dict[str, Any]]


def trained(model: nn.Module, data: ImageData, recipe: Recipe, seed: int, resume_file: Path) -> Made:
    return _made(train(model, data, recipe, seed=seed, resume_file=resume_file, label=resume_file.stem), recipe, seed)


def searched(dense: Checkpoint, data: ImageData, settings: Settings, flops: float, divisor: int, folder: Path) -> Made:
    """Prune, keep the subnet in Model Optimizer's own format, and go on with what that file restores."""
    import modelopt.torch.opt as mto

    model = dense.model
    started = time.perf_counter()
    subnet = fastnas.prune(
        model,
        data.subset(validation=settings.profile.scan_images),
        flops,
        channel_divisor=divisor,
        calibration=data.train.batches(settings.profile.calibration_batch),
        trained_with=dense.recipe,
    )
    saved = io.BytesIO()
    mto.save(subnet, saved)
    write_atomically(folder / MODELOPT_FILE, saved.getvalue())
    with fastnas.quietly():
        restored = mto.restore(fastnas.plain_copy(model), folder / MODELOPT_FILE)
    return restored.to(default_device()).eval(), None, {"seconds": time.perf_counter() - started, "images_seen": 0}


def distilled(
    student: nn.Module, teacher: Checkpoint, data: ImageData, recipe: Recipe, seed: int, resume_file: Path
) -> Made:
    return _made(distill(student, teacher, data, recipe, seed=seed, resume_file=resume_file), recipe, seed)


def quantized(source: Checkpoint, data: ImageData, settings: Settings, resume_file: Path) -> Made:
    """Calibrate, then train weights and scales to give the float model's outputs."""
    recipe, seed = settings.profile.int8_tuning, settings.seed
    network = to_int8(source.model, data.train.batches(settings.profile.calibration_batch))
    result = distill(network, source, data, recipe, label_weight=0, seed=seed, resume_file=resume_file)
    return _made(result, recipe, seed)


def _made(result: TrainingResult, recipe: Recipe, seed: int) -> Made:
    history = [asdict(check) for check in result.history]
    record = {"seed": seed, "seconds": result.seconds, "images_seen": result.images_seen, "history": history}
    return result.model, recipe, record
