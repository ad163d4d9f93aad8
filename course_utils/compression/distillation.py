"""Training a student on a teacher's outputs (Hinton, Vinyals and Dean, 2015)."""

import copy
import math
from collections.abc import Sequence
from numbers import Real
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from course_utils._system.devices import default_device
from course_utils._system.errors import CourseError
from course_utils._system.tensor_files import digest
from course_utils.data.protocol import Data
from course_utils.measure import cross_entropy, predict
from course_utils.recipes import Recipe
from course_utils.storage.checkpoints import Checkpoint
from course_utils.training import TrainingResult, train

__all__ = ["distill", "distillation_loss"]


def distillation_loss(student_logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """How far the student's softened probabilities are from the teacher's, averaged over images or tokens."""
    if not (isinstance(temperature, Real) and 0 < temperature < math.inf):
        raise CourseError(f"The temperature {temperature!r} cannot be used.\nChoose a number above 0, such as 4.")
    if student_logits.shape != teacher_logits.shape:
        raise CourseError(
            f"The teacher has {teacher_logits.shape[-1]} classes and the student {student_logits.shape[-1]}, "
            f"in logits of shapes {tuple(teacher_logits.shape)} and {tuple(student_logits.shape)}.\n"
            "Use a teacher that was trained on the student's classes, and give both the same images."
        )
    log_teacher = F.log_softmax(teacher_logits.detach().float() / temperature, dim=-1)
    log_student = F.log_softmax(student_logits.float() / temperature, dim=-1)
    return temperature**2 * (log_teacher.exp() * (log_teacher - log_student)).sum(dim=-1).mean()


def distill(
    student: nn.Module,
    teacher: nn.Module | Checkpoint,
    data: Data,
    recipe: Recipe,
    *,
    temperature: float = 4.0,
    label_weight: float = 0.5,
    features: Sequence[str] = (),
    seed: int = 0,
    resume_file: str | Path | None = None,
) -> TrainingResult:
    """Train a copy of `student` on the labels, by `label_weight`, and on the teacher's logits, by the rest.

    `features` names layers that both have. The squared error between their outputs is added to the loss.
    Pass the teacher as a checkpoint if you can: then its class names are checked, and not only their number.
    """
    if not (isinstance(label_weight, Real) and 0 <= label_weight <= 1):
        raise CourseError(f"The label weight {label_weight!r} cannot be used.\nChoose a number from 0 to 1.")
    if isinstance(teacher, Checkpoint):
        if teacher.classes != data.classes:
            raise CourseError(
                f"The teacher knows the classes {', '.join(teacher.classes)}, "
                f"but {data.name} has {', '.join(data.classes)}.\nUse a teacher that was trained on {data.name}."
            )
        teacher = teacher.model
    sample = data.train.head(2)
    distillation_loss(predict(student, sample), predict(teacher, sample), temperature)  # refuses before any training
    frozen = copy.deepcopy(teacher).eval().requires_grad_(False)
    frozen.to(default_device(), memory_format=torch.channels_last)
    layers = [features] if isinstance(features, str) else list(features)

    def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        (logits, maps), (teacher_logits, teacher_maps) = _run(model, images, layers), _run(frozen, images, layers)
        hard = cross_entropy(logits, labels, recipe.label_smoothing) if label_weight else 0
        soft = distillation_loss(logits, teacher_logits, temperature)
        matching = sum(_feature_loss(name, maps[name], teacher_maps[name]) for name in layers)
        return label_weight * hard + (1 - label_weight) * soft + matching

    # A resume file knows a loss by its name, and must not serve another teacher.
    loss.__qualname__ = f"distill {digest(teacher.state_dict())} {float(temperature)} {float(label_weight)} {layers}"
    return train(student, data, recipe, seed=seed, loss=loss, resume_file=resume_file, label="distilling")


def _run(model: nn.Module, images: Tensor, layers: Sequence[str]) -> tuple[Tensor, dict[str, Tensor]]:
    """The logits, and the outputs of `layers`."""
    outputs: dict[nn.Module, Tensor] = {}
    try:
        modules = {name: model.get_submodule(name) for name in layers}
    except AttributeError as error:
        raise CourseError(f"{error}.\nName features that both networks list in named_modules().") from error
    # A copy, because an in-place ReLU may follow.
    hooks = [m.register_forward_hook(lambda m, _, out: outputs.update({m: out.clone()})) for m in modules.values()]
    logits = model(images)
    for hook in hooks:
        hook.remove()
    return logits, {name: outputs[module] for name, module in modules.items()}


def _feature_loss(name: str, student_map: Tensor, teacher_map: Tensor) -> Tensor:
    if student_map.shape != teacher_map.shape:
        raise CourseError(
            f"The outputs of {name} have the shape {tuple(student_map.shape[1:])} in the student "
            f"and {tuple(teacher_map.shape[1:])} in the teacher.\nMatch layers whose outputs have the same shape."
        )
    return F.mse_loss(student_map.float(), teacher_map.float())
