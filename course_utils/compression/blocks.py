"""Removing whole residual blocks. Their shortcuts remain, so the network still runs."""

import copy
from collections.abc import Iterable

from torch import nn

from course_utils.layers.int8 import Int8Network
from course_utils.models import ResNet
from shrinker.core import CourseError
from shrinker.layers.changes import record_change
from shrinker.layers.low_bit import refuse_rounded

__all__ = ["removable", "remove"]


def removable(model: ResNet) -> list[str]:
    """Return the names of all blocks but the first of each stage, which sets that stage's shape."""
    if isinstance(model, Int8Network):
        refuse_rounded(model, "remove")
    if not isinstance(model, ResNet):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise CourseError(
            f"Only the blocks of the course's own ResNet are known, and this is a {kind}.\n"
            "Remove channels from it instead, or replace a block with nn.Identity() yourself."
        )
    return [name for name in model.blocks() if not name.endswith(".0")]


def remove(model: ResNet, names: Iterable[str]) -> ResNet:
    """Return a copy without these blocks. Recalibrate BatchNorm before you score it."""
    names = [names] if isinstance(names, str) else list(names)
    allowed = removable(model)
    if wrong := [name for name in names if name not in allowed]:
        raise CourseError(f"{wrong[0]!r} is not a block that can go.\nChoose from {allowed}.")
    shorter = copy.deepcopy(model)
    for name in names:
        shorter.set_submodule(name, nn.Identity())
    return record_change("remove", model, shorter)
