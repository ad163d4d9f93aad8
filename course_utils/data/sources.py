"""From the setting `data` to a data set."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from course_utils._system.settings import AUTO, BUILT_IN, CIFAR10, DATA_NAMES, SHAPES, data_source, home_folder, located
from course_utils.data._readers.cifar10_cache import cache_folder, cached_cifar10
from course_utils.data._readers.cifar10_files import holds_cifar10_files
from course_utils.data.cifar10 import read_cifar10
from course_utils.data.shapes import draw_shapes
from shrinker.core import CourseError, user_path
from shrinker.core.errors import raise_if_out_of_resources
from shrinker.folders.job_folder import require_usable
from shrinker.loading.images.loaders import read_loaders
from shrinker.loading.images.own_images import read_folder
from shrinker.loading.images.splits import ImageData


def load_data(
    source: str | Path | None = None,
    *,
    images: tuple[int | None, int | None, int | None] = (None, None, None),
    home: str | Path | None = None,
    image_size: int | None = None,
    classes: Sequence[str] | None = None,
) -> ImageData:
    """Load `cifar10`, `shapes`, `auto` or a path; by default COURSE_DATA, else `auto`.

    `images` limits the training, validation and test splits. `home` holds the cache.
    For a folder of your own images, `image_size` is their side in pixels, and `classes` the order of its folders.
    """
    source = data_source(source)
    if is_own_folder(source):
        return as_own(read_folder(user_path(source), image_size, classes)).subset(*images)
    if image_size not in (None, 32) or classes is not None:
        raise CourseError(
            f"The size and classes of the data `{source}` are fixed.\n"
            "Leave them out, or name a folder of your own images."
        )
    if source == SHAPES:
        return draw_shapes(*images)
    if source not in (AUTO, CIFAR10):
        return read_cifar10(user_path(source)).subset(*images)
    try:
        cifar10 = cached_cifar10(home_folder(home))
    except CourseError as error:
        raise_if_out_of_resources(error)
        if source == CIFAR10:
            raise
        rule = "=" * 79
        notice = "USING THE DRAWN `shapes` SET. NO RESULT BELOW IS A CIFAR-10 RESULT."
        print(rule, notice, error, rule, sep="\n", file=sys.stderr)
        return draw_shapes(*images)
    return cifar10.subset(*images)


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
    """Return a data set from loaders of (images, labels). Each is read once, so leave random augmentation out of them.

    If they normalise, give their `mean` and `std`. The course undoes it here, and does it again inside the model.
    """
    return as_own(read_loaders(train, validation, test, classes=classes, mean=mean, std=std, name=name))


def as_own(data: ImageData) -> ImageData:
    """Return the user's data under a name that no built-in data set has, since checkpoints go by that name."""
    return replace(data, name=f"own {data.name}") if data.name in BUILT_IN else data


def require_results_folder(home: Path, out: str | Path | None, source: str | None) -> None:
    """Refuse a place for a command's results that cannot be written, or that lies among the user's data."""
    folder = None if source is None or source in DATA_NAMES else user_path(source)
    is_own = folder is not None and folder.is_dir() and not holds_cifar10_files(folder)
    require_usable(home / "runs" if out is None else user_path(out), folder if is_own else None)


def is_own_folder(source: str) -> bool:
    """Return whether `source` is a folder of class folders, with no file of CIFAR-10 in it."""
    path = user_path(source)
    if source in DATA_NAMES or not path.is_dir():
        return False
    return next(path.glob("*/"), None) is not None and not holds_cifar10_files(path)


def verified_source(source: str) -> str:
    """Check the data, and return `shapes` or CIFAR-10's absolute path, which any other process can use."""
    require_built_in(source)
    load_data(source, images=(1, 1, 1))
    return str(cache_folder(home_folder()).absolute()) if source == CIFAR10 else located(source)


def require_built_in(source: str) -> None:
    """Refuse a folder of the user's own images."""
    if is_own_folder(source):
        raise CourseError(
            f"{source} holds no CIFAR-10 files, and the lessons' checkpoints know only CIFAR-10 and shapes.\n"
            "Name one of those. Your own images go to `shrink --data`, or to PHOTOS in lesson 08."
        )
