"""Finding out how a user's DataLoader resizes and crops, so that the report's usage lines can do the same.

A transform is any Python code, so it is not read. It is run, and its pixels are compared with the usual ways.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset

from shrinker.core.devices import seeded
from shrinker.core.errors import raise_if_out_of_resources
from shrinker.loading.images.image_files import Framing, Processor

_METHODS = [Image.Resampling[name] for name in ("BILINEAR", "BICUBIC", "LANCZOS", "NEAREST", "BOX")]
_MOST_GREY_LEVELS = 2
"""The mean difference up to which two ways give the same pixels."""
_FILES_TO_LOOK_AT = 50


@dataclass(frozen=True)
class _ResizeAndCrop:
    """Resize a picture to `scale` times `size`, and crop the centre. Unless `squeezed`, it keeps its proportions."""

    size: tuple[int, int]
    scale: float
    squeezed: bool
    method: Image.Resampling = Image.Resampling.BILINEAR

    def run(self, photo: Image.Image) -> NDArray[np.uint8]:
        height, width = self.size
        resized = (round(width * self.scale), round(height * self.scale))
        if not self.squeezed:
            resized = (min(resized) * photo.width // min(photo.size), min(resized) * photo.height // min(photo.size))
        left, top = round((resized[0] - width) / 2), round((resized[1] - height) / 2)
        cropped = photo.resize(resized, self.method).crop((left, top, left + width, top + height))
        return np.asarray(cropped).transpose(2, 0, 1)

    def code(self) -> str:
        """Return `run` as lines for the user."""
        height, width = self.size
        resized = (round(width * self.scale), round(height * self.scale))
        size = resized if self.squeezed else f"[{min(resized)} * side // min(photo.size) for side in photo.size]"
        lines = [f"photo = photo.resize({size}, Image.Resampling.{self.method.name})"]
        if self.scale > 1 or not self.squeezed:
            lines.append(f"left, top = round((photo.width - {width}) / 2), round((photo.height - {height}) / 2)")
            lines.append(f"photo = photo.crop((left, top, left + {width}, top + {height}))")
        return "\n".join([*lines, "pixels = numpy.asarray(photo).transpose(2, 0, 1)"])


def loader_framing(loader: object, size: tuple[int, int], to_bytes: Callable[[Tensor], Tensor]) -> Framing:
    """Return how `loader` makes pixels of this size. `to_bytes` undoes its normalisation, for a batch.

    If that cannot be found out, the usage lines take only a picture that has the size already. They never guess.
    """
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    try:
        with seeded():
            for photo, item in _examples(dataset):
                image = item[0] if isinstance(item, tuple | list) else item
                if way := _matching_way(photo, to_bytes(image[None])[0].numpy(), size):
                    processor = Processor(size, way.run, "PIL", way.code())
                    return Framing(1 / way.scale, way.squeezed, way.method, processor)
    except Exception as error:  # the user's data set, on a picture that it was not written for
        raise_if_out_of_resources(error)
    code = (
        f'assert photo.size == {size[::-1]}, "First resize and crop the photo exactly as your loader does"\n'
        "pixels = numpy.asarray(photo).transpose(2, 0, 1)"
    )
    return Framing(processor=Processor(size, _ResizeAndCrop(size, 1, squeezed=True).run, "PIL", code))


def _examples(dataset: Any) -> Iterator[tuple[Image.Image, Any]]:
    """Yield pictures, each with what the data set makes of it."""
    paths = next(filter(None, map(_paths_in, getattr(dataset, "__dict__", {}).values())), [])
    if paths and len(paths) == len(dataset):
        # A square picture would look the same whether it is squeezed or cropped.
        index = max(range(min(len(paths), _FILES_TO_LOOK_AT)), key=lambda index: _elongation(paths[index]))
        with Image.open(paths[index]) as photo:
            yield photo.convert("RGB"), dataset[index]
    if callable(transform := getattr(dataset, "transform", None)):
        patches = torch.randint(256, (7, 12, 3), dtype=torch.uint8).numpy()
        probe = Image.fromarray(patches).resize((600, 350), Image.Resampling.BICUBIC)
        yield probe, transform(probe)


def _paths_in(value: object) -> Sequence[str | Path]:
    """Return the files in a list of files, or of (file, label) pairs as ImageFolder has. Otherwise return none."""
    if not isinstance(value, list | tuple):
        return []
    entries = [entry[0] if isinstance(entry, tuple | list) and entry else entry for entry in value]
    return entries if entries and isinstance(entries[0], str | Path) and Path(entries[0]).is_file() else []


def _elongation(path: str | Path) -> float:
    with Image.open(path) as photo:
        return max(photo.size) / min(photo.size)


def _matching_way(photo: Image.Image, pixels: NDArray[np.uint8], size: tuple[int, int]) -> _ResizeAndCrop | None:
    if pixels.shape[1:] != size:
        return None
    if (pixels[0] == pixels[1]).all():  # the loader makes it grey
        photo = photo.convert("L").convert("RGB")

    def difference(way: _ResizeAndCrop, picture: Image.Image) -> float:
        return float(np.abs(way.run(picture) - pixels.astype(np.float32)).mean())

    side = min(size)
    thumbnail = photo.reduce(max(1, min(photo.size) // (3 * side)))  # hundreds of ways are tried on it
    ways = [
        _ResizeAndCrop(size, resized / side, squeezed)
        for resized in range(side, side * 3 // 2 + 1)
        for squeezed in (False, True)
    ]
    nearest = sorted(ways, key=lambda way: difference(way, thumbnail))[:3]
    options = [replace(way, method=method) for way in nearest for method in _METHODS]
    best = min(options, key=lambda way: difference(way, photo))
    return best if difference(best, photo) <= _MOST_GREY_LEVELS else None
