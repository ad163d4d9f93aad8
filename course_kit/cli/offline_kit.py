"""What `prepare --offline` adds to its folder, so that start.py installs and runs the course from there alone."""

import json
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from course_kit.browser import libraries
from course_kit.cli.lessons import copy_lessons
from course_utils._system.settings import BUNDLED, home_folder
from course_utils.data import load_data
from course_utils.lesson import example_job
from shrinker.core import CourseError
from shrinker.core.environment import PROJECT, installed_version
from shrinker.folders.outputs import RECORD, Outputs

FORMAT = 1


def complete_kit(folder: Path, settings: Mapping[str, str]) -> None:
    """Add the scripts, the example job, the lessons, the wheels and start.py to a prepared folder.

    `settings` are the environment variables that name what is there already. They are stored relative to the folder, so
    that it can be moved.
    """
    if folder.resolve() == BUNDLED:
        raise CourseError(f"{folder} is the course's own folder.\nName another.")
    start = runpy.run_path(str(BUNDLED / "start.py"))
    outputs = Outputs(folder)
    program_files = (start["WHEELS"], "start.py")
    is_kit = any((folder / name).exists() for name in (RECORD, start["KIT"].name, example_job.PREPARED_WEIGHTS))
    taken = [name for name in program_files if (folder / name).exists()]
    if taken and not is_kit:
        raise CourseError(f"{folder} has its own {taken[0]}, which the course's would replace.\nName another folder.")
    outputs.require_unchanged([*program_files, start["KIT"].name, example_job.PREPARED_WEIGHTS])
    libraries.copy_into(folder / libraries.FOLDER, *libraries.LIBRARIES)
    _copy_example_job(outputs)
    copy_lessons(folder / "notebooks")
    with outputs.file(start["WHEELS"]) as wheels:  # an earlier set is replaced only once the new one is whole
        _collect_wheels(wheels, start["KIT_EXTRAS"], start["CPU_INDEX"])
    relative = {name: value.replace(str(folder), "{folder}", 1) for name, value in settings.items()}
    kit = {"format": FORMAT, "python": start["python_kind"](), "settings": relative | {"COURSE_PREPARED": "{folder}"}}
    outputs.write(start["KIT"].name, json.dumps(kit, indent=2).encode())
    outputs.write("start.py", (BUNDLED / "start.py").read_bytes())
    for note in outputs.notes:
        print(note)


def _copy_example_job(outputs: Outputs) -> None:
    """Copy the weights and the photos of the example job."""
    outputs.write(example_job.PREPARED_WEIGHTS, example_job.weights_file().read_bytes())
    photos = example_job.given_photos() or example_job.flowers(home_folder() / "cache")
    target = outputs.folder / example_job.PHOTOS
    if photos.resolve() != target.resolve():
        if target.resolve().is_relative_to(photos.resolve()) or photos.resolve().is_relative_to(target.resolve()):
            raise CourseError(f"The photos in {photos} would be copied into or over themselves.\nName another folder.")
        with outputs.file(example_job.PHOTOS) as draft:
            shutil.copytree(photos, draft, copy_function=shutil.copyfile)
    load_data(target, image_size=32)  # raises if the copy cannot be read


def _collect_wheels(target: Path, extras: str, cpu_index: str) -> None:
    """Fill the new folder `target` with wheels of the very versions that are installed here."""
    installed = metadata.distributions()
    pins = {f"{package.name}=={package.version}\n" for package in installed if package.name != PROJECT}
    index = ["--extra-index-url", cpu_index] if "+cpu" in (installed_version("torch") or "") else []
    with tempfile.TemporaryDirectory() as scratch:
        constraints = Path(scratch, "installed.txt")
        constraints.write_text("".join(sorted(pins)), "utf-8")
        options = ["--wheel-dir", str(target), "--constraint", str(constraints), *index]
        if subprocess.call([sys.executable, "-m", "pip", "wheel", *options, f".[{extras}]"], cwd=BUNDLED):
            raise CourseError("pip could not collect the wheels; its reason is above.\nFix that, and run this again.")
