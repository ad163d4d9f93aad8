"""Finding and claiming a job's folder. It belongs to one job, and to one process at a time."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shrinker.core import CourseError, writable_folder, write_atomically
from shrinker.core.files import next_free_path
from shrinker.folders.identity import changed_settings, folder_name

FORMAT = 1
MARKER = "run.json"
"""The file that marks a folder as a job's, and holds that job's settings."""
_ELSEWHERE = "Choose another folder with --out"
_MOST_LISTED_CHANGES = 2

ModelCheck = Callable[[Path], bool]
"""Tells from a folder's files whether they belong to this job. It is asked only if run.json lacks some settings."""


def require_usable(folder: Path, data_folder: Path | None) -> None:
    """Refuse a place for the results that cannot be written, or that lies among the data. It leaves nothing behind."""
    folder = folder.resolve()
    if data_folder:
        _require_outside(folder, data_folder.resolve())
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        writable_folder(folder)
    finally:
        for path in missing:
            with suppress(OSError):  # another command has put something there meanwhile
                path.rmdir()


def _require_outside(folder: Path, data_folder: Path) -> None:
    """Refuse a folder inside the data, unless it is hidden. The readers skip hidden folders."""
    if not folder.is_relative_to(data_folder):
        return
    is_hidden = any(part.startswith(".") for part in folder.relative_to(data_folder).parts)
    if not is_hidden:
        raise CourseError(
            f"The results would go to {folder}, inside the data, where they would be read as data.\n"
            f"Choose a folder outside {data_folder} with --out."
        )


def default_folder(
    parent: Path,
    label: str,
    settings: dict[str, Any],
    added: Collection[str] = (),
    is_same_model: ModelCheck | None = None,
) -> Path:
    """Return the job's folder under `parent`: the one that it has begun, or else a new one.

    The settings in `added` do not go into the name, so jobs that differ only in those are numbered.
    """
    first = parent / folder_name(label, settings, added)
    numbered = sorted(first.parent.glob(f"{first.name}-*"))
    for folder in (first, *numbered):
        if _holds_job(folder) and not _differences(folder, settings, is_same_model):
            return folder
    return next_free_path(first, lambda folder: not _holds_job(folder), pattern="{name}-{number}")


@contextmanager
def claimed(
    folder: Path, settings: dict[str, Any], outputs: list[str], is_same_model: ModelCheck | None = None
) -> Iterator[None]:
    """Lock `folder` for the job with these settings, which will write the files named in `outputs`.

    A folder is refused if it is in use, belongs to another job, or holds files of the user's with those names.
    """
    with _locked(folder):
        if _holds_job(folder):
            _require_same_job(folder, settings, is_same_model)
            stored = stored_settings(folder)
        else:
            _require_free_names(folder, outputs)
            stored = {}
        if settings.keys() - stored.keys():
            marker = {"format": FORMAT, "settings": settings | stored}
            write_atomically(folder / MARKER, json.dumps(marker, indent=2).encode())
        yield


def stored_settings(folder: Path) -> dict[str, Any]:
    """Return the settings of the job that `folder` belongs to."""
    try:
        marker = json.loads((folder / MARKER).read_bytes())
        is_newer = marker["format"] > FORMAT
        settings = dict(marker["settings"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CourseError(
            f"{folder / MARKER} is damaged, so that run's settings are unknown.\n{_ELSEWHERE}."
        ) from error
    if is_newer:
        raise CourseError(f"{folder} was made by a newer release.\n{_ELSEWHERE}, or upgrade the course.")
    return settings


def _holds_job(folder: Path) -> bool:
    return (folder / MARKER).exists()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = FileLock(writable_folder(folder) / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise CourseError(f"Another run is using {folder} right now.\n{_ELSEWHERE}, or wait for it.") from error
    try:
        yield
    finally:
        lock.release()


def _require_same_job(folder: Path, settings: dict[str, Any], is_same_model: ModelCheck | None) -> None:
    if changes := _differences(folder, settings, is_same_model):
        raise CourseError(
            f"{folder} holds a run with other settings: {'; '.join(changes[:_MOST_LISTED_CHANGES])}.\n"
            f"{_ELSEWHERE}, or repeat the first command to resume that run."
        )


def _require_free_names(folder: Path, names: list[str]) -> None:
    for name in names:
        if (folder / name).exists():
            raise CourseError(f"{folder} is no run's folder, and the run would overwrite its {name}.\n{_ELSEWHERE}.")


def _differences(folder: Path, settings: dict[str, Any], is_same_model: ModelCheck | None) -> list[str]:
    """Describe how the job in `folder` differs from the one with these settings."""
    stored = stored_settings(folder)
    if changes := changed_settings(stored, settings):
        return changes
    lacks_settings = bool(settings.keys() - stored.keys())
    if lacks_settings and is_same_model and not is_same_model(folder):
        return ["its files were made from another model, or in another way"]
    return []
