"""JavaScript libraries, fetched once and checked, so that the pages which use them need no network."""

import hashlib
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from course_utils._system.settings import home_folder, prepared
from shrinker.core import CourseError, writable_folder, write_atomically

FOLDER = "web"
CDN = "https://cdn.jsdelivr.net/npm"


@dataclass(frozen=True)
class Library:
    name: str
    version: str
    files: Mapping[str, str]
    """Each one's path in the package, and its SHA-256."""

    def is_in(self, folder: Path) -> bool:
        return all(
            (folder / file).is_file() and hashlib.sha256((folder / file).read_bytes()).hexdigest() == digest
            for file, digest in self.files.items()
        )

    def copy(self, source: Path, target: Path) -> None:
        for file in self.files:
            write_atomically(target / file, (source / file).read_bytes())


RUNTIME = Library(
    "onnxruntime-web",
    "1.31.1",
    {
        "dist/ort.wasm.bundle.min.mjs": "51bd7168175767324ab0acfcfc4ca94a096a3826e3ebac9ccc4f195eb865f8dd",
        "dist/ort-wasm-simd-threaded.wasm": "4b884c203b0fa48d057be3332c65513ff85aa3c5bddd6946acc0fab7ecda001d",
    },
)
# This build draws its own glyphs, so it asks for no fonts.
MATHJAX = Library(
    "mathjax", "3.2.2", {"es5/tex-svg-full.js": "a4354ff94fd868aea0cc6eaaa79a57fda0588646fc46ee3700a349ee0a11cbe6"}
)
REVEAL = Library(
    "reveal.js",
    "6.0.2",
    {
        "dist/reveal.js": "aa1bbbf2617b23a623b23612cb3c5bdb63de512e652bf20fcfa832b045d37844",
        "dist/reveal.css": "615ee850cbbb98a0f688b60ed37b21819a3f54c9f3e6f20e33e63693ab74a0c0",
    },
)
LIBRARIES = (RUNTIME, MATHJAX, REVEAL)


def _with_npm(library: Library, folder: Path) -> None:
    """It knows the user's proxy or mirror, behind which a CDN is often out of reach."""
    if not (npm := shutil.which("npm")):
        raise CourseError("it is not installed.")
    command = [npm, "pack", "--silent", "--fetch-retries=0", f"{library.name}@{library.version}"]
    if subprocess.run(command, cwd=folder, capture_output=True).returncode:
        raise CourseError("it could not get the package.")
    with tarfile.open(next(folder.glob("*.tgz"))) as archive:
        for file in library.files:
            if content := archive.extractfile(f"package/{file}"):
                write_atomically(folder / file, content.read())


def _from_cdn(library: Library, folder: Path) -> None:
    from course_utils.data._readers.download import from_address

    for file in library.files:
        from_address(f"{CDN}/{library.name}@{library.version}/{file}", writable_folder((folder / file).parent))


SOURCES: dict[str, Callable[[Library, Path], None]] = {"npm": _with_npm, "jsDelivr": _from_cdn}


def fetched(library: Library) -> Path:
    """Its folder: the prepared one, or else the one in the cache."""
    cached = home_folder() / "cache" / FOLDER / library.name
    for folder in (prepared(f"{FOLDER}/{library.name}"), cached):
        if folder and library.is_in(folder):
            return folder
    print(f"Fetching {library.name} {library.version}. That happens only once.", file=sys.stderr)
    failures = []
    for source, fetch in SOURCES.items():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                fetch(library, Path(scratch))
                if not library.is_in(Path(scratch)):
                    raise CourseError("it sent an error page or a damaged file.")
            except CourseError as error:
                failures.append(f"  {source}: {error}")
                continue
            library.copy(Path(scratch), cached)
            return cached
    advice = "Try again with a network, or set COURSE_PREPARED to a folder made by `prepare --offline`."
    raise CourseError("\n".join([f"{library.name} is not in the cache, and could not be fetched.", *failures, advice]))


def copy_into(folder: Path, *libraries: Library) -> None:
    for library in libraries:
        if not library.is_in(folder / library.name):
            library.copy(fetched(library), folder / library.name)
