"""Every usual form of CIFAR-10, read into records: one label byte, then 3,072 pixel bytes."""

import io
import os
import pickle
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shrinker.core import CourseError
from shrinker.loading.array_pickles import load_array_pickle
from shrinker.loading.images.image_files import SUFFIXES

Records = NDArray[np.uint8]

RECORD_BYTES = 3073
PICKLED_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
BINARY_BATCHES = tuple(f"{name}.bin" for name in PICKLED_BATCHES)
PARQUET_FILES = ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet")
ARCHIVES = ("cifar-10-binary.tar.gz", "cifar-10-python.tar.gz")
_FILE_SETS = (BINARY_BATCHES, PICKLED_BATCHES, PARQUET_FILES)
_PARQUET_NAMES = " and ".join(PARQUET_FILES)
_MAX_DEPTH = 3  # the files may lie this many folders below the given one
_ACCEPTED_FORMS = (
    "Name cifar-10-binary.tar.gz, cifar-10-python.tar.gz, a folder with the six batch files, "
    "a folder with the two parquet files, or a folder that has a folder of images for each class."
)


def read_records(path: Path) -> tuple[Records, Records]:
    """Return the training and test records at `path`, in the order in which they are stored."""
    if not path.exists():
        raise CourseError(
            f"There is no file or folder at {path}.\nCheck the path, or use the data `cifar10`, `shapes` or `auto`."
        )
    if path.is_file() and not any(path.name in names for names in _FILE_SETS):
        return _read_archive(path)
    folder = path if path.is_dir() else path.parent
    found = _locate(folder)
    if len(found) == 1:
        return _read_archive(found[0])
    return _decode_set({file.name: _read_bytes(file) for file in found}, found[0].parent)


def holds_cifar10_files(folder: Path) -> bool:
    """Return whether any file of CIFAR-10 lies in `folder` or a little below it."""
    names = (*BINARY_BATCHES, *PICKLED_BATCHES, *PARQUET_FILES, *ARCHIVES)
    return next(_folders_with(names, folder), None) is not None


def _folders_with(names: Sequence[str], folder: Path) -> Iterator[Path]:
    """Yield each folder that has a file with one of these names, the shallowest first."""
    for depth in range(_MAX_DEPTH + 1):
        for parent in sorted(folder.glob("*/" * depth)) if depth else [folder]:
            if any(os.path.exists(parent / name) for name in names):  # noqa: PTH110 (it never raises)
                yield parent


def _locate(folder: Path) -> list[Path]:
    """Return the first complete set of files in or below `folder`, or else an archive."""
    problems = []
    for names in (*_FILE_SETS, *([archive] for archive in ARCHIVES)):
        for parent in _folders_with(names, folder):
            missing = [name for name in names if not (parent / name).is_file()]
            if not missing:
                return [parent / name for name in names]
            problems.append(f"{parent} holds only part of CIFAR-10: it lacks {', '.join(missing)}.")
    cause = problems[0] if problems else f"{folder} holds no CIFAR-10 files."
    raise CourseError(f"{cause}\n{_ACCEPTED_FORMS}")


def _read_bytes(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise CourseError(f"Cannot read {path}: {error.strerror}.\nCheck its permissions.") from error


def _unreadable(path: Path, content: bytes) -> CourseError:
    """Return the error for a file that cannot be decoded. The start of its `content` tells why."""
    cause = "is cut short, damaged or not CIFAR-10"
    if content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"<", b"{")):  # HTML or JSON
        cause = "is a server's error page, saved in place of the data"
    return CourseError(f"{path} {cause}.\nDownload it again, or use the data `cifar10` to have that done for you.")


def _read_archive(path: Path) -> tuple[Records, Records]:
    """Read a tar archive's batches in memory. Nothing is unpacked, so its paths can do no harm."""
    start = _read_bytes(path, count=64)
    if start.startswith(b"PAR1"):
        raise CourseError(f"{path} is a parquet file of another name.\nKeep both in one folder, as {_PARQUET_NAMES}.")
    other_archive = CourseError(f"{path} is an archive, and not one of CIFAR-10's.\nUnpack it, and name the folder.")
    if zipfile.is_zipfile(path):
        raise other_archive
    contents: dict[str, bytes] = {}
    try:
        with tarfile.open(path, "r:*") as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if PurePosixPath(name).suffix.lower() in SUFFIXES and not contents:
                    raise other_archive
                if name in (*BINARY_BATCHES, *PICKLED_BATCHES) and (file := archive.extractfile(member)):
                    contents[name] = file.read()
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise _unreadable(path, start) from error
    for names in (BINARY_BATCHES, PICKLED_BATCHES):
        if all(name in contents for name in names):
            return _decode_set({name: contents.pop(name) for name in names}, path)
    raise CourseError(f"{path} does not hold the six CIFAR-10 batch files.\n{_ACCEPTED_FORMS}")


def _decode_set(contents: dict[str, bytes], place: Path) -> tuple[Records, Records]:
    """Return the training and test records of a set of files, of which the last holds the test images."""
    parts = []
    for name, content in contents.items():
        decode = {".bin": _decode_binary, ".parquet": _decode_parquet, "": _decode_pickle}[Path(name).suffix]
        try:
            parts.append(decode(content))
        except (ValueError, TypeError, LookupError, OSError, EOFError, pickle.UnpicklingError) as error:
            raise _unreadable(place / name, content) from error
    return np.concatenate(parts[:-1]), parts[-1]


def _decode_binary(content: bytes) -> Records:
    return np.frombuffer(content, np.uint8).reshape(-1, RECORD_BYTES)


def _as_records(labels: Any, pixels: Any) -> Records:
    records = np.empty((len(labels), RECORD_BYTES), np.uint8)
    records[:, 0] = np.asarray(labels)
    records[:, 1:] = pixels
    return records


def _decode_parquet(content: bytes) -> Records:
    from pyarrow import parquet  # only this form needs it

    table = parquet.ParquetFile(io.BytesIO(content)).read(columns=["img", "label"], use_threads=False)
    images = (Image.open(io.BytesIO(cell["bytes"])).convert("RGB") for cell in table["img"].to_pylist())
    pixels = [np.asarray(image).transpose(2, 0, 1).flatten() for image in images]
    return _as_records(table["label"].to_pylist(), pixels)


def _decode_pickle(content: bytes) -> Records:
    batch = load_array_pickle(content)
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in dict(batch).items()}
    return _as_records(batch["labels"], batch["data"])
