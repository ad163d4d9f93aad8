"""Reading a folder of the user's own images as a data set."""

import math
import statistics
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from numbers import Integral
from pathlib import Path

import torch

from shrinker.core import CourseError, progress_bar
from shrinker.loading.images.folder_layout import MAX_FILES, clean_name, files_in, scan
from shrinker.loading.images.image_files import (
    CENTRAL_SQUARE,
    FULL_RANGE,
    SUFFIXES,
    Framing,
    Header,
    UnreadableImage,
    is_foreign_picture,
    least_white,
    read_header,
    read_pixels,
)
from shrinker.loading.images.splits import ImageData, Split
from shrinker.loading.images.splitting import SIDES, labelled_set, require_room, unlabelled_set

_LARGEST_DEFAULT_SIDE = 224
_MOST_FOREIGN_FRACTION = 0.1
"""A folder is refused if more of its pictures than this are in formats that cannot be read."""
_NEARLY_BLACK = 16  # of 255. The top 8 bits of a 12-bit value in a 16-bit file stay below this.
_MOST_LISTED = 5

LabelledFiles = list[tuple[Path, int]]
Skipped = dict[Path, str]
"""The files that cannot be read, each with the reason."""


def read_folder(root: Path, side: int | None = None, classes: Sequence[str] | None = None) -> ImageData:
    """Read a folder of class folders.

    `side` defaults to the images' median short side, up to 224, and `classes` to the sorted folder names.
    """
    data, _ = read_labelled(root, side, classes, CENTRAL_SQUARE)
    return data


def read_labelled(
    root: Path, side: int | None, classes: Sequence[str] | None, framing: Framing
) -> tuple[ImageData, Framing]:
    """Return the images of a folder of class folders, and `framing` with the white values that they were read with."""
    given = [clean_name(name) for name in classes or ()]
    layout = scan(root, given)
    found = sorted(layout["train"])
    order = found if classes is None else given
    if sorted(order) != found:
        raise CourseError(
            f"The classes are given as {order}, but {root} has {found}.\nName each of those once, in the model's order."
        )
    files: dict[str, LabelledFiles] = {split: [] for split in layout}
    for split, paths_by_class in layout.items():
        for label, name in enumerate(order):
            files[split] += [(path, label) for path in paths_by_class[name]]
    parts, framing = _read_splits(root, files, side, framing)
    return labelled_set(clean_name(root.resolve().name), order, parts), framing


def read_unlabelled(root: Path, side: int | None, framing: Framing) -> tuple[ImageData, Framing]:
    """Return the images of a folder without classes, and `framing` with the white values that they were read with."""
    files = {"train": [(path, 0) for path in files_in(root, root, MAX_FILES)]}
    parts, framing = _read_splits(root, files, side, framing)
    return unlabelled_set(clean_name(root.resolve().name), parts["train"]), framing


def require_usable_side(side: int | None) -> None:
    """Refuse an image size that is outside the limits. None stands for the default."""
    if side is not None and (not isinstance(side, Integral) or side not in SIDES):
        raise CourseError(f"The image size {side!r} cannot be used.\nGive {SIDES[0]} to {SIDES[-1]} pixels.")


def _read_splits(
    root: Path, files: Mapping[str, LabelledFiles], side: int | None, framing: Framing
) -> tuple[dict[str, Split], Framing]:
    """Decode the files of each split. All the headers are read first, so that a refusal comes before the slow part."""
    require_usable_side(side)
    headers: dict[Path, Header] = {}
    skipped: Skipped = {}
    for path, _ in chain.from_iterable(files.values()):
        with _skipping_unreadable(path, skipped):
            headers[path] = read_header(path)
    _refuse_many_foreign_pictures(root, headers, skipped)
    side = side or _default_side(headers.values())
    require_room(len(headers), 3 * math.prod(framing.size(side)))

    framing = replace(framing, whites=_white_values(headers, skipped))
    parts = {}
    for split, labelled_files in files.items():
        readable = [(path, label) for path, label in labelled_files if path in headers]
        parts[split] = _decoded(readable, side, framing, skipped)
    if skipped:
        print(_describe_skipped(root, skipped), file=sys.stderr)
    _warn_if_nearly_black(parts.values())
    return parts, framing


@contextmanager
def _skipping_unreadable(path: Path, skipped: Skipped) -> Iterator[None]:
    """Leave the block if the image at `path` cannot be read, and add it to `skipped`."""
    try:
        yield
    except UnreadableImage as error:
        skipped[path] = str(error)


def _refuse_many_foreign_pictures(root: Path, readable: Collection[Path], skipped: Collection[Path]) -> None:
    """Refuse a folder in which many pictures would be skipped because of their format."""
    # A camera may save each photo twice, raw and as JPEG. Skipping the raw one then loses nothing.
    readable_stems = {path.with_suffix("") for path in readable}
    foreign = [path for path in skipped if path.with_suffix("") not in readable_stems and is_foreign_picture(path)]
    total = len(foreign) + len(readable)
    if len(foreign) > _MOST_FOREIGN_FRACTION * total:
        raise CourseError(
            f"{len(foreign):,} of the {total:,} pictures in {root} are HEIC, raw or in another "
            f"format that cannot be read, such as {clean_name(foreign[0].name)}.\n"
            "Export them as JPEG from a photo program, or run ImageMagick's `magick mogrify -format jpg` on them."
        )


def _default_side(headers: Iterable[Header]) -> int:
    """Return the images' median short side, within the limits."""
    short_sides = [header.short_side for header in headers]
    median = statistics.median_low(short_sides or [0])
    return max(SIDES[0], min(_LARGEST_DEFAULT_SIDE, median))


def _white_values(headers: Mapping[Path, Header], skipped: Skipped) -> dict[str, int]:
    """Return the value of white for each depth above 8 bits.

    All the files of a depth get the same one, so that a dark picture stays darker than the others.
    """
    whites: dict[str, int] = {}
    for path, (_, depth) in headers.items():
        if depth and whites.get(depth) != FULL_RANGE["I"]:  # no file can raise it beyond that
            with _skipping_unreadable(path, skipped):
                whites[depth] = max(whites.get(depth, 0), least_white(path, depth))
    for depth, white in whites.items():
        if white != FULL_RANGE[depth]:
            kind = "float" if depth == "F" else "16-bit"
            print(f"The {kind} images are read as running from 0 (black) to {white:,} (white).", file=sys.stderr)
    return whites


def _decoded(files: LabelledFiles, side: int, framing: Framing, skipped: Skipped) -> Split:
    """Decode the files into one tensor. Those that turn out to be damaged go to `skipped`."""
    images = torch.empty(len(files), 3, *framing.size(side), dtype=torch.uint8)
    labels: list[int] = []
    with progress_bar("reading images", len(files)) as bar:
        for path, label in files:
            with _skipping_unreadable(path, skipped):
                images.numpy()[len(labels)] = read_pixels(path, side, framing)
                labels.append(label)
            bar.update()
    return Split(images[: len(labels)], torch.tensor(labels, dtype=torch.int64))


def _warn_if_nearly_black(parts: Iterable[Split]) -> None:
    brightest = max((int(part.images.max()) for part in parts if len(part)), default=255)
    if brightest < _NEARLY_BLACK:
        print(
            f"The images are nearly black: their values reach only {brightest} of 255. "
            "If they are 12-bit colour in 16-bit files, scale them to the full range.",
            file=sys.stderr,
        )


def _describe_skipped(root: Path, skipped: Skipped) -> str:
    """Return one line about the skipped files, with damaged images first. Many files of one kind are only counted."""
    images_first = sorted(skipped, key=lambda path: path.suffix.lower() not in SUFFIXES)
    by_suffix: dict[str, list[str]] = {}
    for path in images_first:
        description = f"{clean_name(str(path.relative_to(root)))} ({skipped[path]})"
        by_suffix.setdefault(path.suffix.lower(), []).append(description)
    kinds = []
    for descriptions in by_suffix.values():
        if len(descriptions) <= _MOST_LISTED:
            kinds.append("; ".join(descriptions))
        else:
            kinds.append(f"{len(descriptions):,} like {descriptions[0]}")
    ending = "…" if len(kinds) > _MOST_LISTED else "."
    return f"Skipped {len(skipped):,} files that cannot be read: {'; '.join(kinds[:_MOST_LISTED])}{ending}"
