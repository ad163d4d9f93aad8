"""Importing the user's FILE.py, so that edits to it and to its neighbours count within one Python process.

A neighbour is a module or a package in the same folder, which the file may import.
"""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from shrinker.core import CourseError
from shrinker.core.errors import cause_of, raise_if_out_of_resources

_OWN_PACKAGES = ("course_kit", "course_utils", "shrinker")  # a user's file may lie beside them, in the checkout


class _Source(NamedTuple):
    """Where a neighbour came from, and what its file held."""

    folder: Path
    file: Path
    content: bytes | None


_sources: dict[str, _Source] = {}
"""By module name, the neighbours that were in use at the last import."""


@contextmanager
def imported(path: Path) -> Iterator[ModuleType]:
    """Run a Python file and yield its module. Inside the block, the modules beside it can be imported."""
    if not path.is_file():
        raise CourseError(f"There is no file at {path}.\nCheck the path.")
    folder = path.resolve().parent
    _forget_outdated_neighbours(folder)
    spec = importlib.util.spec_from_file_location(f"own_network_{path.stem}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.insert(0, str(folder))
    # Python's cached bytecode misses an edit that keeps a file's size and falls into the same second.
    earlier_setting = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        _execute(path, module)
        yield module
    finally:
        sys.dont_write_bytecode = earlier_setting
        with suppress(ValueError):  # the user's code may have replaced sys.path
            sys.path.remove(str(folder))
        for name, file in _neighbours(folder).items():
            _sources[name] = _Source(folder, file, _content(file))


def _execute(path: Path, module: ModuleType) -> None:
    """Run the file's source in `module`. The module's own loader might use outdated bytecode."""
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:  # the user's own code
        raise_if_out_of_resources(error)
        raise CourseError(f"{path} raised {cause_of(error)}\nFix it so that Python can import it.") from error


def _forget_outdated_neighbours(folder: Path) -> None:
    """Have Python import the neighbours again if any of them has changed, since the others may import from it.

    Unchanged ones stay: the user may have set values in them, and some register things that can be registered once.
    """
    neighbours = _neighbours(folder)
    # A module from another folder would hide this folder's module of the same name.
    outdated = {name for name, source in _sources.items() if source.folder != folder and _is_in(folder, name)}
    if any(_has_changed(name, file) for name, file in neighbours.items()):
        outdated |= neighbours.keys()
    packages = {_top_package(name) for name in outdated}
    for name in list(sys.modules):
        if _top_package(name) in packages:
            del sys.modules[name]
            _sources.pop(name, None)
    importlib.invalidate_caches()


def _has_changed(name: str, file: Path) -> bool:
    """Return whether the module's file has changed since it was imported."""
    source = _sources.get(name)
    if source and source.file == file:
        return source.content != _content(file)
    # The user imported it. Its bytecode was written then, or earlier.
    bytecode = Path(importlib.util.cache_from_source(str(file)))
    try:
        return bytecode.stat().st_mtime_ns < file.stat().st_mtime_ns
    except OSError:
        return True


def _top_package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _is_in(folder: Path, module_name: str) -> bool:
    top = _top_package(module_name)
    return (folder / f"{top}.py").is_file() or (folder / top).is_dir()


def _neighbours(folder: Path) -> dict[str, Path]:
    """Return the imported modules that Python finds through `folder`, with their files."""
    if "site-packages" in folder.parts:
        return {}
    local_names = {entry.name.removesuffix(".py") for entry in folder.iterdir()} - {*_OWN_PACKAGES, "__main__"}
    found = {}
    for name, module in list(sys.modules.items()):
        top = _top_package(name)
        if top not in local_names:
            continue
        file = getattr(module, "__file__", None)
        if isinstance(file, str) and file.endswith(".py"):
            path = Path(file).resolve()
            if path == (folder / f"{top}.py").resolve() or path.is_relative_to((folder / top).resolve()):
                found[name] = path
    return found


def _content(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None
