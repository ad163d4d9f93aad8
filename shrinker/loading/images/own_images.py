"""A folder of the user's own images, as a data set."""

import math
import statistics
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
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

USUAL_SIDE = 224


def read_folder(root: Path, side: int | None = None, classes: Sequence[str] | None = None) -> ImageData:
    """Read a folder of class folders.

    `side` defaults to the images' median short side, up to 224, and `classes` to the sorted folder names.
    """
    return read_labelled(root, side, classes, CENTRAL_SQUARE)[0]


def read_labelled(
    root: Path, side: int | None, classes: Sequence[str] | None, framing: Framing
) -> tuple[ImageData, Framing]:
    """Return the images of a folder of class folders, and `framing` with the white values that they were read with."""
    layout = scan(root, [clean_name(name) for name in classes or ()])
    found = sorted(layout["train"])
    order = found if classes is None else [clean_name(name) for name in classes]
    if sorted(order) != found:
        raise CourseError(
            f"The classes are given as {order}, but {root} has {found}.\nName each of those once, in the model's order."
        )
    files = {
        split: [(path, order.index(name)) for name in order for path in each[name]] for split, each in layout.items()
    }
    parts, framing = _read(root, files, side, framing)
    return labelled_set(clean_name(root.resolve().name), order, parts), framing


def read_unlabelled(root: Path, side: int | None, framing: Framing) -> tuple[ImageData, Framing]:
    """Do what `read_labelled` does, for a folder without classes."""
    files = {"train": [(path, 0) for path in files_in(root, root, MAX_FILES)]}
    parts, framing = _read(root, files, side, framing)
    return unlabelled_set(clean_name(root.resolve().name), parts), framing


def require_usable_side(side: int | None) -> None:
    if side is not None and (not isinstance(side, Integral) or side not in SIDES):
        raise CourseError(f"The image size {side!r} cannot be used.\nGive {SIDES[0]} to {SIDES[-1]} pixels.")


def _read(
    root: Path, files: Mapping[str, list[tuple[Path, int]]], side: int | None, framing: Framing
) -> tuple[dict[str, Split], Framing]:
    require_usable_side(side)
    headers: dict[Path, Header] = {}
    skipped: dict[Path, str] = {}
    for path, _ in (file for each in files.values() for file in each):
        with _noting_faults(path, skipped):
            headers[path] = read_header(path)
    _refuse_many_foreign_pictures(root, headers, skipped)
    sides = [header.short_side for header in headers.values()]
    side = side or max(SIDES[0], min(USUAL_SIDE, statistics.median_low(sides or [0])))
    require_room(len(sides), 3 * math.prod(framing.size(side)))

    framing = replace(framing, whites=_whites(headers, skipped))
    parts = {
        split: _decoded([file for file in each if file[0] in headers], side, framing, skipped)
        for split, each in files.items()
    }
    if skipped:
        print(_summary(root, skipped), file=sys.stderr)
    if (brightest := max((int(each.images.max()) for each in parts.values() if len(each)), default=255)) < 16:
        print(
            f"The images are nearly black: their values reach only {brightest} of 255. "
            "If they are 12-bit colour in 16-bit files, scale them to the full range.",
            file=sys.stderr,
        )
    return parts, framing


@contextmanager
def _noting_faults(path: Path, skipped: dict[Path, str]) -> Iterator[None]:
    try:
        yield
    except UnreadableImage as error:
        skipped[path] = str(error)


def _refuse_many_foreign_pictures(root: Path, readable: Collection[Path], skipped: Collection[Path]) -> None:
    """A camera that saves each photo twice, raw and as JPEG, has lost nothing."""
    stems = {path.with_suffix("") for path in readable}
    foreign = [path for path in skipped if path.with_suffix("") not in stems and is_foreign_picture(path)]
    if len(foreign) > (len(foreign) + len(readable)) / 10:
        raise CourseError(
            f"{len(foreign):,} of the {len(foreign) + len(readable):,} pictures in {root} are HEIC, raw or in another "
            f"format that cannot be read, such as {clean_name(foreign[0].name)}.\n"
            "Export them as JPEG from a photo program, or run ImageMagick's `magick mogrify -format jpg` on them."
        )


def _whites(headers: Mapping[Path, Header], skipped: dict[Path, str]) -> dict[str, int]:
    """One range for all the files of a depth, so that a dark picture stays darker than the others."""
    whites: dict[str, int] = {}
    for path, (_, depth) in headers.items():
        if depth and whites.get(depth) != FULL_RANGE["I"]:
            with _noting_faults(path, skipped):
                whites[depth] = max(whites.get(depth, 0), least_white(path, depth))
    for depth, white in whites.items():
        if white != FULL_RANGE[depth]:
            kind = "float" if depth == "F" else "16-bit"
            print(f"The {kind} images are read as running from 0 (black) to {white:,} (white).", file=sys.stderr)
    return whites


def _decoded(files: list[tuple[Path, int]], side: int, framing: Framing, skipped: dict[Path, str]) -> Split:
    images = torch.empty(len(files), 3, *framing.size(side), dtype=torch.uint8)
    labels: list[int] = []
    with progress_bar("reading images", len(files)) as bar:
        for path, label in files:
            with _noting_faults(path, skipped):
                images.numpy()[len(labels)] = read_pixels(path, side, framing)
                labels.append(label)
            bar.update()
    return Split(images[: len(labels)], torch.tensor(labels, dtype=torch.int64))


def _summary(root: Path, skipped: Mapping[Path, str]) -> str:
    """One line, with damaged images first. Many files of one kind are counted, and not listed."""
    by_suffix: dict[str, list[str]] = {}
    for path in sorted(skipped, key=lambda each: each.suffix.lower() not in SUFFIXES):
        named = f"{clean_name(str(path.relative_to(root)))} ({skipped[path]})"
        by_suffix.setdefault(path.suffix.lower(), []).append(named)
    kinds = ["; ".join(each) if len(each) <= 5 else f"{len(each):,} like {each[0]}" for each in by_suffix.values()]
    return f"Skipped {len(skipped):,} files that cannot be read: {'; '.join(kinds[:5])}{'…' if kinds[5:] else '.'}"
