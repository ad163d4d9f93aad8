"""One verified copy of CIFAR-10 under COURSE_HOME, downloaded when it is missing."""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout

from course_utils._system import CourseError, writable_folder, write_atomically
from course_utils._system.settings import CIFAR10
from course_utils.data._readers.cifar10_files import ARCHIVES, BINARY_BATCHES, PARQUET_FILES
from course_utils.data._readers.download import from_address, from_hub
from course_utils.data.cifar10 import read_cifar10
from course_utils.data.splits import ImageData, Split

SOURCES: dict[str, Callable[[Path], None]] = {
    "Hugging Face": partial(from_hub, "uoft-cs/cifar10", [f"plain_text/{name}" for name in PARQUET_FILES]),
    "Toronto": partial(from_address, f"https://www.cs.toronto.edu/~kriz/{ARCHIVES[0]}"),
}


def cache_folder(home: Path) -> Path:
    return home / "cache" / CIFAR10


def read_cache(home: Path) -> ImageData | None:
    """None when the copy is missing or damaged. Writes nothing, so the cache may be read-only."""
    try:
        return read_cifar10(cache_folder(home))
    except CourseError:
        return None


def cached_cifar10(home: Path) -> ImageData:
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
    failures = []
    for source, download in SOURCES.items():
        folder = writable_folder(downloads / source)
        try:
            download(folder)
        except CourseError as error:
            failures.append(f"  {source}: {error}")
            continue
        try:
            data = read_cifar10(folder)
        except CourseError:
            failures.append(f"  {source}: it sent an error page or a damaged file in place of CIFAR-10.")
            for file in (file for name in (*PARQUET_FILES, *ARCHIVES) for file in folder.rglob(name)):
                file.unlink()  # and no more, since a partial download may lie beside a sign-in page
            continue
        store(data, cache)
        shutil.rmtree(folder)
        return data
    raise CourseError(
        "\n".join(["CIFAR-10 is not in the cache, and could not be downloaded.", *failures])
        + "\nTry again (what has arrived is kept), name a copy with --data or COURSE_DATA, or use the data `shapes`."
    )


def store(data: ImageData, cache: Path) -> None:
    """As six binary batch files, which load far faster than 60,000 PNG images."""

    def records(*splits: Split) -> np.ndarray:
        return np.concatenate([torch.cat([s.labels[:, None].byte(), s.images.flatten(1)], 1).numpy() for s in splits])

    batches = [*np.array_split(records(data.validation, data.train), 5), records(data.test)]
    for name, batch in zip(BINARY_BATCHES, batches, strict=True):
        write_atomically(cache / name, batch.tobytes())
