"""Helpers for a course in neural-network compression. The public names are those in `__all__`."""

import importlib
from typing import TYPE_CHECKING, Any

from course_utils._system.errors import CourseError
from course_utils.recipes import Recipe

if TYPE_CHECKING:
    from course_utils._system.runtime import OnnxModel
    from course_utils.engine.pipeline import compress
    from course_utils.lesson.scoreboard import score_files, score_models
    from course_utils.lesson.start import show_source, start_language_lesson, start_lesson
    from course_utils.lesson.tables import Table
    from course_utils.storage.checkpoints import load_checkpoint, save_checkpoint
    from course_utils.storage.export import export_onnx
    from course_utils.storage.results import load_results
    from course_utils.training import train

__all__ = [
    "CourseError",
    "OnnxModel",
    "Recipe",
    "Table",
    "compress",
    "export_onnx",
    "load_checkpoint",
    "load_results",
    "save_checkpoint",
    "score_files",
    "score_models",
    "show_source",
    "start_language_lesson",
    "start_lesson",
    "train",
]

# Loaded on first use, so that `--help` answers at once and `doctor` runs even when PyTorch is broken.
_MODULES = {
    "OnnxModel": "_system.runtime",
    "Table": "lesson.tables",
    "compress": "engine.pipeline",
    "export_onnx": "storage.export",
    "load_checkpoint": "storage.checkpoints",
    "load_results": "storage.results",
    "save_checkpoint": "storage.checkpoints",
    "score_files": "lesson.scoreboard",
    "score_models": "lesson.scoreboard",
    "show_source": "lesson.start",
    "start_language_lesson": "lesson.start",
    "start_lesson": "lesson.start",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
