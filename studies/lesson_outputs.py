"""Runs lessons top to bottom (`quick` profile, CIFAR-10) and stores the outputs that the repository keeps.

python -m studies.lesson_outputs notebooks/02_fastnas_pruning.ipynb

The quickstart has no profiles. It runs with the Colab recipe's settings, on CIFAR-10's binary or parquet files.
"""

import base64
import io
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

from course_utils._system.settings import data_source
from course_utils.data.sources import verified_source
from shrinker.core.files import write_atomically

IMAGES_TAG = "data-set-images"  # the data's pictures are not ours to republish
LARGE_PICTURE = 200_000  # characters


def mark_slides(notebook: nbformat.NotebookNode) -> None:
    """A heading starts a slide, other prose goes below it, and code appears after its prose. Set-up is left out.

    These types are for Jupyter's own slide shows. A cell that someone marked as skip or notes keeps its type.
    """
    setting_up = False
    for cell in notebook.cells:
        is_prose, tags = cell.cell_type == "markdown", cell.metadata.get("tags", [])
        setting_up = setting_up or cell.source.startswith("## Set-up")
        kind = (
            "slide"
            if is_prose and re.search(r"^#{1,2} ", cell.source, re.M)
            else "subslide"
            if is_prose
            else "fragment"
        )
        if cell.metadata.get("slideshow", {}).get("slide_type") not in ("skip", "notes"):
            cell.metadata["slideshow"] = {"slide_type": "skip" if setting_up else kind}
        setting_up = setting_up and "settings" not in tags


def shrink_pictures(notebook: nbformat.NotebookNode) -> None:
    """Stores large figures with 256 colours, so that the notebook stays under 1 MB."""
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        if len(png := output.get("data", {}).get("image/png", "")) > LARGE_PICTURE:
            smaller = io.BytesIO()
            Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB").quantize().save(smaller, "png", optimize=True)
            output.data["image/png"] = base64.b64encode(smaller.getvalue()).decode()


def refresh(path: Path) -> float:
    """Returns the seconds that the lesson took."""
    notebook = nbformat.read(path, as_version=4)
    started = time.perf_counter()
    NotebookClient(notebook, timeout=None, record_timing=False, coalesce_streams=True).execute(cwd=path.parent)
    seconds = time.perf_counter() - started
    for cell in notebook.cells:
        if IMAGES_TAG in cell.metadata.get("tags", []):
            cell.outputs = []
        elif cell.cell_type == "code":
            # Model Optimizer's console leaves an empty output behind.
            cell.outputs = [output for output in cell.outputs if output.get("data", {}).get("text/plain") != ""]
    mark_slides(notebook)
    shrink_pictures(notebook)
    write_atomically(path, f"{nbformat.writes(notebook)}\n".encode())
    return seconds


if __name__ == "__main__":
    if len(sys.argv) < 2 or data_source() == "shapes":
        sys.exit(__doc__)
    data = verified_source("cifar10" if data_source() == "auto" else data_source())
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(COURSE_PROFILE="quick", COURSE_DATA=data, COURSE_HOME=home, COURSE_PROGRESS="0")
        for lesson in map(Path, sys.argv[1:]):
            print(f"{lesson.name}: {refresh(lesson):.0f} s", flush=True)
