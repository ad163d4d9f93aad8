"""Removing whole residual blocks. Their shortcuts remain, so the network still runs."""

import copy
from collections.abc import Iterable

from torch import nn

from course_utils._system.errors import CourseError
from course_utils.models import ResNet

__all__ = ["removable", "remove"]


def removable(model: ResNet) -> list[str]:
    """Every block but the first of each stage, which sets that stage's shape."""
    if not isinstance(model, ResNet):
        raise CourseError(
            f"Blocks cannot be removed from this {type(model).__name__}.\nPass the course's float ResNet."
        )
    return [name for name in model.blocks() if not name.endswith(".0")]


def remove(model: ResNet, names: Iterable[str]) -> ResNet:
    """A copy without these blocks. Recalibrate BatchNorm before you score it."""
    names, allowed = [names] if isinstance(names, str) else list(names), removable(model)
    if wrong := [name for name in names if name not in allowed]:
        raise CourseError(f"{wrong[0]!r} is not a block that can go.\nChoose from {allowed}.")
    model = copy.deepcopy(model)
    for name in names:
        model.set_submodule(name, nn.Identity())
    return model
