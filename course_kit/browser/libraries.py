"""JavaScript libraries, fetched once and checked against their hashes, so that pages which use them need no network."""

import logging
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pooch

from course_utils._system.settings import home_folder, prepared
from shrinker.core import CourseError, writable_folder, write_atomically
from shrinker.core.errors import raise_if_out_of_resources

FOLDER = "web"
CDN = "https://cdn.jsdelivr.net/npm"
_TIMEOUT_SECONDS = 20

Downloader = Callable[..., Any]
"""In pooch's sense: it takes an address, the file to write, and the `Pooch`."""


@dataclass(frozen=True)
class Library:
    """One version of an npm package, and the files that the course needs from it."""

    name: str
    version: str
    files: Mapping[str, str]
    """The SHA-256 of each file, by its path in the package. This is pooch's registry."""

    @property
    def address(self) -> str:
        """The package's folder on the CDN."""
        return f"{CDN}/{self.name}@{self.version}/"

    def is_in(self, folder: Path) -> bool:
        """Return whether `folder` holds all the files, undamaged."""
        for file, digest in self.files.items():
            if not (folder / file).is_file() or pooch.file_hash(str(folder / file)) != digest:
                return False
        return True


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


def npm_downloader(library: Library, scratch: Path) -> Downloader:
    """Get the package with `npm pack`, and return a downloader that takes its files from that archive.

    npm knows the user's proxy or mirror, behind which a CDN is often out of reach.
    """
    npm = shutil.which("npm")
    if npm is None:
        raise CourseError("it is not installed")
    command = [npm, "pack", "--silent", "--fetch-retries=0", f"{library.name}@{library.version}"]
    if subprocess.run(command, cwd=scratch, capture_output=True).returncode:
        raise CourseError("it could not get the package")

    def extract(address: str, output_file: str, _: object) -> None:
        with tarfile.open(next(scratch.glob("*.tgz"))) as archive:
            member = archive.extractfile(f"package/{address.removeprefix(library.address)}")
            Path(output_file).write_bytes(member.read() if member else b"")

    return extract


def cdn_downloader(library: Library, scratch: Path) -> Downloader:
    """Return pooch's own downloader."""
    return pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)


SOURCES: dict[str, Callable[[Library, Path], Downloader]] = {"npm": npm_downloader, "jsDelivr": cdn_downloader}
"""Tried in this order."""


def fetched(library: Library) -> Path:
    """Return the library's folder: the prepared one, or else the one in the cache, which is filled if need be."""
    cached = home_folder() / "cache" / FOLDER / library.name
    for folder in (prepared(f"{FOLDER}/{library.name}"), cached):
        if folder and library.is_in(folder):
            return folder
    print(f"Fetching {library.name} {library.version}. That happens only once.", file=sys.stderr)
    pooch.get_logger().setLevel(logging.WARNING)  # it would name the CDN even when npm is the source
    cache = pooch.create(writable_folder(cached), library.address, registry=dict(library.files))
    failures = []
    for source, make_downloader in SOURCES.items():
        try:
            with tempfile.TemporaryDirectory() as scratch:
                downloader = make_downloader(library, Path(scratch))
                for file in library.files:
                    cache.fetch(file, downloader=downloader)
            return cached
        except CourseError as error:
            failures.append(f" {source}: {error}.")
        except OSError as error:  # the errors of `requests` are among these
            raise_if_out_of_resources(error)
            failures.append(f" {source}: a file did not arrive ({type(error).__name__}).")
        except (ValueError, KeyError, tarfile.TarError):  # a wrong hash is a ValueError
            failures.append(f" {source}: it sent an error page or a damaged file.")
    raise CourseError(
        f"{library.name} is not in the cache, and could not be fetched.{''.join(failures)}\n"
        "Try again with a network, or set COURSE_PREPARED to a folder made by `prepare --offline`."
    )


def copy_into(folder: Path, *libraries: Library) -> None:
    """Put each library into a subfolder of `folder`, unless it is there already."""
    for library in libraries:
        target = folder / library.name
        if not library.is_in(target):
            source = fetched(library)
            for file in library.files:
                write_atomically(target / file, (source / file).read_bytes())
