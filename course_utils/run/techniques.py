"""The course's techniques, in the form that a step takes. The reference checkpoints are made by them too."""

import copy
import io
import math
from dataclasses import asdict, replace

import torch
from torch import Tensor, nn

from course_utils.compression import fastnas
from course_utils.compression.distillation import distill
from course_utils.compression.quantization import to_int8
from course_utils.measure import count_flops
from course_utils.recipes import Recipe
from course_utils.run.pruning_plan import fastnas_failure
from course_utils.run.steps import Job, Made
from course_utils.training import TrainingResult, train
from shrinker.core import CourseError
from shrinker.core.devices import default_device, seeded, views_may_copy
from shrinker.core.errors import cause_of, raise_if_machine_failed
from shrinker.folders.outputs import Outputs
from shrinker.layers import sizes
from shrinker.layers.changes import recorded
from shrinker.loading.images.class_balance import representative_sample
from shrinker.passes.channels import ChannelPruning
from shrinker.passes.pruner import Depth, Pruner
from shrinker.tasks.classification.task import ClassificationTask

MODELOPT_FILE = "pruned.modelopt.pth"


def unchanged(job: Job) -> Made:
    return Made(job.model, job.recipe, {"seconds": 0.0})


def trained(job: Job, recipe: Recipe) -> Made:
    result = train(job.model, job.data, recipe, seed=job.seed, resume_file=job.resume_file, label=job.resume_file.stem)
    return _made(result, recipe, job)


def pruned(job: Job, flops: float, divisor: int) -> Made:
    """Prune with FastNAS. Where that fails on a sound network, prune by least squares, and note it."""
    _training_logits(job.model, job)  # what fails here is the network's own fault
    try:
        return searched(job, flops, divisor)
    except Exception as error:  # Model Optimizer on the user's network
        raise_if_machine_failed(error)
        note = fastnas_failure(error)
    made = narrowed(job, flops)
    return replace(made, record={"notes": [note, *made.record.get("notes", ())]})


def searched(job: Job, flops: float, divisor: int) -> Made:
    """Prune, keep the subnet in Model Optimizer's own format, and go on with what that file restores."""
    subnet = fastnas.prune(
        job.model,
        job.data.subset(validation=job.profile.scan_images),
        flops,
        channel_divisor=divisor,
        calibration=job.data.train.batches(job.profile.calibration_batch),
        trained_with=job.recipe,
    )
    import modelopt.torch.opt as mto

    saved = io.BytesIO()
    mto.save(subnet, saved)
    with fastnas.quietly():
        restored = mto.restore(fastnas.plain_copy(job.model), io.BytesIO(saved.getvalue()))
    model = recorded("resize", job.model, restored).to(default_device()).eval()
    _require_usable(model, job)
    outputs = Outputs(job.resume_file.parent)
    outputs.write(MODELOPT_FILE, saved.getvalue())
    return Made(model, record={"notes": outputs.notes})


def narrowed(job: Job, flops: float) -> Made:
    """Prune by least squares, as near to the budget as multiples of 16 allow. If that fails too, prune nothing."""
    _training_logits(job.model, job)
    fraction = flops / count_flops(job.model, job.data.image_shape)
    pruner = Pruner(lambda call: call.macs, ClassificationTask.distance, 16, [ChannelPruning()])
    batches = representative_sample(job.data.train, 160).split(32)
    try:
        model = pruner.prune(job.model.to(default_device()), batches, Depth(fraction, fraction), math.inf)
        _require_usable(model, job)
    except Exception as error:  # Torch-Pruning on the user's network
        raise_if_machine_failed(error)
        note = f"Pruning as `shrink` does fails too ({cause_of(error)}), so the later stages get the whole network."
        return Made(job.model, job.recipe, {"notes": [note]})
    return Made(model)


def _require_usable(subnet: nn.Module, job: Job) -> None:
    """Raise now if a later stage would fail on `subnet`, where the failure would be blamed on the user's network."""
    reopened = copy.deepcopy(job.model)
    sizes.resize(reopened, sizes.describe(subnet))  # as a checkpoint is opened
    reopened.load_state_dict(subnet.state_dict())
    logits = _training_logits(reopened, job)
    if logits.shape[1] != len(job.data.classes):
        raise CourseError(f"it leaves {logits.shape[1]} of the {len(job.data.classes)} logits")


def _training_logits(model: nn.Module, job: Job) -> Tensor:
    """Return the logits of a copy of `model` in training mode, for two images."""
    model = copy.deepcopy(model).to(default_device()).train()
    images = next(job.data.train.batches(2))[0].to(default_device())
    with torch.no_grad(), seeded(device=default_device()), views_may_copy():
        logits: Tensor = model(images)
    return logits


def distilled(job: Job, teacher: str, recipe: Recipe) -> Made:
    """`teacher` names an earlier step."""
    result = distill(job.model, job.earlier[teacher], job.data, recipe, seed=job.seed, resume_file=job.resume_file)
    return _made(result, recipe, job)


def quantized(job: Job, recipe: Recipe) -> Made:
    """Calibrate, then train weights and scales to give the float model's outputs."""
    network = to_int8(job.model, job.data.train.batches(job.profile.calibration_batch))
    result = distill(network, job.model, job.data, recipe, label_weight=0, seed=job.seed, resume_file=job.resume_file)
    return _made(result, recipe, job)


def _made(result: TrainingResult, recipe: Recipe, job: Job) -> Made:
    history = [asdict(check) for check in result.history]
    record = {"seed": job.seed, "seconds": result.seconds, "images_seen": result.images_seen, "history": history}
    return Made(result.model, recipe, record)
