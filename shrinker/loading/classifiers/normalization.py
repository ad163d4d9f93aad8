"""The means and standard deviations that a network expects its pixels to be normalised with."""

import math
from collections.abc import Sequence

from torch import Tensor

from shrinker.core import CourseError
from shrinker.layers.normalize import Normalize
from shrinker.loading.images.splits import ImageData

Normalization = tuple[Sequence[float], Sequence[float]]
"""The mean and the standard deviation of each RGB channel, for pixels in [0, 1]."""

NORMALIZATIONS: dict[str, Normalization] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "half": ((0.5,) * 3, (0.5,) * 3),
    "none": ((0.0,) * 3, (1.0,) * 3),
}

_PIXELS_TO_MEASURE = 2**22
_SMALLEST_STD = 0.01  # so that a constant channel is not divided by zero
_MEASURED_DECIMALS = 4  # few enough that another processor's sums resume the same job
_COMPARED_DECIMALS = 6  # a layer holds its numbers in float32


def chosen_normalization(choice: str | Normalization | None, data: ImageData) -> Normalization:
    """Return the normalisation that the user chose. The default is that of their loaders, or else the data's own."""
    if choice is None and data.normalization:
        return data.normalization
    if choice is None or choice == "data":
        return _measured_normalization(data)
    return given_normalization(choice)


def given_normalization(choice: str | Normalization) -> Normalization:
    """Return the normalisation for a name, for six numbers with commas, or for a pair (means, standard deviations)."""
    if isinstance(choice, str) and choice in NORMALIZATIONS:
        return NORMALIZATIONS[choice]
    values = _numbers_in(choice)
    if len(values) == 2 and not isinstance(choice, str):  # a grey loader's
        values = [values[0]] * 3 + [values[1]] * 3
    mean = values[:3]
    std = values[3:]
    if len(values) != 6 or not all(map(math.isfinite, values)) or min(std) <= 0:
        raise CourseError(
            f"The normalisation {choice!r} cannot be used.\n"
            f"Choose data, {', '.join(NORMALIZATIONS)}, or give three means and three deviations, with commas."
        )
    return mean, std


def describe_normalization(layer: Normalize, name: str | None = None) -> str:
    """Return the layer's means and standard deviations in words, after their name if they have one."""
    text = f"the means {_listed(layer.mean)} and the deviations {_listed(layer.std)}"
    name = name or _name_of(layer)
    return f"{name!r} ({text})" if name else text


def _measured_normalization(data: ImageData) -> Normalization:
    """Return the mean and standard deviation of each channel, over the first training images."""
    pixels_per_image = math.prod(data.image_shape[1:])
    images = data.train.head(max(1, _PIXELS_TO_MEASURE // pixels_per_image)).images
    pixels = images.transpose(0, 1).flatten(1) / 255  # (3, all pixels)
    mean = pixels.mean(1).double().round(decimals=_MEASURED_DECIMALS)
    std = pixels.std(1).clamp(min=_SMALLEST_STD).double().round(decimals=_MEASURED_DECIMALS)
    return mean.tolist(), std.tolist()


def _numbers_in(choice: str | Normalization) -> list[float]:
    """Return the means and then the standard deviations as one list. It is empty if they are not numbers."""
    try:
        parts = choice.split(",") if isinstance(choice, str) else [*choice[0], *choice[1]]
        return [float(part) for part in parts]
    except (ValueError, TypeError, LookupError):
        return []


def _name_of(layer: Normalize) -> str | None:
    """Return the name of the layer's normalisation, if it is one of `NORMALIZATIONS`."""
    for name, normalization in NORMALIZATIONS.items():
        if normalization == (_rounded(layer.mean), _rounded(layer.std)):
            return name
    return None


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(round(value, _COMPARED_DECIMALS) for value in values.flatten().tolist())


def _listed(values: Tensor) -> str:
    return ", ".join(f"{value:.4g}" for value in values.flatten().tolist())
