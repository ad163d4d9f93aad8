"""The commands `run`, `shrink` and `export`."""

import filecmp
import tempfile
from pathlib import Path
from typing import Any

import course_utils
from course_utils._system.settings import SHAPES, data_source
from course_utils.profiles import read_settings
from shrinker.core import CourseError, user_path
from shrinker.core.allocator import keep_freed_memory
from shrinker.core.targets import checked_targets

_TRY = "To see both models classify a photo, give that folder to the command `try`."
_GENERATE = "llama.cpp opens model.gguf as it is. The report shows how."


def run(**flags: Any) -> None:
    read_settings(profile=flags["profile"], seed=flags["seed"])  # refuses without waiting for PyTorch
    _prepare_to_compute()
    done = course_utils.compress(**flags)
    print(f"\n{done.board}\n\nWrote model.onnx, report.json and report.html in {done.folder}\n{_TRY}")
    if done.notes:
        print("", *done.notes, sep="\n")


def shrink(**flags: Any) -> int:
    read_settings(profile=flags["profile"], seed=flags["seed"])
    checked_targets(
        *(flags[name] for name in ("max_drop", "speedup", "latency", "size", "batch", "threads", "minutes"))
    )
    _prepare_to_compute()
    done = course_utils.shrink(**flags)
    is_text = done.report["score"] == "perplexity"
    file, then = ("model.gguf", _GENERATE) if is_text else ("model.onnx", _TRY)
    files = f"{file}, {done.report['checkpoint']}, report.json and report.html"
    print(f"\n{done}\n\nWrote {files} in {done.folder}\n{then}")
    return 0 if done.met else 3


def _prepare_to_compute() -> None:
    from shrinker.core.devices import unused_gpu

    keep_freed_memory()
    if reason := unused_gpu():
        print(reason)


def export(name: str, out: Path, data: str | None, factory: str | None) -> None:
    # The data only says which checkpoints the names mean. A file says for itself what it was trained on.
    means_shapes = data_source(data) == SHAPES and not user_path(name).is_file()
    stored = course_utils.load_checkpoint(name, SHAPES if means_shapes else None, factory=factory)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, out.name) if out.exists() else out
        course_utils.export_onnx(stored.model, path, classes=stored.classes, image_shape=stored.image_shape)
        if not filecmp.cmp(path, out, shallow=False):
            raise CourseError(f"{out} exists, and holds something else.\nName another file with --out, or delete it.")
    print(f"Wrote {out}: {out.stat().st_size / 1024:,.0f} KiB, trained on {stored.dataset}.")
