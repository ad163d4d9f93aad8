"""One folder with all that the lessons would download, for a room with no network."""

import filecmp
from collections.abc import Callable
from pathlib import Path

from course_kit.cli.offline_kit import complete_kit
from course_utils._system.settings import AUTO, CIFAR10, IN_CHECKOUT, SHAPES, data_source
from course_utils.data._readers.cifar10_cache import store
from course_utils.data.cifar10 import read_cifar10
from course_utils.data.sources import verified_source
from course_utils.language.model import SMOLLM2, load_language_model
from shrinker.core import CourseError, user_path, writable_folder, write_atomically
from shrinker.core.environment import quoted
from shrinker.core.errors import raise_if_out_of_resources, resource_failures_explained
from shrinker.core.files import next_free_path
from shrinker.loading.hub import hub_folder

_MODEL_FILES = ("*.json", "*.safetensors", "*.txt", "*.model", "LICENSE*", "README.md")


@resource_failures_explained()
def prepare(folder: Path, data: str | None, language_model: str | None, offline: bool) -> None:
    """Copy the data and the language model into `folder`, and print how to use it.

    Every copy is opened once it is written. One that is there already, and undamaged, is kept.
    """
    if offline and not IN_CHECKOUT:
        raise CourseError("--offline builds the course's wheel, which takes its source.\nRun it in a checkout.")
    folder = writable_folder(folder.absolute())
    data = data_source(data)
    settings = {"COURSE_DATA": SHAPES if data == SHAPES else _cifar10(folder / CIFAR10, data)}
    if language_model != "none":
        settings["COURSE_LANGUAGE_MODEL"] = _language_model(folder, language_model or SMOLLM2)
    if offline:
        complete_kit(folder, settings)
        print(f"Ready. On a machine like this one, each learner runs:\n  python {quoted(folder / 'start.py')}")
        return
    print("Ready. Let every learner read this folder, and set for them:")
    print("\n".join(f"  {name}={value}" for name, value in settings.items()))


def _cifar10(target: Path, source: str) -> str:
    """Copy CIFAR-10 to `target` unless it is there, and return that path."""
    if not _opens(read_cifar10, target):
        data = read_cifar10(Path(verified_source(CIFAR10 if source == AUTO else source)))
        store(data, target, _write_keeping_old)
        read_cifar10(target)
    return str(target)


def _language_model(folder: Path, name: str) -> str:
    """Copy a model from a folder or the Hub into `folder`, and return the copy's path."""
    source = user_path(name)
    target = folder / source.absolute().name
    is_intact = target.is_dir() and _opens(load_language_model, target)
    if not source.is_dir():
        if is_intact:
            return str(target)
        source = hub_folder(name.removeprefix("hf:"), _MODEL_FILES)
    load_language_model(source)
    files = {file for pattern in _MODEL_FILES for file in source.glob(pattern) if file.is_file()}
    differing = {
        file.name
        for file in files
        if (target / file.name).exists() and not filecmp.cmp(file, target / file.name, shallow=False)
    }
    if "config.json" in differing or (is_intact and differing):
        raise CourseError(f"{target} holds another model than {name}.\nRename it or move it, and repeat the command.")
    # The weights go last, so that a copy which has them is whole.
    for file in sorted(files, key=lambda file: file.suffix == ".safetensors"):
        _write_keeping_old(target / file.name, file.read_bytes())
    load_language_model(target)
    return str(target)


def _opens(read: Callable[[Path], object], path: Path) -> bool:
    """Return whether `read` accepts the path."""
    try:
        read(path)
    except CourseError as error:
        raise_if_out_of_resources(error)
        return False
    return True


def _write_keeping_old(path: Path, content: bytes) -> None:
    """Write a file. One of that name with other content may be damaged or the user's own, so it is renamed."""
    if path.exists():
        if path.read_bytes() == content:
            return
        kept = path.rename(next_free_path(path, pattern="{name}.old{number}", first_number=1))
        print(f"{path} held something else, which is now in {kept.name}.")
    write_atomically(path, content)
