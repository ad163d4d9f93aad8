"""Saving a learner's checkpoint without losing the one that it replaces."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from course_utils.data import ImageData
from course_utils.recipes import Recipe
from course_utils.storage.checkpoints import FORMAT, KIND, save_checkpoint
from shrinker.core import CourseError, write_atomically
from shrinker.core.files import drafted
from shrinker.core.tensor_files import read_tensors


def save_keeping_earlier(
    model: nn.Module, path: Path, data: ImageData, recipe: Recipe | None, record: Mapping[str, Any]
) -> bool:
    """Save a checkpoint. If `path` held a different one, copy that to `earlier/` first and return True."""
    with drafted(path) as draft:
        save_checkpoint(model, draft, data, recipe=recipe, record=record)
        replaces_another = path.exists() and not _same_checkpoint(path, draft)
        if replaces_another:
            write_atomically(_free_earlier_path(path), path.read_bytes())
    return replaces_another


def _same_checkpoint(first: Path, second: Path) -> bool:
    """Compare the fields, which include a digest of the tensors. The files list them in no fixed order."""
    try:
        return read_tensors(first, KIND, FORMAT)[1] == read_tensors(second, KIND, FORMAT)[1]
    except CourseError:  # whatever cannot be read is kept
        return False


def _free_earlier_path(path: Path) -> Path:
    """Return an unused path in `earlier/`, named after the file and the time at which it was written."""
    written = time.strftime("%Y%m%d-%H%M%S", time.localtime(path.stat().st_mtime))
    candidate = path.parent / "earlier" / f"{path.stem}-{written}{path.suffix}"
    number = 2
    while candidate.exists():
        candidate = candidate.with_stem(f"{path.stem}-{written}-{number}")
        number += 1
    return candidate
