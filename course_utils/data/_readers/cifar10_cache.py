"""One verified copy of CIFAR-10 under COURSE_HOME, downloaded when it is missing."""

import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout

from course_utils._system.settings import CIFAR10
from course_utils.data._readers.cifar10_files import ARCHIVES, BINARY_BATCHES, PARQUET_FILES
from course_utils.data._readers.download import SILENCE_SECONDS, TooSlow, from_address, from_hub
from course_utils.data.cifar10 import read_cifar10
from shrinker.core import CourseError, writable_folder, write_atomically
from shrinker.core.errors import raise_if_out_of_resources
from shrinker.loading.images.splits import ImageData, Split

SOURCES: dict[str, Callable[[Path, bool], None]] = {
    "Hugging Face": partial(from_hub, "uoft-cs/cifar10", [f"plain_text/{name}" for name in PARQUET_FILES]),
    "Toronto": partial(from_address, f"https://www.cs.toronto.edu/~kriz/{ARCHIVES[0]}"),
}
COSTLY_SECONDS = SILENCE_SECONDS / 2
REMEMBERED_SECONDS = 24 * 3600


def cache_folder(home: Path) -> Path:
    return home / "cache" / CIFAR10


def read_cache(home: Path) -> ImageData | None:
    """None when the copy is missing or damaged. Writes nothing, so the cache may be read-only."""
    try:
        return read_cifar10(cache_folder(home))
    except CourseError as error:
        raise_if_out_of_resources(error)
        return None


def cached_cifar10(home: Path, insist: bool) -> ImageData:
    """To `insist` is to ask every source again, and to wait for a slow one if there is no other."""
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
        return read_cache(home) or _fill_cache(downloads, cache_folder(home), insist)


def _fill_cache(downloads: Path, cache: Path, insist: bool) -> ImageData:
    failures, attempts = {}, [(source, False) for source in SOURCES]
    for source, patient in attempts:
        memo, started = downloads / f"{source}.failed", time.monotonic()
        if not insist and memo.exists() and time.time() - memo.stat().st_mtime < REMEMBERED_SECONDS:
            failures[source] = f"not asked again so soon after this: {memo.read_text('utf-8')}"
            continue
        try:
            data = _downloaded(SOURCES[source], writable_folder(downloads / source), patient)
        except CourseError as error:
            raise_if_out_of_resources(error)  # no fault of this source, and another would fare no better
            failures[source] = str(error)
            if time.monotonic() - started > COSTLY_SECONDS:  # or every lesson would wait for it
                write_atomically(memo, str(error).encode())
            if insist and isinstance(error, TooSlow):
                attempts.append((source, True))  # the loop comes to it after every other source
            continue
        store(data, cache)
        shutil.rmtree(downloads / source)
        memo.unlink(missing_ok=True)
        return data
    again = "Try again" if insist else "Ask for the data `cifar10`, which tries again and waits for a slow source"
    lines = [f"  {source}: {failure}" for source, failure in failures.items()]
    raise CourseError(
        "\n".join(["CIFAR-10 is not in the cache, and could not be downloaded.", *lines])
        + f"\n{again} (what has arrived is kept). Or name a copy with --data or COURSE_DATA, or use the data `shapes`."
    )


def _downloaded(download: Callable[[Path, bool], None], folder: Path, patient: bool) -> ImageData:
    download(folder, patient)
    try:
        return read_cifar10(folder)
    except CourseError as error:
        raise_if_out_of_resources(error)
        for file in (file for name in (*PARQUET_FILES, *ARCHIVES) for file in folder.rglob(name)):
            file.unlink()  # and no more, since a partial download may lie beside a sign-in page
        raise CourseError("it sent an error page or a damaged file in place of CIFAR-10.") from error


def store(data: ImageData, cache: Path, write: Callable[[Path, bytes], None] = write_atomically) -> None:
    """As six binary batch files, which load far faster than 60,000 PNG images."""

    def records(*splits: Split) -> np.ndarray:
        return np.concatenate([torch.cat([s.labels[:, None].byte(), s.images.flatten(1)], 1).numpy() for s in splits])

    batches = [*np.array_split(records(data.validation, data.train), 5), records(data.test)]
    for name, batch in zip(BINARY_BATCHES, batches, strict=True):
        write(cache / name, batch.tobytes())
