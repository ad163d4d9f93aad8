"""The limits on a user's own images, and the splits that are made of them."""

import hashlib
import sys
from collections.abc import Mapping, Sequence

import torch

from shrinker.core import CourseError
from shrinker.loading.images.folder_layout import LAYOUT, MAX_FILES
from shrinker.loading.images.splits import ImageData, Split

SIDES = range(16, 513)
MAX_BYTES = 4 * 2**30
_HELD_OUT = 0.1


def require_room(count: int, bytes_each: int) -> None:
    if count > MAX_FILES or count * bytes_each > MAX_BYTES:
        raise CourseError(
            f"{count:,} images of this size take {count * bytes_each / 2**30:.1f} GiB, and the limits are "
            f"{MAX_FILES:,} images and {MAX_BYTES / 2**30:.0f} GiB.\nUse a smaller --image-size, or fewer images."
        )


def labelled_set(
    name: str,
    classes: Sequence[str],
    parts: Mapping[str, Split],
    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = None,
) -> ImageData:
    """Makes the missing splits: from a validation split if there is one, since a given model never trained on it."""
    missing = [split for split in ("validation", "test") if split not in parts]
    donor, share = ("validation", 0.5) if missing == ["test"] else ("train", _HELD_OUT)
    splits = {}
    homes: dict[bytes, list[tuple[str, int]]] = {}
    for split, part in parts.items():
        takers = missing if split == donor else []
        chosen: dict[str, list[list[int]]] = {each: [] for each in (split, *takers)}
        for label, class_name in enumerate(classes):
            by_content = _by_content(part, label)
            pictures = list(by_content.values())
            for key in by_content:
                homes.setdefault(key, []).append((split, label))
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
    _tell_of_copies([each for each in homes.values() if len(each) > 1])
    return ImageData(
        name, tuple(classes), splits["train"], splits["validation"], splits["test"], normalization=normalization
    )


def _tell_of_copies(homes: Sequence[Sequence[tuple[str, int]]]) -> None:
    """For each picture, the splits and classes in which it lies."""
    in_splits, in_classes = (sum(len({home[part] for home in each}) > 1 for each in homes) for part in (0, 1))
    if in_splits:
        print(f"Images that are in two splits: {in_splits:,}. They inflate the accuracy.", file=sys.stderr)
    if in_classes:
        print(f"Images that are in two classes: {in_classes:,}. One label of each is wrong.", file=sys.stderr)


def unlabelled_set(name: str, parts: Mapping[str, Split]) -> ImageData:
    """It has no classes yet. A quarter is for validation, since a limit of 1% takes hundreds of images to check."""
    images, pictures = parts["train"].images, list(_by_content(parts["train"], 0).values())
    if len(pictures) < 10:
        raise CourseError(f"{name} has only {len(pictures)} different images.\nGive at least 10, and better 1,000.")
    validation, test = (min(2000, len(pictures) // share) for share in (4, 10))
    splits = pictures[validation + test :], pictures[:validation], pictures[validation : validation + test]
    chosen = [[index for copies in split for index in copies] for split in splits]
    return ImageData(name, (), *(Split(images[each], torch.zeros(len(each), dtype=torch.long)) for each in chosen))


def _by_content(part: Split, label: int) -> dict[bytes, list[int]]:
    """A class's images, in an order that no renaming changes. Copies stay together, so none is in two splits."""
    copies: dict[bytes, list[int]] = {}
    for index in (part.labels == label).nonzero().flatten().tolist():
        copies.setdefault(hashlib.sha256(part.images[index].numpy().tobytes()).digest(), []).append(index)
    return dict(sorted(copies.items()))
