"""The user's own images, from a folder or from DataLoaders, as a data set."""

import hashlib
import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path

import torch
from torch import Tensor

from course_utils._system import CourseError, progress_bar
from course_utils._system.settings import BUILT_IN
from course_utils.data._readers.folder_layout import LAYOUT, MAX_FILES, clean_name, scan
from course_utils.data._readers.image_files import UnreadableImage, read_pixels, short_side
from course_utils.data.splits import ImageData, Split

SIDES = range(16, 513)
USUAL_SIDE = 224
MAX_BYTES = 4 * 2**30
_HELD_OUT = 0.1


def read_folder(root: Path, side: int | None = None, classes: Sequence[str] | None = None) -> ImageData:
    """`side` defaults to the images' median short side, up to 224, and `classes` to the sorted folder names."""
    if side is not None and (not isinstance(side, Integral) or side not in SIDES):
        raise CourseError(f"The image size {side!r} cannot be used.\nGive {SIDES[0]} to {SIDES[-1]} pixels.")
    layout = scan(root)
    found = sorted(layout["train"])
    order = found if classes is None else [clean_name(name) for name in classes]
    if sorted(order) != found:
        raise CourseError(
            f"The classes are given as {order}, but {root} has {found}.\nName each of those once, in the model's order."
        )
    files = {
        split: [(path, order.index(name)) for name in order for path in each[name]] for split, each in layout.items()
    }
    sides, skipped = {}, {}
    for path, _ in (file for each in files.values() for file in each):
        try:
            sides[path] = short_side(path)
        except UnreadableImage as error:
            skipped[path] = str(error)
    side = side or max(SIDES[0], min(USUAL_SIDE, statistics.median_low(sides.values() or [0])))
    _require_room(len(sides), 3 * side * side)

    parts = {
        split: _decoded([file for file in each if file[0] in sides], side, skipped) for split, each in files.items()
    }
    if skipped:
        lines = [f"  {clean_name(str(path.relative_to(root)))}: {cause}" for path, cause in skipped.items()]
        print(f"Skipped {len(skipped)} files that cannot be read:", *lines, sep="\n", file=sys.stderr)
    return _data_set(clean_name(root.resolve().name), order, parts)


def _decoded(files: list[tuple[Path, int]], side: int, skipped: dict[Path, str]) -> Split:
    images = torch.empty(len(files), 3, side, side, dtype=torch.uint8)
    labels: list[int] = []
    with progress_bar("reading images", len(files)) as bar:
        for path, label in files:
            try:
                images.numpy()[len(labels)] = read_pixels(path, side)
                labels.append(label)
            except UnreadableImage as error:
                skipped[path] = str(error)
            bar.update()
    return Split(images[: len(labels)], torch.tensor(labels, dtype=torch.int64))


def from_loaders(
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

    If they normalise, give their `mean` and `std`. The course undoes it here, and does it again inside the model.
    """
    loaders = {"train": train, "validation": validation, "test": test}
    shift, scale = (torch.tensor(each, dtype=torch.float32).view(-1, 1, 1) for each in (mean, std))
    parts, count, shape = {}, 0, None
    for split, loader in ((split, loader) for split, loader in loaders.items() if loader is not None):
        batches = []
        for batch in loader:
            images, labels = _as_bytes(batch, shift, scale, split)
            shape, count = shape or images.shape[1:], count + len(images)
            if images.shape[1:] != shape or not all(side in SIDES for side in shape[1:]):
                raise CourseError(
                    f"The {split} loader gives images of {tuple(images.shape[2:])} pixels.\n"
                    f"Resize all to one size, with sides of {SIDES[0]} to {SIDES[-1]}."
                )
            _require_room(count, images[0].numel())
            batches.append((images, labels))
        if not batches:
            raise CourseError(f"The {split} loader is empty.\nPass one that gives at least one batch.")
        parts[split] = Split(*(torch.cat(each) for each in zip(*batches, strict=True)))
    lowest, highest = torch.cat([part.labels for part in parts.values()]).aminmax()
    names = classes or getattr(getattr(train, "dataset", None), "classes", None) or range(int(highest) + 1)
    if lowest < 0 or highest >= len(names) or len(names) < 2:
        raise CourseError(
            f"The labels run from {lowest} to {highest}, for {len(names)} classes.\n"
            "Number at least two classes from 0, and give `classes` a name for each."
        )
    normalization = (tuple(shift.expand(3, 1, 1).flatten().tolist()), tuple(scale.expand(3, 1, 1).flatten().tolist()))
    return _data_set(name, [str(each) for each in names], parts, normalization)


def _as_bytes(batch: Sequence[Tensor], shift: Tensor, scale: Tensor, split: str) -> tuple[Tensor, Tensor]:
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2 and all(isinstance(each, Tensor) for each in batch)
    if not is_pair or batch[0].ndim != 4 or batch[0].shape[1] not in (1, 3) or batch[1].shape != batch[0].shape[:1]:
        raise CourseError(
            f"The {split} loader does not give batches of images and labels.\n"
            "Have it give pairs of tensors: N x 3 x H x W (or N x 1 x H x W), and N class numbers."
        )
    images, labels = batch[0].detach().cpu(), batch[1].cpu().long()
    if images.dtype != torch.uint8:
        pixels = images * scale + shift
        if not (pixels.min() > -0.05 and pixels.max() < 1.05):
            raise CourseError(
                f"The {split} loader's pixels run from {pixels.min():.2f} to {pixels.max():.2f}, not from 0 to 1.\n"
                "Pass the mean and std that its transform normalises with."
            )
        images = (255 * pixels).round().clamp(0, 255).byte()
    return images.expand(-1, 3, -1, -1), labels


def _require_room(count: int, bytes_each: int) -> None:
    if count > MAX_FILES or count * bytes_each > MAX_BYTES:
        raise CourseError(
            f"{count:,} images of this size take {count * bytes_each / 2**30:.1f} GiB, and the limits are "
            f"{MAX_FILES:,} images and {MAX_BYTES / 2**30:.0f} GiB.\nUse a smaller --image-size, or fewer images."
        )


def _data_set(
    name: str,
    classes: Sequence[str],
    parts: Mapping[str, Split],
    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = None,
) -> ImageData:
    """Makes the missing splits: from a validation split if there is one, since a given model never trained on it."""
    missing = [split for split in ("validation", "test") if split not in parts]
    donor, share = ("validation", 0.5) if missing == ["test"] else ("train", _HELD_OUT)
    splits = {}
    for split, part in parts.items():
        takers = missing if split == donor else []
        chosen: dict[str, list[list[int]]] = {each: [] for each in (split, *takers)}
        for label, class_name in enumerate(classes):
            pictures = _by_content(part, label)
            if len(pictures) <= len(takers):
                count = f"only {len(pictures)} different" if pictures else "no readable"
                raise CourseError(
                    f"The class {class_name!r} has {count} images in {split}, and needs at least {len(takers) + 1}.\n"
                    f"Add images to it, or remove the class. {LAYOUT}"
                )
            size = max(1, int(share * len(pictures)))
            for taker in takers:
                chosen[taker].append([index for copies in pictures[:size] for index in copies])
                del pictures[:size]
            chosen[split].append([index for copies in pictures for index in copies])
        for each, by_class in chosen.items():
            # Classes are mixed evenly, so that the first images of a split are a fair sample of it.
            places = {index: at / len(members) for members in by_class for at, index in enumerate(members)}
            order = sorted(places, key=places.__getitem__)
            splits[each] = Split(part.images[order], part.labels[order])
    name = f"own {name}" if name in BUILT_IN else name
    return ImageData(name, tuple(classes), **splits, normalization=normalization)


def _by_content(part: Split, label: int) -> list[list[int]]:
    """A class's images, in an order that no renaming changes. Copies stay together, so none is in two splits."""
    copies: dict[bytes, list[int]] = {}
    for index in (part.labels == label).nonzero().flatten().tolist():
        copies.setdefault(hashlib.sha256(part.images[index].numpy().tobytes()).digest(), []).append(index)
    return [copies[key] for key in sorted(copies)]
