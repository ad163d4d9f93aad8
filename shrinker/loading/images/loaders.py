"""The user's DataLoaders, as a data set."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shrinker.core import CourseError
from shrinker.loading.images.image_files import Framing
from shrinker.loading.images.loader_framing import loader_framing
from shrinker.loading.images.splits import ImageData, Split
from shrinker.loading.images.splitting import SIDES, labelled_set, require_room, unlabelled_set

ONLY_CLASSIFIERS = "Only classifiers that give each image exactly one class are supported."
_MOST_ROUNDING_ERROR = 0.05
"""As a fraction of the pixels' standard deviation. Photos have about 0.005."""


def read_loaders(
    train: Iterable[Sequence[Tensor]],
    validation: Iterable[Sequence[Tensor]] | None = None,
    test: Iterable[Sequence[Tensor]] | None = None,
    *,
    classes: Sequence[str] | None = None,
    mean: Sequence[float] = (0, 0, 0),
    std: Sequence[float] = (1, 1, 1),
    name: str = "own images",
) -> ImageData:
    """A data set from loaders of (images, labels). Each is read once, so leave random augmentation out of them.

    If they normalise, give their `mean` and `std`. It is undone here, and done it again inside the model.
    """
    pixels = _Pixels(mean, std)
    parts = _drained({"train": train, "validation": validation, "test": test}, pixels)
    labels = torch.cat([part.labels for part in parts.values()])
    lowest, highest = labels.aminmax()
    names = classes or getattr(getattr(train, "dataset", None), "classes", None) or range(int(highest) + 1)
    if lowest < 0 or highest >= len(names) or len(names) < 2:
        raise CourseError(
            f"The labels run from {lowest} to {highest}, for {len(names)} classes.\n"
            "Number at least two classes from 0, and give `classes` a name for each."
        )
    if isinstance(names, range) and len(labels.unique()) < len(names):
        raise CourseError(
            f"The labels run from {lowest} to {highest}, but only {len(labels.unique())} different ones occur.\n"
            f"Number the classes from 0, without gaps. If the labels are quantities, such as ages: {ONLY_CLASSIFIERS}"
        )
    data = labelled_set(name, [str(label) for label in names], parts, pixels.normalization)
    scored = next(loader for loader in (test, validation, train) if loader is not None)
    return replace(data, framing=pixels.framing(scored, data))


def from_unlabelled_loaders(loaders: Sequence[Iterable[Any]], mean: Sequence[float], std: Sequence[float]) -> ImageData:
    """Pool loaders whose batches are a tensor of images, or a sequence that holds only that."""
    pixels = _Pixels(mean, std)
    batches = (batch if isinstance(batch, Tensor) else batch[0] for loader in loaders for batch in loader)
    parts = _drained({"train": ((images, torch.zeros(len(images))) for images in batches)}, pixels)
    data = unlabelled_set("own images", parts)
    return replace(data, normalization=pixels.normalization, framing=pixels.framing(loaders[-1], data))


class _Pixels:
    """Turns a loader's images back into 8-bit pixels, and keeps count of what the rounding loses."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean = torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1)
        self.std = torch.tensor(std, dtype=torch.float32).view(-1, 1, 1)
        means, deviations = (tuple(values.flatten().expand(3).tolist()) for values in (self.mean, self.std))
        self.normalization = means, deviations
        self._squared_error = self._variance = 0.0

    def to_bytes(self, images: Tensor, split: str = "train") -> Tensor:
        if images.dtype == torch.uint8:
            return images.expand(-1, 3, -1, -1)
        pixels = images * self.std + self.mean
        if not (pixels.min() > -0.05 and pixels.max() < 1.05):
            raise CourseError(
                f"The {split} loader's pixels run from {pixels.min():.2f} to {pixels.max():.2f}, not from 0 to 1.\n"
                "Pass the mean and std that its transform normalises with: to `shrink`, as normalize=(mean, std)."
            )
        rounded = (255 * pixels).round().clamp(0, 255)
        self._squared_error += len(images) * float((rounded / 255 - pixels).square().mean())
        self._variance += len(images) * float(pixels.var())
        return rounded.byte().expand(-1, 3, -1, -1)

    def require_little_rounding(self) -> None:
        if self._squared_error > _MOST_ROUNDING_ERROR**2 * self._variance + 1e-9:
            raise CourseError(
                "The loaders' values use so little of the range from 0 to 1 that 8 bits cannot hold them.\n"
                "Pass a mean and a std such that values * std + mean fill that range: to `shrink`, as "
                "normalize=(mean, std)."
            )

    def framing(self, loader: object, data: ImageData) -> Framing:
        _, height, width = data.image_shape
        return loader_framing(loader, (height, width), self.to_bytes)


def _drained(loaders: Mapping[str, Iterable[Sequence[Tensor]] | None], pixels: _Pixels) -> dict[str, Split]:
    parts, count, shape = {}, 0, None
    for split, loader in ((split, loader) for split, loader in loaders.items() if loader is not None):
        batches = []
        for batch in loader:
            _require_images_and_labels(batch, split)
            images, labels = pixels.to_bytes(batch[0].detach().cpu(), split), batch[1].cpu().long().flatten()
            shape, count = shape or images.shape[1:], count + len(images)
            if images.shape[1:] != shape or not all(side in SIDES for side in shape[1:]):
                raise CourseError(
                    f"The {split} loader gives images of {tuple(images.shape[2:])} pixels.\n"
                    f"Resize all to one size, with sides of {SIDES[0]} to {SIDES[-1]}."
                )
            require_room(count, images[0].numel())
            batches.append((images, labels))
        if not batches:
            raise CourseError(f"The {split} loader is empty.\nPass one that gives at least one batch.")
        parts[split] = Split(*(torch.cat(tensors) for tensors in zip(*batches, strict=True)))
    pixels.require_little_rounding()
    return parts


def _require_images_and_labels(batch: Sequence[Tensor], split: str) -> None:
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2 and all(isinstance(part, Tensor) for part in batch)
    if not is_pair or batch[0].ndim != 4 or batch[0].shape[1] not in (1, 3) or batch[1].shape[:1] != batch[0].shape[:1]:
        raise CourseError(
            f"The {split} loader does not give batches of images and labels.\n"
            "Have it give pairs of tensors: N x 3 x H x W (or N x 1 x H x W), and N class numbers."
        )
    targets = batch[1]
    shape = tuple(targets.shape[1:])
    if len(shape) > 1 and shape[-1] > 1:
        kind = f"maps of the shape {shape}, as in segmentation"
    elif targets.is_floating_point() and not torch.equal(targets, targets.round()):
        kind = "real numbers, as in regression"
    elif targets[0].numel() > 1:
        kind = f"{targets[0].numel()} numbers for each image, as in multi-label classification or regression"
    else:
        return
    raise CourseError(
        f"The {split} loader's targets are {kind}.\n"
        f"{ONLY_CLASSIFIERS} If yours is one, have the loader give each image's class number."
    )
