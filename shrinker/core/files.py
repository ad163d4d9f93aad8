"""Writing files so that an interruption never leaves half of one."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shrinker.core.errors import CourseError, raise_if_out_of_resources


def user_path(path: str | Path) -> Path:
    """With ~ expanded. `Path.expanduser` would raise on a typo such as ~Downloads."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def writable_folder(folder: Path) -> Path:
    """Create `folder` if it is missing, and prove that a file can be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Not tempfile, which on Windows retries without end in a protected folder.
        probe = folder / f".{uuid.uuid4().hex}.probe"
        probe.touch(exist_ok=False)
        probe.unlink()
        return folder
    except OSError as error:
        error.filename = str(folder)  # and not the probe's name
        raise_if_out_of_resources(error)
        raise CourseError(
            f"Cannot write to the folder {folder}: {error.strerror}.\n"
            "Choose a folder that you can write to, with --out or COURSE_HOME."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Afterwards `path` holds either all of `content` or what it held before."""
    with drafted(path) as draft:
        draft.write_bytes(content)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A file to write, which replaces `path` when the block ends well."""
    draft = writable_folder(path.parent) / f".{path.name}.{uuid.uuid4().hex}.draft"
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        _replace(draft, path)
    except OSError as error:
        reason, error.filename = error.strerror or str(error), str(path)  # and not the draft's name
        raise_if_out_of_resources(error)
        raise CourseError(
            f"Cannot write {path}: {reason}.\nClose any program that has it open, or choose another path."
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def _replace(draft: Path, path: Path) -> None:
    """On Windows, a virus scanner or a sync client may hold the old file for a moment."""
    for _ in range(20 if os.name == "nt" else 0):
        with suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(0.25)
    draft.replace(path)
