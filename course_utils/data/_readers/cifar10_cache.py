"""One verified copy of CIFAR-10 under COURSE_HOME, downloaded when it is missing."""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout

from course_utils._system.settings import CIFAR10
from course_utils.data._readers.cifar10_files import ARCHIVES, BINARY_BATCHES, PARQUET_FILES, Records
from course_utils.data.cifar10 import read_cifar10
from shrinker.core import CourseError, writable_folder, write_atomically
from shrinker.core.errors import raise_if_out_of_resources
from shrinker.loading.downloads import download_file, download_from_hub
from shrinker.loading.images.splits import ImageData, Split

SOURCES: dict[str, Callable[[Path], object]] = {
    "Hugging Face": partial(download_from_hub, "uoft-cs/cifar10", [f"plain_text/{name}" for name in PARQUET_FILES]),
    "Toronto": partial(download_file, f"https://www.cs.toronto.edu/~kriz/{ARCHIVES[0]}"),
}
"""Each downloads CIFAR-10 into the folder that it is given. They are tried in this order."""


def cache_folder(home: Path) -> Path:
    """Return where the verified copy is kept."""
    return home / "cache" / CIFAR10


def read_cache(home: Path) -> ImageData | None:
    """Return the cached copy, or None if it is missing or damaged. The cache may be read-only."""
    try:
        return read_cifar10(cache_folder(home))
    except CourseError as error:
        raise_if_out_of_resources(error)
        return None


def cached_cifar10(home: Path) -> ImageData:
    """Return CIFAR-10 from the cache, and download it first if needed. Only one process downloads at a time."""
    if data := read_cache(home):
        return data
    downloads = writable_folder(home / "cache" / "downloads")
    lock = FileLock(downloads / "cifar10.lock")
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        print("Another notebook or run is downloading CIFAR-10. Waiting for it.", file=sys.stderr)
        held = lock.acquire()
    with held:
        # Whoever held the lock may have filled the cache meanwhile.
        return read_cache(home) or _fill_cache(downloads, cache_folder(home))


def _fill_cache(downloads: Path, cache: Path) -> ImageData:
    """Store and return the data of the first source that works."""
    failures = ""
    for source, download in SOURCES.items():
        folder = writable_folder(downloads / source)
        try:
            download(folder)
            data = _read_download(folder)
        except CourseError as error:
            raise_if_out_of_resources(error)  # the next source would fail in the same way
            failures += f"  {source}: {error}\n"
            continue
        store(data, cache)
        shutil.rmtree(folder)
        return data
    raise CourseError(
        f"CIFAR-10 is not in the cache, and could not be downloaded.\n{failures}"
        "Try again, name a copy with --data or COURSE_DATA, or use the data `shapes`."
    )


def _read_download(folder: Path) -> ImageData:
    """Verify a download. A bad one is deleted, or the next attempt would take it as finished."""
    try:
        return read_cifar10(folder)
    except CourseError as error:
        raise_if_out_of_resources(error)
        shutil.rmtree(folder)
        raise CourseError("it sent an error page or a damaged file in place of CIFAR-10.") from error


def store(data: ImageData, cache: Path, write: Callable[[Path, bytes], None] = write_atomically) -> None:
    """Write CIFAR-10 as its six binary batch files, which load far faster than 60,000 PNG images."""
    training = np.concatenate([_records(data.validation), _records(data.train)])
    batches = [*np.array_split(training, len(BINARY_BATCHES) - 1), _records(data.test)]
    for name, batch in zip(BINARY_BATCHES, batches, strict=True):
        write(cache / name, batch.tobytes())


def _records(split: Split) -> Records:
    return torch.cat([split.labels[:, None].byte(), split.images.flatten(1)], dim=1).numpy()
