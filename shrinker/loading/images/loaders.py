"""Reading the user's DataLoaders as a data set."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from shrinker.core import CourseError
from shrinker.loading.images.image_files import Framing
from shrinker.loading.images.loader_framing import loader_framing
from shrinker.loading.images.splits import ImageData, Split
from shrinker.loading.images.splitting import SIDES, labelled_set, require_room, unlabelled_set

ONLY_CLASSIFIERS = "Only classifiers that give each image exactly one class are supported."
_RANGE_TOLERANCE = 0.05
"""How far pixels may lie outside [0, 1]. Bicubic resizing overshoots."""
_MOST_ROUNDING_ERROR = 0.05
"""As a fraction of the pixels' standard deviation. Photos have about 0.005."""
_NEGLIGIBLE_SQUARED_ERROR = 1e-9  # so that images of one colour pass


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
    """Return a data set from loaders of (images, labels). Each is read once, so leave random augmentation out of them.

    If they normalise, give their `mean` and `std`. The normalisation is undone here, and done again inside the model.
    """
    given = {"train": train, "validation": validation, "test": test}
    loaders = {split: loader for split, loader in given.items() if loader is not None}
    converter = _PixelConverter(mean, std)
    parts = _read_splits(loaders, converter)
    labels = torch.cat([part.labels for part in parts.values()])
    dataset = getattr(train, "dataset", None)
    names = _class_names(classes or getattr(dataset, "classes", None), labels)
    data = labelled_set(name, names, parts, converter.normalization)
    # The last loader is the one for evaluation, which crops as the deployed model should.
    last_loader = list(loaders.values())[-1]
    return replace(data, framing=converter.framing(last_loader, data))


def from_unlabelled_loaders(loaders: Sequence[Iterable[Any]], mean: Sequence[float], std: Sequence[float]) -> ImageData:
    """Return one data set from loaders whose batches are a tensor of images, or a sequence that holds only that."""
    converter = _PixelConverter(mean, std)
    parts = _read_splits({"train": _with_zero_labels(chain.from_iterable(loaders))}, converter)
    data = unlabelled_set("own images", parts["train"])
    return replace(data, normalization=converter.normalization, framing=converter.framing(loaders[-1], data))


def _with_zero_labels(batches: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in batches:
        images = batch if isinstance(batch, Tensor) else batch[0]
        yield images, torch.zeros(len(images))


def _class_names(given: Sequence[str] | None, labels: Tensor) -> list[str]:
    """Return the `given` names, or else the labels' numbers as names. Labels that do not fit them are refused."""
    lowest, highest = labels.aminmax()
    names = given or range(int(highest) + 1)
    if lowest < 0 or highest >= len(names) or len(names) < 2:
        raise CourseError(
            f"The labels run from {lowest} to {highest}, for {len(names)} classes.\n"
            "Number at least two classes from 0, and give `classes` a name for each."
        )
    distinct = len(labels.unique())
    if isinstance(names, range) and distinct < len(names):
        raise CourseError(
            f"The labels run from {lowest} to {highest}, but only {distinct} different ones occur.\n"
            f"Number the classes from 0, without gaps. If the labels are quantities, such as ages: {ONLY_CLASSIFIERS}"
        )
    return [str(name) for name in names]


class _PixelConverter:
    """Turns a loader's normalised images back into 8-bit RGB pixels, and adds up the rounding error."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self._mean = torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1)
        self._std = torch.tensor(std, dtype=torch.float32).view(-1, 1, 1)
        self.normalization = (_for_three_channels(self._mean), _for_three_channels(self._std))
        self._squared_error = 0.0
        self._variance = 0.0

    def to_bytes(self, images: Tensor, split: str = "train") -> Tensor:
        """Return a batch as uint8, N x 3 x H x W."""
        if images.dtype == torch.uint8:
            return images.expand(-1, 3, -1, -1)
        pixels = images * self._std + self._mean
        is_in_range = pixels.min() > -_RANGE_TOLERANCE and pixels.max() < 1 + _RANGE_TOLERANCE  # NaN is not
        if not is_in_range:
            raise CourseError(
                f"The {split} loader's pixels run from {pixels.min():.2f} to {pixels.max():.2f}, not from 0 to 1.\n"
                "Pass the mean and std that its transform normalises with: to `shrink`, as normalize=(mean, std)."
            )
        rounded = (255 * pixels).round().clamp(0, 255)
        self._squared_error += len(images) * float((rounded / 255 - pixels).square().mean())
        self._variance += len(images) * float(pixels.var())
        return rounded.byte().expand(-1, 3, -1, -1)

    def require_small_rounding_error(self) -> None:
        """Refuse the images so far if rounding them to 8 bits has lost much of their signal."""
        if self._squared_error > _MOST_ROUNDING_ERROR**2 * self._variance + _NEGLIGIBLE_SQUARED_ERROR:
            raise CourseError(
                "The loaders' values use so little of the range from 0 to 1 that 8 bits cannot hold them.\n"
                "Pass a mean and a std such that values * std + mean fill that range: to `shrink`, as "
                "normalize=(mean, std)."
            )

    def framing(self, loader: object, data: ImageData) -> Framing:
        """Return how `loader` resized and cropped the images of `data`."""
        _, height, width = data.image_shape
        return loader_framing(loader, (height, width), self.to_bytes)


def _for_three_channels(values: Tensor) -> tuple[float, ...]:
    """Return one value for each RGB channel. A grey loader's single value is repeated."""
    return tuple(values.flatten().expand(3).tolist())


def _read_splits(loaders: Mapping[str, Iterable[Sequence[Tensor]]], converter: _PixelConverter) -> dict[str, Split]:
    """Read each loader to its end. The limits are checked after every batch, since a loader may be endless."""
    parts = {}
    image_count = 0
    first_shape = None
    for split, loader in loaders.items():
        image_batches = []
        label_batches = []
        for batch in loader:
            _require_images_and_labels(batch, split)
            _require_class_numbers(batch[1], split)
            images = converter.to_bytes(batch[0].detach().cpu(), split)
            first_shape = first_shape or images.shape[1:]
            _require_one_size(images, first_shape, split)
            image_count += len(images)
            require_room(image_count, images[0].numel())
            image_batches.append(images)
            label_batches.append(batch[1].cpu().long().flatten())
        if not image_batches:
            raise CourseError(f"The {split} loader is empty.\nPass one that gives at least one batch.")
        parts[split] = Split(torch.cat(image_batches), torch.cat(label_batches))
    converter.require_small_rounding_error()
    return parts


def _require_images_and_labels(batch: Sequence[Tensor], split: str) -> None:
    """Refuse anything but a pair of tensors: grey or RGB images, and a target for each."""
    if isinstance(batch, tuple | list) and len(batch) == 2 and all(isinstance(part, Tensor) for part in batch):
        images, targets = batch
        if images.ndim == 4 and images.shape[1] in (1, 3) and targets.shape[:1] == images.shape[:1]:
            return
    raise CourseError(
        f"The {split} loader does not give batches of images and labels.\n"
        "Have it give pairs of tensors: N x 3 x H x W (or N x 1 x H x W), and N class numbers."
    )


def _require_class_numbers(targets: Tensor, split: str) -> None:
    """Refuse the targets of any other task than classification, and name that task."""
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


def _require_one_size(images: Tensor, first_shape: torch.Size, split: str) -> None:
    size = tuple(images.shape[2:])
    if images.shape[1:] != first_shape or not all(side in SIDES for side in size):
        raise CourseError(
            f"The {split} loader gives images of {size} pixels.\n"
            f"Resize all to one size, with sides of {SIDES[0]} to {SIDES[-1]}."
        )
