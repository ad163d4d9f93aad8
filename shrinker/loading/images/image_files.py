"""Decoding one image file of any common kind to 8-bit RGB pixels, resized and cropped."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from shrinker.core import CourseError
from shrinker.core.errors import raise_if_out_of_resources

MAX_PIXELS = 120_000_000
# Pillow knows more, but some of them start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".heic")
# Pictures that cannot be read here, and that the user would miss if they were skipped in silence.
_FOREIGN = (".heic", ".heif", ".jxl", ".jp2", ".dcm", ".psd", ".cr2", ".cr3", ".nef", ".arw", ".dng", ".orf", ".raf")
_HEIC_SIGNATURES = (b"ftypheic", b"ftypheix", b"ftypmif1")  # bytes 4 to 11 of the file

# Pillow's modes for more than 8 bits start with "F" for floats, and with "I" for integers.
FULL_RANGE = {"F": 1, "I": 65535}
"""The value that is white, unless the data shows otherwise."""
_USUAL_WHITES = {"F": (1, 255, 1023, 4095, 16383, 65535), "I": (255, 1023, 4095, 16383, 65535)}
_FLOAT_OVERSHOOT = 0.1
"""Resampling can take a float image beyond its range, by about this fraction."""

DRAFT_FACTOR = 4
"""A large JPEG decodes far faster at a reduced size. It stays at least this many times as large as the result."""


@dataclass(frozen=True)
class Processor:
    """The resizing and cropping of a timm or transformers model, done by its own library."""

    size: tuple[int, int]
    """The height and width of its result."""
    run: Callable[[Image.Image], NDArray[np.uint8]]
    """From an RGB picture to 3 x height x width pixels."""
    library: str
    code: str
    """Python lines that do what `run` does, from `photo` to `pixels`."""


@dataclass(frozen=True)
class Framing:
    """How a picture becomes the network's pixels.

    Its central `fraction` is kept. That is cropped to a square, or `squeezed` into one, which changes its aspect ratio.
    With a `processor`, that does the work, and the first three fields only approximate it.
    """

    fraction: float = 1.0
    squeezed: bool = False
    method: Image.Resampling = Image.Resampling.BILINEAR
    processor: Processor | None = None
    whites: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The value that is white in the data's 16-bit ("I") and float ("F") images, if it has any."""

    def size(self, side: int) -> tuple[int, int]:
        """Return the height and width of the pixels."""
        return self.processor.size if self.processor else (side, side)

    def square(self, image: Image.Image, side: int) -> Image.Image:
        """Return the picture as a square of `side` pixels, made by Pillow alone."""
        if self.squeezed:
            uncropped_side = round(side / self.fraction)
            image = image.resize((uncropped_side, uncropped_side), self.method)
        return ImageOps.fit(image, (side, side), self.method, bleed=(1 - self.fraction) / 2)

    def pixels(self, image: Image.Image, side: int) -> NDArray[np.uint8]:
        """Return an RGB picture as 3 x height x width pixels."""
        if self.processor:
            return self.processor.run(image)
        return np.asarray(self.square(image, side)).transpose(2, 0, 1)


CENTRAL_SQUARE = Framing()


class UnreadableImage(Exception):
    """A file that is damaged or is no image. It is skipped, and the user is told."""


class Header(NamedTuple):
    """What is known of an image before it is decoded."""

    short_side: int
    depth: str | None
    """None for 8 bits, "I" for larger integers, and "F" for floats."""


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Open an image. A failure to decode it inside the block becomes `UnreadableImage`."""
    too_large = CourseError(f"{path} has more than {MAX_PIXELS / 1e6:.0f} million pixels.\nShrink it, or move it away.")
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]  # an older Pillow lacks AVIF
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # about metadata, and a pixel limit of its own
            with Image.open(path, formats=formats) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                yield image
    except Image.DecompressionBombError as error:
        raise too_large from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("not an image in a format that can be read") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise_if_out_of_resources(error)
        raise UnreadableImage(getattr(error, "strerror", None) or str(error)) from error


def read_header(path: Path) -> Header:
    """Return an image's size and depth, without decoding it."""
    with _opened(path) as image:
        kind = image.mode[0]
        return Header(min(image.size), kind if kind in FULL_RANGE else None)


def is_foreign_picture(path: Path) -> bool:
    """Return whether the file is a picture in an unsupported format, such as a camera's raw file or HEIC."""
    if path.suffix.lower() in _FOREIGN:
        return True
    if not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:  # a phone's HEIC file is often named .jpg
        return file.read(12)[4:] in _HEIC_SIGNATURES


def least_white(path: Path, depth: str) -> int:
    """Return the smallest usual value for white that covers this file's values. The file does not state its range."""
    with _opened(path) as image:
        values = np.nan_to_num(np.asarray(image))
    low = float(values.min())
    high = float(values.max())
    slack = _FLOAT_OVERSHOOT if depth == "F" else 0
    for white in _USUAL_WHITES[depth]:
        if -slack * high <= low and high <= (1 + slack) * white:
            return white
    raise CourseError(
        f"{path} has values from {low:g} to {high:g}, so it is unclear what is black and what is white.\n"
        "Scale the images to the range that the network should see, from 0 to 1 or from 0 to 255."
    )


def read_pixels(path: Path, side: int, framing: Framing = CENTRAL_SQUARE) -> NDArray[np.uint8]:
    """Return the upright picture, 3 x height x width. What is transparent becomes white.

    tasks/classification/usage.py writes the same steps for the user, so change both together.
    """
    with _opened(path) as image:
        if not framing.processor:
            image.draft(None, (DRAFT_FACTOR * side, DRAFT_FACTOR * side))
        upright = ImageOps.exif_transpose(image) or image
        whites = {**FULL_RANGE, **framing.whites}
        if white := whites.get(upright.mode[0]):  # `convert` would clip these at 255
            values = np.nan_to_num(np.asarray(upright)) / white * 255
            upright = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
        if upright.has_transparency_data:
            background = Image.new("RGBA", upright.size, "white")
            upright = Image.alpha_composite(background, upright.convert("RGBA"))
        return framing.pixels(upright.convert("RGB"), side)
