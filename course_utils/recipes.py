"""Everything that decides how a network is trained, as one value."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from shrinker.core import CourseError


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Settings for `train`. Vary one with `dataclasses.replace(recipe, epochs=3)`."""

    epochs: float
    """Passes over the training images. A fraction is fine."""
    learning_rate: float
    """The peak rate, reached at the end of the warm-up."""
    batch_size: int = 128
    momentum: float = 0.9
    nesterov: bool = True
    weight_decay: float = 5e-4
    warmup: float = 0.1
    """The fraction of all steps over which the rate climbs, before it decays."""
    cosine_decay: bool = True
    """False holds the peak rate after the warm-up, with no decay of either kind."""
    linear_decay: bool = False
    """The rate falls along a straight line, in place of the cosine. That suits short runs."""
    label_smoothing: float = 0.0
    shift: int = 4
    """Random crops move an image by up to this many pixels."""
    flip: bool = True
    cutout: int = 0
    """The side of a random square that is greyed out, in pixels."""
    small_images: float = 0.0
    """This fraction of the steps, at the start, trains on images of half and then three quarters of the side."""
    muon_rate: float = 0.0
    """Above zero, Muon trains the convolutions, with peak steps of this fraction of their norm."""
    adamw: bool = False
    """AdamW takes the place of SGD, as transformers need. It decays only matrices, and `momentum` is its first beta."""
    average_steps: int = 0
    """Above zero, the checks score and keep a moving average of the weights over about this many steps."""
    check_every: float = 1.0
    """Epochs between validation checks. The last step is always checked."""
    patience: int | None = None
    """Stop after this many checks in a row without a new best."""
    mixed_precision: bool = True
    """Compute in 16 bits on CUDA, and on CPUs that have bfloat16 instructions."""

    def __post_init__(self) -> None:
        for name in ("epochs", "learning_rate", "check_every"):
            self._require(name, float, lambda value: value > 0, "a number above 0")
        for name in ("weight_decay", "muon_rate"):
            self._require(name, float, lambda value: value >= 0, "a number from 0 up")
        for name in ("momentum", "warmup", "label_smoothing", "small_images"):
            self._require(name, float, lambda value: 0 <= value < 1, "at least 0 and below 1")
        for name in ("shift", "cutout", "average_steps"):
            self._require(name, int, lambda value: value >= 0, "a whole number from 0 up")
        self._require("batch_size", int, lambda value: value >= 2, "a whole number from 2 up")
        if self.patience is not None:
            self._require("patience", int, lambda value: value >= 1, "None or a whole number from 1 up")

    def steps(self, images: int) -> int:
        """Return the number of updates on so many training images, if patience does not end the training early."""
        return max(1, round(self.epochs * math.ceil(images / self.batch_size)))

    def chosen(self) -> dict[str, Any]:
        """Return the settings that differ from the defaults. Adding a setting in a release does not change them."""
        defaults = {field.name: field.default for field in fields(self)}
        return {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}

    def _require(self, name: str, kind: type[float], holds: Callable[[float], bool], wanted: str) -> None:
        """Refuse the setting `name` unless it is a finite number of this `kind` for which `holds` is true."""
        value = getattr(self, name)
        is_number = isinstance(value, Integral if kind is int else Real)
        if not (is_number and math.isfinite(value) and holds(value)):
            raise CourseError(f"The recipe's {name} is {value!r}.\nMake it {wanted}.")
        # NumPy's numbers become Python's, which JSON can store.
        object.__setattr__(self, name, int(value) if isinstance(value, Integral) else float(value))
