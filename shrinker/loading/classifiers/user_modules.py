"""Importing the user's FILE.py, so that edits to it and to its neighbours count within one Python process."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from shrinker.core import CourseError
from shrinker.core.errors import cause_of, raise_if_out_of_resources

_sources: dict[str, tuple[Path, Path, bytes | None]] = {}
"""For each neighbour that was in use at the last import: the user's folder, its file, and the content of that."""

_OWN_PACKAGES = ("course_kit", "course_utils", "shrinker")  # a user's file may lie beside them, in the checkout


@contextmanager
def imported(path: Path) -> Iterator[ModuleType]:
    """Run a Python file and give its module. Inside the block, the modules beside it can be imported."""
    if not path.is_file():
        raise CourseError(f"There is no file at {path}.\nCheck the path.")
    folder = path.resolve().parent
    _forget_outdated_neighbours(folder)
    spec = importlib.util.spec_from_file_location(f"own_network_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(folder))
    # Python's cached bytecode misses an edit that keeps a file's size and falls into the same second.
    setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except Exception as error:  # the user's own code
            raise_if_out_of_resources(error)
            raise CourseError(f"{path} raised {cause_of(error)}\nFix it so that Python can import it.") from error
        yield module
    finally:
        sys.dont_write_bytecode = setting
        with suppress(ValueError):  # the user's code may have replaced sys.path
            sys.path.remove(str(folder))
        _sources.update({name: (folder, file, _content(file)) for name, file in _neighbours(folder).items()})


def _forget_outdated_neighbours(folder: Path) -> None:
    """Have Python import the neighbours again if any of them has changed, since the others may import from it.

    Unchanged ones stay: the user may have set values in them, and some register things that can be registered once.
    """
    neighbours = _neighbours(folder)
    outdated = {name for name, (home, _, _) in _sources.items() if home != folder and _is_in(folder, name)}
    if any(_has_changed(name, file) for name, file in neighbours.items()):
        outdated |= neighbours.keys()
    packages = {name.partition(".")[0] for name in outdated}
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
        _sources.pop(name, None)
    importlib.invalidate_caches()


def _has_changed(name: str, file: Path) -> bool:
    if name in _sources and _sources[name][1] == file:
        return _sources[name][2] != _content(file)
    # The user imported it. Its bytecode was written then, or earlier.
    try:
        return Path(importlib.util.cache_from_source(str(file))).stat().st_mtime_ns < file.stat().st_mtime_ns
    except OSError:
        return True


def _is_in(folder: Path, module_name: str) -> bool:
    top = module_name.partition(".")[0]
    return (folder / f"{top}.py").is_file() or (folder / top).is_dir()


def _neighbours(folder: Path) -> dict[str, Path]:
    """Return the imported modules that Python finds through `folder`, with their files."""
    if "site-packages" in folder.parts:
        return {}
    tops = {entry.name.removesuffix(".py") for entry in folder.iterdir()} - {*_OWN_PACKAGES, "__main__"}
    found = {}
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        file = getattr(module, "__file__", None) if top in tops else None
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
