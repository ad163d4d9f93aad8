"""Choosing paths, and writing files so that an interruption never leaves half of one."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shrinker.core.errors import CourseError, raise_if_out_of_resources

_WINDOWS_RETRIES = 20
_RETRY_SECONDS = 0.25


def user_path(path: str | Path) -> Path:
    """Return `path` with ~ expanded. `Path.expanduser` would raise on a typo such as ~Downloads."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def next_free_path(
    path: Path,
    is_free: Callable[[Path], bool] = lambda path: not os.path.lexists(path),
    pattern: str = "{stem}-{number}{suffix}",
    first_number: int = 2,
) -> Path:
    """Return `path` if it is free, or else the first free one of model-2.onnx, model-3.onnx and so on beside it.

    `pattern` makes the numbered names from {number} and the {name}, {stem} and {suffix} of `path`.
    """
    candidate = path
    number = first_number
    while not is_free(candidate):
        candidate = path.with_name(pattern.format(name=path.name, stem=path.stem, suffix=path.suffix, number=number))
        number += 1
    return candidate


def writable_folder(folder: Path) -> Path:
    """Create `folder` if it is missing, check that a file can be written there, and return it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Not tempfile, which on Windows retries without end in a protected folder.
        probe = folder / f".{uuid.uuid4().hex}.probe"
        probe.touch(exist_ok=False)
        probe.unlink()
        return folder
    except OSError as error:
        error.filename = str(folder)  # a message should not name the probe
        raise_if_out_of_resources(error)
        raise CourseError(
            f"Cannot write to the folder {folder}: {error.strerror}.\n"
            "Choose a folder that you can write to, with --out or COURSE_HOME."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that `path` holds either all of `content` or what it held before."""
    with drafted(path) as draft:
        draft.write_bytes(content)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yield a temporary file to write. It replaces `path` if the block ends without an error."""
    draft = writable_folder(path.parent) / f".{path.name}.{uuid.uuid4().hex}.draft"
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        _replace(draft, path)
    except OSError as error:
        reason = error.strerror or str(error)
        error.filename = str(path)  # a message should not name the draft
        raise_if_out_of_resources(error)
        raise CourseError(
            f"Cannot write {path}: {reason}.\nClose any program that has it open, or choose another path."
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def _replace(draft: Path, path: Path) -> None:
    """Rename `draft` to `path`. On Windows it retries, because a virus scanner may hold the old file for a moment."""
    if os.name == "nt":
        for _ in range(_WINDOWS_RETRIES):
            with suppress(PermissionError):
                draft.replace(path)
                return
            time.sleep(_RETRY_SECONDS)
    draft.replace(path)
