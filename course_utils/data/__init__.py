"""Data sets, and the batches drawn from them."""

from course_utils.data.sources import from_loaders, load_data
from shrinker.loading.images.augmentation import augment
from shrinker.loading.images.splits import ImageData, Split

__all__ = ["ImageData", "Split", "augment", "from_loaders", "load_data"]
