"""Finding out how a user's DataLoader resizes and crops, so that the report's usage lines can do the same.

A transform is any Python code, so it is not read. It is run, and its pixels are compared with those of the usual
combinations of resizing and cropping.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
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
"""The mean difference up to which two transforms count as giving the same pixels."""
_LARGEST_SCALE = 1.5
"""The most that a picture is taken to be resized beyond the size of its crop."""
_THUMBNAIL_SCALE = 3
_FINALISTS = 3
_FILES_TO_LOOK_AT = 50
_PROBE_PATCHES = (7, 12)  # rows and columns
_PROBE_SIZE = (600, 350)  # width and height
_TO_PIXELS = "pixels = numpy.asarray(photo).transpose(2, 0, 1)"


@dataclass(frozen=True)
class _ResizeAndCrop:
    """Resize a picture to `scale` times `size`, and crop the centre. Unless `squeezed`, it keeps its aspect ratio."""

    size: tuple[int, int]
    """The height and width of the result."""
    scale: float
    squeezed: bool
    method: Image.Resampling = Image.Resampling.BILINEAR

    def run(self, photo: Image.Image) -> NDArray[np.uint8]:
        """Return the pixels, 3 x height x width."""
        height, width = self.size
        resized = self._scaled_size()
        if not self.squeezed:
            short_side = min(resized)
            resized = (short_side * photo.width // min(photo.size), short_side * photo.height // min(photo.size))
        left = round((resized[0] - width) / 2)
        top = round((resized[1] - height) / 2)
        cropped = photo.resize(resized, self.method).crop((left, top, left + width, top + height))
        return np.asarray(cropped).transpose(2, 0, 1)

    def code(self) -> str:
        """Return Python lines for the user that do what `run` does."""
        height, width = self.size
        resized = self._scaled_size()
        size = resized if self.squeezed else f"[{min(resized)} * side // min(photo.size) for side in photo.size]"
        lines = [f"photo = photo.resize({size}, Image.Resampling.{self.method.name})"]
        if self.scale > 1 or not self.squeezed:
            lines.append(f"left, top = round((photo.width - {width}) / 2), round((photo.height - {height}) / 2)")
            lines.append(f"photo = photo.crop((left, top, left + {width}, top + {height}))")
        return "\n".join([*lines, _TO_PIXELS])

    def _scaled_size(self) -> tuple[int, int]:
        """Return the width and height before cropping, in Pillow's order."""
        height, width = self.size
        return round(width * self.scale), round(height * self.scale)


def loader_framing(loader: object, size: tuple[int, int], to_bytes: Callable[[Tensor], Tensor]) -> Framing:
    """Return how `loader` makes pixels of this height and width. `to_bytes` undoes its normalisation, for a batch.

    If that cannot be found out, the usage lines take only a picture that has the size already. They never guess.
    """
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    try:
        with seeded():
            for photo, item in _examples(dataset):
                image = item[0] if isinstance(item, tuple | list) else item
                pixels = to_bytes(image[None])[0].numpy()
                if transform := _matching_transform(photo, pixels, size):
                    processor = Processor(size, transform.run, "PIL", transform.code())
                    return Framing(1 / transform.scale, transform.squeezed, transform.method, processor)
    except Exception as error:  # the user's data set, on a picture that it was not written for
        raise_if_out_of_resources(error)
    height, width = size
    check = f'assert photo.size == {(width, height)}, "First resize and crop the photo exactly as your loader does"'
    plain_resize = _ResizeAndCrop(size, 1, squeezed=True)
    return Framing(processor=Processor(size, plain_resize.run, "PIL", f"{check}\n{_TO_PIXELS}"))


def _examples(dataset: Any) -> Iterator[tuple[Image.Image, Any]]:
    """Yield pictures, each with what the data set makes of it: one of its own files, and then a synthetic one."""
    paths = _files_of(dataset)
    if paths and len(paths) == len(dataset):
        # A square picture would look the same whether it is squeezed or cropped.
        aspect_ratios = [_aspect_ratio(path) for path in paths[:_FILES_TO_LOOK_AT]]
        index = aspect_ratios.index(max(aspect_ratios))
        with Image.open(paths[index]) as photo:
            yield photo.convert("RGB"), dataset[index]
    transform = getattr(dataset, "transform", None)
    if callable(transform):
        patches = torch.randint(256, (*_PROBE_PATCHES, 3), dtype=torch.uint8).numpy()
        probe = Image.fromarray(patches).resize(_PROBE_SIZE, Image.Resampling.BICUBIC)
        yield probe, transform(probe)


def _files_of(dataset: object) -> Sequence[str | Path]:
    """Return the files in the data set's first attribute that lists files, or (file, label) pairs like ImageFolder."""
    for value in getattr(dataset, "__dict__", {}).values():
        if not isinstance(value, list | tuple):
            continue
        entries = [entry[0] if isinstance(entry, tuple | list) and entry else entry for entry in value]
        if entries and isinstance(entries[0], str | Path) and Path(entries[0]).is_file():
            return entries
    return []


def _aspect_ratio(path: str | Path) -> float:
    """Return the picture's long side divided by its short side."""
    with Image.open(path) as photo:
        return max(photo.size) / min(photo.size)


def _matching_transform(photo: Image.Image, pixels: NDArray[np.uint8], size: tuple[int, int]) -> _ResizeAndCrop | None:
    """Return the transform that turns `photo` into `pixels`, or None if none of the usual ones does."""
    if pixels.shape[1:] != size:
        return None
    if (pixels[0] == pixels[1]).all():  # the loader makes it grey
        photo = photo.convert("L").convert("RGB")

    def difference(transform: _ResizeAndCrop, picture: Image.Image) -> float:
        return float(np.abs(transform.run(picture) - pixels.astype(np.float32)).mean())

    side = min(size)
    candidates = []
    for resized_side in range(side, int(_LARGEST_SCALE * side) + 1):
        for squeezed in (False, True):
            candidates.append(_ResizeAndCrop(size, resized_side / side, squeezed))

    # There are hundreds, so they are ranked on a thumbnail. Only the best are tried on the photo, with every filter.
    thumbnail = photo.reduce(max(1, min(photo.size) // (_THUMBNAIL_SCALE * side)))
    candidates.sort(key=lambda transform: difference(transform, thumbnail))
    finalists = [replace(transform, method=method) for transform, method in product(candidates[:_FINALISTS], _METHODS)]
    best = min(finalists, key=lambda transform: difference(transform, photo))
    return best if difference(best, photo) <= _MOST_GREY_LEVELS else None
