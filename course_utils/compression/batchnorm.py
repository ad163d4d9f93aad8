"""Measuring BatchNorm's statistics again, after the layers before it have changed."""

import copy
from collections.abc import Iterable, Sequence
from itertools import cycle, islice

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from course_utils._system import CourseError
from course_utils._system.devices import device_of, seeded
from course_utils.data.augmentation import augment
from course_utils.measure import evaluating
from course_utils.recipes import Recipe

# Given fewer, Model Optimizer skips recalibration with only a warning, and accuracy collapses.
CALIBRATION_BATCHES = 50

Loader = Iterable[Tensor | Sequence[Tensor]]


def calibration_batches(loader: Loader, recipe: Recipe | None = None) -> list[Tensor]:
    """Exactly 50 batches of images from a loader of images or of (images, labels). A short one repeats.

    They get the augmentation of `recipe`, because the weights expect the statistics that they were trained with.
    """
    batches = list(islice(cycle(images_of(loader)), CALIBRATION_BATCHES))
    if recipe is None:
        return batches
    with seeded(0):
        return [
            augment(images.cpu(), shift=recipe.shift, flip=recipe.flip, cutout=recipe.cutout).contiguous()
            for images in batches
        ]


def recalibrate(model: nn.Module, batches: Sequence[Tensor]) -> nn.Module:
    """A copy whose BatchNorm means and variances are measured on `batches`. No weight changes."""
    batches = images_of(batches, at_most=None)
    model = copy.deepcopy(model)
    momenta = {layer: layer.momentum for layer in model.modules() if isinstance(layer, _BatchNorm)}
    with evaluating(model):
        for layer in momenta:
            layer.reset_running_stats()
            layer.momentum = None  # a plain average of all batches, not a moving one
            layer.train()
        for images in batches:
            model(images.to(device_of(model)))
    for layer, momentum in momenta.items():
        layer.momentum = momentum
    return model


def images_of(loader: Loader, at_most: int | None = CALIBRATION_BATCHES) -> list[Tensor]:
    """The first batches of a loader, without their labels."""
    all_images = (batch if isinstance(batch, Tensor) else batch[0] for batch in loader)
    batches = list(islice((images for images in all_images if len(images)), at_most))
    if not batches:
        raise CourseError("The calibration data is empty.\nPass at least one batch of training images.")
    if isinstance(loader, Tensor) or not batches[0].is_floating_point():
        raise CourseError(
            "The calibration data is not a list of batches of floats.\n"
            "Pass something like data.train.batches(32), or [images] with pixels in [0, 1]."
        )
    return batches
