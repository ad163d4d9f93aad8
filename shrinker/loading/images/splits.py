"""Labelled images, held in memory as bytes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from shrinker.core import CourseError
from shrinker.loading.images.augmentation import Augmentation, augment
from shrinker.loading.images.image_files import Framing


@dataclass(frozen=True, eq=False)
class Split:
    """One split of a data set. `images` is uint8, N x 3 x H x W, and `labels` is int64."""

    images: Tensor = field(repr=False)
    labels: Tensor = field(repr=False)
    layout: ClassVar = torch.channels_last
    """The memory format in which a model trains on these images."""
    gradient_batch: ClassVar = 32
    """How many images go into one backward pass when a technique measures gradients."""

    def __len__(self) -> int:
        return len(self.labels)

    def head(self, count: int | None) -> "Split":
        """Return the first `count` images, or all for None. The classes are interleaved, so this is a fair sample."""
        if count is not None and count < 1:
            raise CourseError(f"Cannot take {count} images.\nAsk for at least one.")
        return Split(self.images[:count], self.labels[:count])

    def batches(self, batch_size: int = 100) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield images as floats in [0, 1] and their labels, in order and without augmentation."""
        for start in range(0, len(self), batch_size):
            end = start + batch_size
            yield self.images[start:end] / 255, self.labels[start:end]

    def training_batch(self, chosen: Tensor, recipe: Augmentation) -> tuple[Tensor, Tensor]:
        """Return the images at the indices `chosen`, in [0, 1] and augmented as `recipe` says, and their labels."""
        images = augment(self.images[chosen] / 255, shift=recipe.shift, flip=recipe.flip, cutout=recipe.cutout)
        return images, self.labels[chosen]

    def score(self, logits: Iterable[Tensor]) -> float:
        """Return the top-1 accuracy in percent, from the logits of all the batches in order."""
        predictions = torch.cat([batch.argmax(dim=1).cpu() for batch in logits])
        return 100 * int((predictions == self.labels).sum()) / len(self)


@dataclass(frozen=True, eq=False)
class ImageData:
    """A data set: learn on `train`, choose on `validation`, report on `test`."""

    name: str
    classes: tuple[str, ...]
    train: Split
    validation: Split
    test: Split
    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = field(default=None, kw_only=True)
    """The means and standard deviations that the user's loaders normalised with. The pixels here are without them."""
    framing: Framing | None = field(default=None, kw_only=True)
    """How the user's loaders resized and cropped."""

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The channels, height and width of one image."""
        return tuple(self.train.images.shape[1:])

    def subset(self, train: int | None = None, validation: int | None = None, test: int | None = None) -> "ImageData":
        """Return the data set with only the first so many images of each split. None keeps a split whole."""
        return replace(
            self, train=self.train.head(train), validation=self.validation.head(validation), test=self.test.head(test)
        )

    def __repr__(self) -> str:
        return (
            f"{self.name}: {len(self.train):,} training, {len(self.validation):,} validation "
            f"and {len(self.test):,} test images in {len(self.classes)} classes"
        )
