"""From the setting `data` to a data set."""

import sys
from collections.abc import Sequence
from pathlib import Path

from course_utils._system import CourseError, user_path
from course_utils._system.errors import raise_if_out_of_resources
from course_utils._system.settings import AUTO, CIFAR10, DATA_NAMES, SHAPES, data_source, home_folder, located
from course_utils.data._readers.cifar10_cache import cache_folder, cached_cifar10
from course_utils.data._readers.cifar10_files import holds_cifar10_files
from course_utils.data._readers.own_images import read_folder
from course_utils.data.cifar10 import read_cifar10
from course_utils.data.shapes import draw_shapes
from course_utils.data.splits import ImageData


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
        return read_folder(user_path(source), image_size, classes).subset(*images)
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
        cifar10 = cached_cifar10(home_folder(home), insist=source == CIFAR10)
    except CourseError as error:
        raise_if_out_of_resources(error)
        if source == CIFAR10:
            raise
        rule = "=" * 79
        notice = "USING THE DRAWN `shapes` SET. NO FIGURE BELOW IS A CIFAR-10 FIGURE."
        print(rule, notice, error, rule, sep="\n", file=sys.stderr)
        return draw_shapes(*images)
    return cifar10.subset(*images)


def is_own_folder(source: str) -> bool:
    """Whether `source` is a folder of folders, with no file of CIFAR-10's in it."""
    path = user_path(source)
    if source in DATA_NAMES or not path.is_dir():
        return False
    return next(path.glob("*/"), None) is not None and not holds_cifar10_files(path)


def verified_source(source: str) -> str:
    """`shapes`, or the full path of a sound CIFAR-10, for a process with another folder and another home."""
    require_built_in(source)
    load_data(source, images=(1, 1, 1))
    return str(cache_folder(home_folder()).absolute()) if source == CIFAR10 else located(source)


def require_built_in(source: str) -> None:
    if is_own_folder(source):
        raise CourseError(
            f"{source} holds no CIFAR-10 files, and the lessons' checkpoints know only CIFAR-10 and shapes.\n"
            "Name one of those. Your own images go to `shrink --data`, or to PHOTOS in lesson 08."
        )
