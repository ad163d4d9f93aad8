"""Data, seed and folders. An argument beats an environment variable, which beats the default."""

import os
from numbers import Integral
from pathlib import Path

from course_utils._system.errors import CourseError
from course_utils._system.files import user_path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries notebooks/ and data/ inside the package. A checkout has them beside it.
IN_CHECKOUT = not (_PACKAGE / "bundled").is_dir()
BUNDLED = _PACKAGE.parent if IN_CHECKOUT else _PACKAGE / "bundled"


def data_source(data: str | Path | None = None) -> str:
    return str(data or os.environ.get("COURSE_DATA") or "auto")


def located(source: str) -> str:
    """The data `source`, written so that it means the same in any working folder."""
    return source if source in ("auto", "cifar10", "shapes") else str(user_path(source).absolute())


def home_folder(home: str | Path | None = None) -> Path:
    return user_path(home or os.environ.get("COURSE_HOME") or "~/compression-course-work")


def checked_seed(seed: int) -> int:
    if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise CourseError(f"The seed {seed!r} cannot be used.\nChoose a whole number from 0 to {2**32 - 1}.")
    return int(seed)
