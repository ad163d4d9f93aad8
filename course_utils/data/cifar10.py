"""CIFAR-10, verified, split and ordered by content.

Mirrors order the images differently, so a split by position would put a shipped checkpoint's training
images into a learner's validation set. An image's key is the SHA-256 of its record instead.
"""

import hashlib
from pathlib import Path

import numpy as np
import torch

from course_utils._system.settings import CIFAR10
from course_utils.data._readers.cifar10_files import Records, read_records
from shrinker.core import CourseError
from shrinker.loading.images.splits import ImageData, Split

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
VALIDATION_PER_CLASS = 500
DIGESTS = {
    "training": "55a61f79a40ece2ceda9fb5f9f7078f6ea2fc4952489cef56682bcf92cfcc260",
    "test": "325704b01eb92e1e2a6215ae6a916bb7db7de054af0c496be1c7be2e0fcfbf5f",
}


def record_keys(records: Records) -> list[bytes]:
    """Return each record's SHA-256, which identifies an image in any copy."""
    return [hashlib.sha256(record.data).digest() for record in records]


def set_digest(keys: list[bytes]) -> str:
    """Return a hash of a set of images that does not depend on their order."""
    return hashlib.sha256(b"".join(sorted(keys))).hexdigest()


def read_cifar10(path: Path) -> ImageData:
    """Read CIFAR-10 from an archive, a folder or parquet files. Anything but the exact images is refused."""
    training_records, test_records = read_records(path)
    training = _verified_split(training_records, "training", path)
    held_out = VALIDATION_PER_CLASS * len(CLASSES)
    return ImageData(
        name=CIFAR10,
        classes=CLASSES,
        train=Split(training.images[held_out:], training.labels[held_out:]),
        validation=training.head(held_out),
        test=_verified_split(test_records, "test", path),
    )


def _verified_split(records: Records, part: str, path: Path) -> Split:
    """Check the records' hash, and order them: the classes take turns, each in the order of its keys."""
    keys = record_keys(records)
    if set_digest(keys) != DIGESTS[part]:
        raise CourseError(
            f"The {len(records):,} {part} images in {path} are not exactly those of CIFAR-10: "
            "the copy is incomplete, altered or recompressed.\n"
            "Get a fresh copy, or use the data `cifar10` to download one."
        )
    by_class = sorted(range(len(keys)), key=lambda index: (records[index, 0], keys[index]))
    order = np.reshape(by_class, (len(CLASSES), -1)).T.flatten()
    images = np.ascontiguousarray(records[order, 1:]).reshape(-1, 3, 32, 32)
    return Split(torch.from_numpy(images), torch.from_numpy(records[order, 0]).long())
