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
    """`images` is uint8, N x 3 x H x W, and `labels` is int64."""

    images: Tensor = field(repr=False)
    labels: Tensor = field(repr=False)
    layout: ClassVar = torch.channels_last
    gradient_batch: ClassVar = 32

    def __len__(self) -> int:
        return len(self.labels)

    def head(self, count: int | None) -> "Split":
        """The first `count` images, or all for None. Classes take turns, so a head is balanced."""
        if count is not None and count < 1:
            raise CourseError(f"Cannot take {count} images.\nAsk for at least one.")
        return Split(self.images[:count], self.labels[:count])

    def batches(self, batch_size: int = 100) -> Iterator[tuple[Tensor, Tensor]]:
        """Images as floats in [0, 1] and their labels, in order and without augmentation."""
        for start in range(0, len(self), batch_size):
            yield self.images[start : start + batch_size] / 255, self.labels[start : start + batch_size]

    def training_batch(self, chosen: Tensor, recipe: Augmentation) -> tuple[Tensor, Tensor]:
        images = augment(self.images[chosen] / 255, shift=recipe.shift, flip=recipe.flip, cutout=recipe.cutout)
        return images, self.labels[chosen]

    def score(self, logits: Iterable[Tensor]) -> float:
        """The percentage of images whose largest logit is their label's."""
        answers = torch.cat([batch.argmax(dim=1).cpu() for batch in logits])
        return 100 * int((answers == self.labels).sum()) / len(self)


@dataclass(frozen=True, eq=False)
class ImageData:
    """A data set: learn on `train`, choose on `validation`, report on `test`."""

    name: str
    classes: tuple[str, ...]
    train: Split
    validation: Split
    test: Split
    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = field(default=None, kw_only=True)
    """The means and deviations that the user's loaders normalised with. The pixels here are without them."""
    framing: Framing | None = field(default=None, kw_only=True)
    """How the user's loaders resized and cropped."""

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.train.images.shape[1:])

    def subset(self, train: int | None = None, validation: int | None = None, test: int | None = None) -> "ImageData":
        """The first so many images of each split. None keeps a split whole."""
        return replace(
            self, train=self.train.head(train), validation=self.validation.head(validation), test=self.test.head(test)
        )

    def __repr__(self) -> str:
        return (
            f"{self.name}: {len(self.train):,} training, {len(self.validation):,} validation "
            f"and {len(self.test):,} test images in {len(self.classes)} classes"
        )
