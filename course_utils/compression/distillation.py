"""Training a student on a teacher's outputs (Hinton, Vinyals and Dean, 2015)."""

import copy
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from course_utils.data.protocol import Data
from course_utils.measure import cross_entropy, predict
from course_utils.recipes import Recipe
from course_utils.storage.checkpoints import Checkpoint
from course_utils.training import TrainingResult, train
from shrinker.core import CourseError
from shrinker.core.devices import default_device
from shrinker.core.hooks import watching
from shrinker.core.tensor_files import digest

__all__ = ["distill", "distillation_loss"]


def distillation_loss(student_logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """Return the KL divergence of the softened probabilities, times T², averaged over images or tokens."""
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
    layers = [features] if isinstance(features, str) else list(features)
    _require_settings(temperature, label_weight)
    _require_matching(student, teacher, data, layers)
    frozen = copy.deepcopy(teacher.model if isinstance(teacher, Checkpoint) else teacher).eval().requires_grad_(False)
    frozen.to(default_device()).to(memory_format=torch.channels_last)
    loss = _DistillationLoss(frozen, float(temperature), float(label_weight), layers, recipe.label_smoothing)
    return train(student, data, recipe, seed=seed, loss=loss, resume_file=resume_file, label="distilling")


@dataclass(frozen=True)
class _DistillationLoss:
    """The loss that `distill` gives to `train`: labels, the teacher's logits and the teacher's features."""

    teacher: nn.Module
    temperature: float
    label_weight: float
    layers: list[str]
    label_smoothing: float

    def __call__(self, student: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        with _recording_outputs(student, self.layers) as ours, _recording_outputs(self.teacher, self.layers) as theirs:
            logits = student(images)
            teacher_logits = self.teacher(images)
        hard = cross_entropy(logits, labels, self.label_smoothing) if self.label_weight else 0
        soft = distillation_loss(logits, teacher_logits, self.temperature)
        matching = sum(F.mse_loss(ours[name][-1].float(), theirs[name][-1].float()) for name in self.layers)
        return self.label_weight * hard + (1 - self.label_weight) * soft + matching

    def resume_key(self) -> str:
        """Return what identifies this loss in a resume file, which must not be used with another teacher."""
        return f"distill {digest(self.teacher.state_dict())} {self.temperature} {self.label_weight} {self.layers}"


def _recording_outputs(model: nn.Module, layers: Sequence[str]) -> AbstractContextManager[dict[str, list[Tensor]]]:
    """Record these layers' outputs inside the block. They are copied, because an in-place ReLU may follow."""
    return watching({name: model.get_submodule(name) for name in layers}, lambda _, output: output.clone())


def _require_settings(temperature: float, label_weight: float) -> None:
    if not (isinstance(temperature, Real) and 0 < temperature < math.inf):
        raise CourseError(f"The temperature {temperature!r} cannot be used.\nChoose a number above 0, such as 4.")
    if not (isinstance(label_weight, Real) and 0 <= label_weight <= 1):
        raise CourseError(f"The label weight {label_weight!r} cannot be used.\nChoose a number from 0 to 1.")


def _require_matching(student: nn.Module, teacher: nn.Module | Checkpoint, data: Data, layers: list[str]) -> None:
    """Refuse a teacher whose classes, logits or features do not match the student's."""
    if isinstance(teacher, Checkpoint):
        if teacher.classes != data.classes:
            raise CourseError(
                f"The teacher knows the classes {', '.join(teacher.classes)}, "
                f"but {data.name} has {', '.join(data.classes)}.\nUse a teacher that was trained on {data.name}."
            )
        teacher = teacher.model
    try:
        watchers = _recording_outputs(student, layers), _recording_outputs(teacher, layers)
    except AttributeError as error:
        raise CourseError(f"{error}.\nName features that both networks list in named_modules().") from error
    with watchers[0] as ours, watchers[1] as theirs:
        given, wanted = (predict(model, data.train.head(2)).shape for model in (student, teacher))
    if given != wanted:
        raise CourseError(
            f"The teacher has {wanted[-1]} classes and the student {given[-1]}, in logits of shapes "
            f"{tuple(wanted)} and {tuple(given)}.\nUse a teacher that was trained on the student's classes."
        )
    for name in layers:
        shapes = [tuple(calls[-1].shape[1:]) for calls in (ours[name], theirs[name]) if calls]
        if len(shapes) == 2 and shapes[0] != shapes[1]:
            raise CourseError(
                f"The outputs of {name} have the shape {shapes[0]} in the student and {shapes[1]} in the teacher.\n"
                "Match layers whose outputs have the same shape."
            )
