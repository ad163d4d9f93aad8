"""The calls behind the files of release 2. That release made them, and later code must go on with the same calls."""

from pathlib import Path

import torch

from course_utils import compress, shrink
from course_utils.data import ImageData, Split

STORED = Path(__file__).parent / "v2"
FACTORY = f"{STORED / 'nets.py'}:small"


def _split(first, count):
    """Whole-number arithmetic, so that every processor gets the same pixels."""
    labels = torch.arange(count) % 3
    noise = torch.arange(first * 768, (first + count) * 768).view(count, 3, 16, 16) ** 2 // 7 % 97
    return Split((noise + 70 * labels.view(-1, 1, 1, 1)).byte(), labels)


DATA = ImageData("greys", ("dark", "middle", "light"), _split(0, 60), _split(60, 60), _split(120, 30))
IMAGES = DATA.test.images[:6] / 255


def shrink_images(home, factory=FACTORY):
    weights = STORED / "weights.safetensors"
    return shrink(factory, DATA, weights=weights, normalize="half", max_drop=10, profile="smoke", home=home)


def run_images(home, factory=FACTORY):
    weights = STORED / "weights.safetensors"
    return compress(factory, DATA, weights=weights, normalize="half", divisor=8, profile="smoke", home=home)


def shrink_text(home, model=STORED / "llama"):
    return shrink(model, STORED / "notes.txt", size="33kB", max_drop=50, profile="smoke", home=home)
