"""The means and deviations that a network expects its pixels to be normalised with."""

import math
from collections.abc import Sequence

from shrinker.core import CourseError
from shrinker.layers.normalize import Normalize
from shrinker.loading.images.splits import ImageData

Normalization = tuple[Sequence[float], Sequence[float]]

NORMALIZATIONS: dict[str, Normalization] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "half": ((0.5,) * 3, (0.5,) * 3),
    "none": ((0.0,) * 3, (1.0,) * 3),
}


def chosen_normalization(choice: str | Normalization | None, data: ImageData) -> Normalization:
    if choice is None and data.normalization:
        return data.normalization
    if choice is None or choice == "data":
        pixels = (
            data.train.head(max(1, 2**22 // math.prod(data.image_shape[1:]))).images.transpose(0, 1).flatten(1) / 255
        )
        # Rounded, so that another processor's sums resume the same run.
        mean, std = (
            each.double().round(decimals=4).tolist() for each in (pixels.mean(1), pixels.std(1).clamp(min=0.01))
        )
        return mean, std
    return given_normalization(choice)


def given_normalization(choice: str | Normalization) -> Normalization:
    if isinstance(choice, str) and choice in NORMALIZATIONS:
        return NORMALIZATIONS[choice]
    try:
        values = [float(each) for each in (choice.split(",") if isinstance(choice, str) else (*choice[0], *choice[1]))]
    except (ValueError, TypeError, LookupError):
        values = []
    if len(values) == 2 and not isinstance(choice, str):  # a grey loader's
        values = [values[0]] * 3 + [values[1]] * 3
    if len(values) != 6 or not all(map(math.isfinite, values)) or min(values[3:]) <= 0:
        raise CourseError(
            f"The normalisation {choice!r} cannot be used.\n"
            f"Choose data, {', '.join(NORMALIZATIONS)}, or give three means and three deviations, with commas."
        )
    return values[:3], values[3:]


def describe_normalization(layer: Normalize, name: str | None = None) -> str:
    """Return the layer's means and deviations in words, after their name if they have one."""
    values = [layer.mean.flatten().tolist(), layer.std.flatten().tolist()]
    means, deviations = (", ".join(f"{value:.4g}" for value in part) for part in values)
    rounded = tuple(tuple(round(value, 6) for value in part) for part in values)
    name = name or next((known for known, usual in NORMALIZATIONS.items() if usual == rounded), None)
    text = f"the means {means} and the deviations {deviations}"
    return f"{name!r} ({text})" if name else text
