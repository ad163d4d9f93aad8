"""A run's folder belongs to one job, and to one process at a time."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import nn

from shrinker.core import CourseError, writable_folder, write_atomically
from shrinker.core.tensor_files import digest
from shrinker.folders.fingerprint import fingerprint, same_fingerprint
from shrinker.loading.images.splits import ImageData

FORMAT = 1
MARKER = "run.json"
_COMPUTATION = "computation"
_ELSEWHERE = "Choose another folder with --out"
_OTHER_CODE = "the model's code computes something else now"

ModelCheck = Callable[[Path], bool]
"""Tells from a folder's files whether they belong to this job. It is asked only if run.json lacks some settings."""


def data_identity(data: ImageData) -> dict[str, Any]:
    splits = (data.train, data.validation, data.test)
    pixels = digest({f"{index} {key}": each for index, split in enumerate(splits) for key, each in vars(split).items()})
    return {"classes": data.classes, "images": pixels[:16]}


def model_identity(model: nn.Module, image_shape: tuple[int, ...]) -> dict[str, Any]:
    return {_COMPUTATION: fingerprint(model, image_shape)}


def require_usable(folder: Path, data_folder: Path | None) -> None:
    """Refuse a place for the results that cannot be written, or that lies among the data. It leaves nothing behind."""
    folder = folder.resolve()
    if data_folder:
        source = data_folder.resolve()
        is_inside = folder.is_relative_to(source)
        is_hidden = is_inside and any(part.startswith(".") for part in folder.relative_to(source).parts)
        if is_inside and not is_hidden:
            raise CourseError(
                f"The results would go to {folder}, inside the data, where they would be read as data.\n"
                f"Choose a folder outside {source} with --out."
            )
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        writable_folder(folder)
    finally:
        for path in missing:
            with suppress(OSError):  # another command has put something there meanwhile
                path.rmdir()


def default_folder(
    parent: Path,
    label: str,
    settings: dict[str, Any],
    added: Collection[str] = (),
    is_same_model: ModelCheck | None = None,
) -> Path:
    """Return the job's folder under `parent`. Another job gets another folder.

    The name is a hash of the settings without those in `added`, which folders of earlier releases lack. Jobs that
    differ only in those are numbered.
    """
    hashed = {key: value for key, value in settings.items() if key not in added}
    tag = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:6]
    dataset = re.sub(r"\W+", "_", settings["dataset"])[:40]  # the user's own name for it may hold anything
    first = parent / f"{dataset}-{label}-seed{settings['seed']}-{tag}"
    for folder in (first, *sorted(first.parent.glob(f"{first.name}-*"))):
        if (folder / MARKER).exists() and not _differences(folder, settings, is_same_model):
            return folder
    options = (first.with_name(f"{first.name}-{number}") if number > 1 else first for number in count(1))
    return next(folder for folder in options if not (folder / MARKER).exists())


@contextmanager
def claimed(
    folder: Path, settings: dict[str, Any], outputs: list[str], is_same_model: ModelCheck | None = None
) -> Iterator[None]:
    """Hold `folder` for a run that will write the files named in `outputs`."""
    lock = FileLock(writable_folder(folder) / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise CourseError(f"Another run is using {folder} right now.\n{_ELSEWHERE}, or wait for it.") from error
    try:
        stored = {}
        if (folder / MARKER).exists():
            stored = stored_settings(folder)
            if changes := _differences(folder, settings, is_same_model):
                raise CourseError(
                    f"{folder} holds a run with other settings: {'; '.join(changes[:2])}.\n"
                    f"{_ELSEWHERE}, or repeat the first command to resume that run."
                )
        elif taken := [name for name in outputs if (folder / name).exists()]:
            raise CourseError(
                f"{folder} is no run's folder, and the run would overwrite its {taken[0]}.\n{_ELSEWHERE}."
            )
        if settings.keys() - stored.keys():
            marker = {"format": FORMAT, "settings": settings | stored}
            write_atomically(folder / MARKER, json.dumps(marker, indent=2).encode())
        yield
    finally:
        lock.release()


def stored_settings(folder: Path) -> dict[str, Any]:
    try:
        stored = json.loads((folder / MARKER).read_bytes())
        is_newer, settings = stored["format"] > FORMAT, dict(stored["settings"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CourseError(
            f"{folder / MARKER} is damaged, so that run's settings are unknown.\n{_ELSEWHERE}."
        ) from error
    if is_newer:
        raise CourseError(f"{folder} was made by a newer release.\n{_ELSEWHERE}, or upgrade the course.")
    return settings


def _differences(folder: Path, settings: dict[str, Any], is_same_model: ModelCheck | None) -> list[str]:
    """Describe how the job in `folder` differs from the one with these settings."""
    stored = stored_settings(folder)
    now = json.loads(json.dumps(settings))
    # Only the stored keys are compared, so that a release can add settings and still resume older runs.
    changes = [
        f"{key} was {value} and is now {now.get(key)}"
        for key, value in stored.items()
        if key != _COMPUTATION and now.get(key) != value
    ]
    if changes:
        return changes
    if _COMPUTATION in stored and not same_fingerprint(stored[_COMPUTATION], now[_COMPUTATION]):
        return [_OTHER_CODE]
    if now.keys() - stored.keys() and is_same_model and not is_same_model(folder):
        return ["its files were made from another model, or in another way"]
    return []
