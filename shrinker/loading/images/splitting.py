"""The limits on a user's own images, and making the splits that they lack.

Images are told apart and ordered by a hash of their pixels. So renaming files changes no split, and exact duplicates
never end up in two splits.
"""

import hashlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import torch

from shrinker.core import CourseError
from shrinker.loading.images.folder_layout import LAYOUT_ADVICE, MAX_FILES
from shrinker.loading.images.splits import ImageData, Split

SIDES = range(16, 513)
"""The heights and widths that an image may have, in pixels."""
MAX_BYTES = 4 * 2**30

_FRACTION_FROM_TRAIN = 0.1
_FRACTION_FROM_VALIDATION = 0.5

# Without labels, a limit of 1% on changed predictions takes hundreds of images to check.
_UNLABELLED_VALIDATION_DIVISOR = 4
_UNLABELLED_TEST_DIVISOR = 10
_MOST_UNLABELLED_HELD_OUT = 2000
_FEWEST_UNLABELLED = 10

Duplicates = list[int]
"""The indices of all the images that have the same pixels."""


def require_room(count: int, bytes_per_image: int) -> None:
    """Refuse a data set that is too large to be held in memory."""
    total_bytes = count * bytes_per_image
    if count > MAX_FILES or total_bytes > MAX_BYTES:
        raise CourseError(
            f"{count:,} images of this size take {total_bytes / 2**30:.1f} GiB, and the limits are "
            f"{MAX_FILES:,} images and {MAX_BYTES / 2**30:.0f} GiB.\nUse a smaller --image-size, or fewer images."
        )


def labelled_set(
    name: str,
    classes: Sequence[str],
    parts: Mapping[str, Split],
    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = None,
) -> ImageData:
    """Return a data set with the splits in `parts`. Those that it lacks are held out from the others, class by class.

    A missing test split comes from the validation split if that is given, since the model never trained on it.
    """
    missing = [split for split in ("validation", "test") if split not in parts]
    source = "validation" if missing == ["test"] else "train"
    fraction = _FRACTION_FROM_VALIDATION if source == "validation" else _FRACTION_FROM_TRAIN
    splits = {}
    occurrences: dict[bytes, list[tuple[str, int]]] = {}
    for split, part in parts.items():
        held_out = missing if split == source else []
        indices_by_class: dict[str, list[list[int]]] = {target: [] for target in (split, *held_out)}
        for label, class_name in enumerate(classes):
            by_hash = _group_duplicates(part, label)
            for image_hash in by_hash:
                occurrences.setdefault(image_hash, []).append((split, label))
            groups = list(by_hash.values())
            _require_enough_images(class_name, split, len(groups), needed=len(held_out) + 1)
            held_out_count = max(1, int(fraction * len(groups)))
            for target in held_out:
                indices_by_class[target].append(_flattened(groups[:held_out_count]))
                groups = groups[held_out_count:]
            indices_by_class[split].append(_flattened(groups))
        for target, indices in indices_by_class.items():
            order = _interleaved(indices)
            splits[target] = Split(part.images[order], part.labels[order])
    _warn_of_duplicates(occurrences.values())
    return ImageData(
        name, tuple(classes), splits["train"], splits["validation"], splits["test"], normalization=normalization
    )


def unlabelled_set(name: str, images: Split) -> ImageData:
    """Return a data set without classes, from images whose labels are all 0. A quarter of them is for validation."""
    groups = list(_group_duplicates(images, 0).values())
    if len(groups) < _FEWEST_UNLABELLED:
        raise CourseError(
            f"{name} has only {len(groups)} different images.\nGive at least {_FEWEST_UNLABELLED}, and better 1,000."
        )
    validation_count = min(_MOST_UNLABELLED_HELD_OUT, len(groups) // _UNLABELLED_VALIDATION_DIVISOR)
    test_count = min(_MOST_UNLABELLED_HELD_OUT, len(groups) // _UNLABELLED_TEST_DIVISOR)
    held_out_count = validation_count + test_count

    def split_of(chosen: Sequence[Duplicates]) -> Split:
        indices = _flattened(chosen)
        return Split(images.images[indices], images.labels[indices])

    return ImageData(
        name,
        classes=(),
        train=split_of(groups[held_out_count:]),
        validation=split_of(groups[:validation_count]),
        test=split_of(groups[validation_count:held_out_count]),
    )


def _group_duplicates(part: Split, label: int) -> dict[bytes, Duplicates]:
    """Return the images of one class by the hash of their pixels, in the order of the hashes."""
    groups: dict[bytes, Duplicates] = {}
    for index in torch.nonzero(part.labels == label).flatten().tolist():
        image_hash = hashlib.sha256(part.images[index].numpy().tobytes()).digest()
        groups.setdefault(image_hash, []).append(index)
    return dict(sorted(groups.items()))


def _flattened(groups: Sequence[Duplicates]) -> list[int]:
    return list(chain.from_iterable(groups))


def _interleaved(indices_by_class: Sequence[Sequence[int]]) -> list[int]:
    """Return the indices with each class spread evenly, so that the first images of a split are a fair sample of it."""
    positions = {}
    for indices in indices_by_class:
        for rank, index in enumerate(indices):
            positions[index] = rank / len(indices)
    return sorted(positions, key=lambda index: positions[index])


def _require_enough_images(class_name: str, split: str, count: int, needed: int) -> None:
    if count < needed:
        found = f"only {count} different" if count else "no readable"
        raise CourseError(
            f"The class {class_name!r} has {found} images in {split}, and needs at least {needed}.\n"
            f"Add images to it, or remove the class. {LAYOUT_ADVICE}"
        )


def _warn_of_duplicates(occurrences: Iterable[Sequence[tuple[str, int]]]) -> None:
    """Tell the user of images in several splits or classes. `occurrences` has each image's splits and labels."""
    in_two_splits = 0
    in_two_classes = 0
    for places in occurrences:
        if len({split for split, _ in places}) > 1:
            in_two_splits += 1
        if len({label for _, label in places}) > 1:
            in_two_classes += 1
    if in_two_splits:
        print(f"Images that are in two splits: {in_two_splits:,}. They inflate the accuracy.", file=sys.stderr)
    if in_two_classes:
        print(f"Images that are in two classes: {in_two_classes:,}. One label of each is wrong.", file=sys.stderr)
