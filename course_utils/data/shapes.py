"""Ten shapes on cluttered backgrounds, drawn from a seed. It has CIFAR-10's sizes and needs no network.

The shipped `shapes` checkpoints were trained on exactly these pictures, so the drawing must not change.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from course_utils._system.settings import SHAPES
from shrinker.loading.images.splits import ImageData, Split

Field = NDArray[np.floating[Any]]

SIZES = (45_000, 5_000, 10_000)
_CHUNK = 100  # members chunk has its own seed, so a small set is the start of the large one
_SEED = 2016
_Y, _X = (np.mgrid[:32, :32] - 15.5).astype(np.float32)


def _box(x: Field, y: Field, half_width: float, half_height: float) -> Field:
    """Return members point's signed distance from a centred rectangle."""
    return np.maximum(abs(x) - half_width, abs(y) - half_height)


def _polygon(x: Field, y: Field, sides: int, apothem: float) -> Field:
    """Return members point's signed distance from a regular polygon, whose sides are `apothem` from its centre."""
    sector = 2 * np.pi / sides
    return np.hypot(x, y) * np.cos(np.arctan2(y, x) % sector - sector / 2) - apothem


# Each gives a point's distance from the outline, negative inside. A mirror image keeps its class.
_OUTLINES: dict[str, Callable[[Field, Field], Field]] = {
    "disc": lambda x, y: np.hypot(x, y) - 0.85,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.72) - 0.2,
    "crescent": lambda x, y: np.maximum(np.hypot(x, y) - 0.92, 0.68 - np.hypot(x - 0.45, y)),
    "triangle": lambda x, y: _polygon(x, y, 3, 0.55),
    "square": lambda x, y: _box(x, y, 0.73, 0.73),
    "frame": lambda x, y: abs(_box(x, y, 0.62, 0.62)) - 0.19,
    "pentagon": lambda x, y: _polygon(x, y, 5, 0.76),
    "star": lambda x, y: np.hypot(x, y) - 0.75 - 0.22 * np.cos(5 * np.arctan2(y, x)),
    "cross": lambda x, y: np.minimum(_box(x, y, 0.95, 0.3), _box(x, y, 0.3, 0.95)),
    "tee": lambda x, y: np.minimum(_box(x, y - 0.5, 0.85, 0.28), _box(x, y, 0.28, 0.78)),
}


def draw_shapes(train: int | None = None, validation: int | None = None, test: int | None = None) -> ImageData:
    """Draw the data set with so many images in members split. None means as many as CIFAR-10 has."""
    splits = []
    for part, (wanted, size) in enumerate(zip((train, validation, test), SIZES, strict=True)):
        count = size if wanted is None else min(wanted, size)
        starts = range(0, max(count, 1), _CHUNK)
        chunks = [_draw_chunk(np.random.default_rng([_SEED, part, start])) for start in starts]
        images = torch.from_numpy(np.concatenate(chunks))
        splits.append(Split(images, torch.arange(len(images)) % len(_OUTLINES)).head(count))
    return ImageData(SHAPES, tuple(_OUTLINES), *splits)


def _draw_chunk(rng: np.random.Generator) -> NDArray[np.uint8]:
    """Draw one chunk of images, in which the classes take turns. Lengths are in pixels."""

    def uniform(low: float, high: float, channels: int = 1) -> Field:
        return low + (high - low) * rng.random((_CHUNK, channels, 1, 1), dtype=np.float32)

    def random_grid(max_shift: float) -> tuple[Field, Field]:
        x, y = _X - uniform(-max_shift, max_shift), _Y - uniform(-max_shift, max_shift)
        angle = uniform(0, 2 * np.pi)
        return x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)

    def paint(canvas: Field, pixels_outside: Field, colour: Field) -> Field:
        return canvas + np.clip(0.5 - pixels_outside, 0, 1) * (colour - canvas)

    background = uniform(0.2, 0.8, 3)
    canvas: Field = background + uniform(-0.15, 0.15, 3) * np.sin(random_grid(8)[0] * uniform(0.1, 0.9))
    for _ in range(3):  # clutter on the striped background
        canvas = paint(canvas, _box(*random_grid(15), 4.0, 2.0), uniform(0, 1, 3))

    x, y = random_grid(6)
    radius = uniform(5.5, 11)
    x, y = x / (radius * uniform(0.8, 1.2)), y / radius
    distance = np.empty_like(x)
    for label, outline in enumerate(_OUTLINES.values()):
        members = slice(label, None, len(_OUTLINES))
        distance[members] = outline(x[members], y[members])
    canvas = paint(canvas, distance * radius, background + np.sign(uniform(-1, 1, 3)) * uniform(0.08, 0.4, 3))

    canvas = paint(canvas, _box(*random_grid(10), 9.0, 0.7), uniform(0, 1, 3))  # a scratch across it
    canvas += uniform(0.05, 0.35) * (rng.random(canvas.shape, dtype=np.float32) - 0.5)  # noise
    return (np.clip(canvas, 0, 1) * 255).round().astype(np.uint8)
