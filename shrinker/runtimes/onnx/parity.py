"""Checking that an exported file computes what its PyTorch model does."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shrinker.core import CourseError

_CHECKED_IMAGES = 16
_PATCHES_PER_SIDE = 3
# The difference that is allowed, as a fraction of the scale of the logits.
_FLOAT_TOLERANCE = 1e-3
_INT8_TOLERANCE = 0.02
_LAST_PLACE_UNITS = 4  # of the largest logit, which are allowed too
# The size of a rounding error in a pixel.
_FLOAT_PERTURBATION = 1e-5
_INT8_PERTURBATION = 1 / 255
_PERTURBATION_MARGIN = 3  # times the change in the logits that such errors cause


def noise_images(image_shape: tuple[int, ...]) -> Tensor:
    """Return a batch of uniform noise, which is the same on every call."""
    return torch.rand(_CHECKED_IMAGES, *image_shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def require_same_logits(model: nn.Module, run_file: Callable[[Tensor], Tensor], noise: Tensor, in_int8: bool) -> None:
    """Raise a CourseError if the file's logits differ from the model's by more than rounding explains."""
    images = noise if in_int8 else _half_as_patches(noise)
    expected = model(images)
    if not isinstance(expected, Tensor):
        raise CourseError(f"The model returns a {type(expected).__name__}.\nHave it return one tensor of logits.")
    tolerance = _tolerance(model, images, expected, in_int8)
    exported = run_file(images)
    gap = (exported - expected).abs().max().item() if exported.shape == expected.shape else math.inf
    if not gap <= tolerance:  # which refuses NaN too
        raise CourseError(
            f"The exported model's logits differ from PyTorch's by up to {gap:.3g}, so nothing was written.\n"
            "Look for NaN weights, or for a forward pass that is random or depends on Python state."
        )


def _tolerance(model: nn.Module, images: Tensor, logits: Tensor, in_int8: bool) -> float:
    """Return the largest difference from the model's `logits` that rounding explains."""
    # It is relative, since logits may be tiny. An offset that they all share does not widen it.
    largest = logits.abs().max().item()
    spread = (logits.max() - logits.min()).item()
    tolerance = (_INT8_TOLERANCE if in_int8 else _FLOAT_TOLERANCE) * min(largest, spread)
    tolerance += _LAST_PLACE_UNITS * torch.finfo(logits.dtype).eps * largest
    is_deterministic = torch.equal(model(images), logits)
    if not is_deterministic:  # its randomness would pass for sensitivity to rounding
        return tolerance
    # Runtimes round differently, and some networks magnify that: in int8, one tie that is rounded the other way
    # changes every later layer. Perturbing the pixels by a rounding error shows how far that alone moves the logits.
    size = _INT8_PERTURBATION if in_int8 else _FLOAT_PERTURBATION
    perturbation = size * (torch.rand(images.shape, generator=torch.Generator().manual_seed(1)) - 0.5)
    change = (model(images + perturbation) - logits).abs().max().item()
    return tolerance + _PERTURBATION_MARGIN * change


def _half_as_patches(noise: Tensor) -> Tensor:
    """Turn half of the images into large patches of colour. A network gives nearly the same logits for any noise."""
    if noise.ndim != 4:
        return noise
    kept, changed = noise.chunk(2)
    colours = changed[:, :, :_PATCHES_PER_SIDE, :_PATCHES_PER_SIDE]
    return torch.cat([kept, F.interpolate(colours, noise.shape[2:])])
