"""The batches on which BatchNorm's statistics are measured again."""

from itertools import cycle, islice

from torch import Tensor

from course_utils.recipes import Recipe
from shrinker.core.devices import seeded
from shrinker.loading.images.augmentation import augment
from shrinker.passes.batchnorm import CALIBRATION_BATCHES, Loader, images_of


def calibration_batches(loader: Loader, recipe: Recipe | None = None) -> list[Tensor]:
    """Return exactly 50 batches of images from a loader of images or of (images, labels). A short one repeats.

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
