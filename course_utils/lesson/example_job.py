"""Lesson 08's job: real photos and a pretrained network, each with a stand-in that needs no download."""

import gzip
import os
import sys
import tarfile
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image
from safetensors.torch import load_file
from torch import nn

from course_utils._system.settings import SHAPES, prepared
from course_utils.data._readers.download import from_address
from course_utils.data.shapes import draw_shapes
from course_utils.storage.checkpoints import load_checkpoint
from shrinker.core import CourseError, user_path, writable_folder
from shrinker.core.errors import raise_if_out_of_resources, resource_failures_explained
from shrinker.loading.classifiers.factories import build
from shrinker.loading.hub import hub_file

FLOWERS = "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz"
WEIGHTS = "timm/resnet18.a1_in1k"
PREPARED_WEIGHTS, PHOTOS = "resnet18.safetensors", "flowers"


@dataclass(frozen=True)
class ExampleJob:
    """A folder of class folders, and a network for another task that expects this normalisation and this side."""

    folder: Path
    network: nn.Module = field(repr=False)
    mean: tuple[float, ...]
    std: tuple[float, ...]
    side: int


def example_job(cache: Path, photos: str | Path | None, offline: bool, drawn_images: int) -> ExampleJob:
    """`offline` asks no server. A download that fails gives the stand-in too, with a notice."""
    folder, network = given_photos(photos), None
    if not offline:
        try:
            (network := build("resnet18", 1000)).load_state_dict(load_file(weights_file()))
            folder = folder or flowers(cache)
        except CourseError as error:
            raise_if_out_of_resources(error)
            print(f"{error}\nTHE LESSON GOES ON WITH THE COURSE'S RESNET20 AS A STAND-IN.", file=sys.stderr)
            network = None
    folder = folder or _drawn(cache, drawn_images)
    if network is None:
        return ExampleJob(folder, load_checkpoint("baseline", SHAPES).model.cpu(), (0.0,) * 3, (1.0,) * 3, 32)
    return ExampleJob(folder, network.eval(), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 128)


def given_photos(photos: str | Path | None = None) -> Path | None:
    folder = user_path(given) if (given := photos or os.environ.get("COURSE_PHOTOS")) else None
    if folder and not folder.is_dir():
        raise CourseError(f"There is no folder at {folder}.\nName one that has a folder of photos for each class.")
    return folder


def weights_file() -> Path:
    return prepared(PREPARED_WEIGHTS) or hub_file(WEIGHTS, "model.safetensors")


def flowers(cache: Path, patient: bool = False) -> Path:
    folder, archive = prepared(PHOTOS) or cache / PHOTOS, cache / FLOWERS.rpartition("/")[2]
    if not folder.exists():
        from_address(FLOWERS, writable_folder(cache), patient)
        # Unpacked elsewhere first, so that an interruption leaves no half a folder.
        with resource_failures_explained(), tempfile.TemporaryDirectory(dir=cache) as scratch:
            try:
                with tarfile.open(archive) as packed:
                    packed.extractall(Path(scratch, "all"), filter="data")
            except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
                archive.unlink()
                raise CourseError(f"{archive.name} arrived damaged.\nRun this cell again to fetch it anew.") from error
            Path(scratch, "all").rename(folder)
        archive.unlink()
    return folder


def _drawn(cache: Path, count: int) -> Path:
    """From the test split, which the stand-in network has never seen."""
    folder, shapes = cache / f"{count} drawn shapes", draw_shapes(1, 1, 2 * count)
    for number, (image, label) in enumerate(zip(shapes.test.images, shapes.test.labels.tolist(), strict=True)):
        if label % 2:
            place = writable_folder(folder / shapes.classes[label])
            Image.fromarray(image.permute(1, 2, 0).numpy()).save(place / f"{number}.png")
    return folder
