"""How a timm or transformers model prepares a picture, found by calling its own library."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from shrinker.loading.images.image_files import Framing, Processor

Size = tuple[int, int]
MeanAndStd = tuple[Sequence[float], Sequence[float]]

_LARGEST_GAP = 0.075
"""How far Pillow's pixels may be from the library's, on average, in standard deviations of the pixels."""
_USUAL_FRACTIONS = (1.0, 0.95, 0.9, 0.875)
_SIZE_KEYS = {"height", "width", "max_height", "max_width", "shortest_edge", "longest_edge"}
_ARITHMETIC_STEPS = ("do_rescale", "do_normalize", "do_flip_channel_order", "include_top")
_ARITHMETIC_VALUES = ("rescale_factor", "rescale_offset", "image_mean", "image_std")


def probe_pictures() -> list[Image.Image]:
    """Return smooth pictures in many colours: a wide one, a tall one and a square one."""
    generator = torch.Generator().manual_seed(0)
    pictures = []
    for width, height in ((700, 400), (480, 640), (512, 512)):
        coarse = torch.randint(256, (height // 100, width // 100, 3), dtype=torch.uint8, generator=generator)
        pictures.append(Image.fromarray(coarse.numpy()).resize((width, height), Image.Resampling.BICUBIC))
    return pictures


class Preprocessing(ABC):
    """A library's preprocessing in two parts: resizing to 8-bit pixels, and arithmetic that goes into the network."""

    reads_grey: bool
    """Whether the library wants a grey picture, as it does when it has one mean for one channel."""

    @abstractmethod
    def processor(self, side: int | None) -> Processor:
        """Return the resizing alone: to the model's own size, or to a square of `side` pixels."""

    @abstractmethod
    def _processed(self, picture: Image.Image) -> Tensor: ...

    @abstractmethod
    def _stated_framing(self) -> Framing: ...

    @abstractmethod
    def _stated_normalization(self) -> MeanAndStd: ...

    def model_input(self, picture: Image.Image) -> Tensor:
        """Return what the library gives its model for `picture`, channels x height x width."""
        return self._processed(picture.convert("L") if self.reads_grey else picture).float()

    @cached_property
    def size(self) -> Size | None:
        """The height and width of the model's input. None if they depend on the picture."""
        shapes = {self.model_input(picture).shape[1:] for picture in probe_pictures()}
        height, width = next(iter(shapes))
        return (height, width) if len(shapes) == 1 else None

    @cached_property
    def blue_first(self) -> bool:
        """Whether the model takes blue, green and red, in that order."""
        return int((self._colour("red") - self._colour("black")).abs().argmax()) == 2 and not self.reads_grey

    @cached_property
    def normalization(self) -> MeanAndStd:
        """All of the library's arithmetic, as a mean and a deviation for RGB pixels in [0, 1]."""
        black, white = self._colour("black"), self._colour("white")
        std = 1 / (white - black)
        measured = torch.stack([-black * std, std])
        if self.blue_first:
            measured = measured.flip(1)
        stated = self._stated_normalization()
        # The stated numbers have no rounding errors, so a job keeps its identity on another computer.
        if torch.allclose(torch.tensor(stated).float(), measured, rtol=1e-4, atol=1e-5):
            return stated
        mean, deviation = measured.double().round(decimals=6).tolist()
        return mean, deviation

    def _colour(self, name: str) -> Tensor:
        """Return the three values that the library makes of a plain colour."""
        values = self.model_input(Image.new("RGB", (512, 512), name))
        return values[:, values.shape[1] // 2, values.shape[2] // 2].expand(3)

    def framing(self, side: int | None) -> Framing:
        """Return how to make the model's pixels: at its own size, or at a square of `side` pixels.

        Pillow alone is used where it is measured to give the library's pixels. It reads large photos
        much faster, and the user then needs neither library to run the exported file.
        """
        stated = self._stated_framing()
        if self.size is None:
            return stated
        processor = self.processor(side)
        pictures = probe_pictures()
        wanted = [processor.run(picture).astype(np.float32) for picture in pictures]
        height, width = processor.size
        if height != width:
            return replace(stated, processor=processor)

        def gaps(framing: Framing) -> list[float]:
            return [
                float(np.abs(framing.pixels(picture, height) - pixels).mean())
                for picture, pixels in zip(pictures, wanted, strict=True)
            ]

        if all(gap <= _allowed_gap(pixels) for gap, pixels in zip(gaps(stated), wanted, strict=True)):
            return stated
        others = [Framing(part, squeezed, stated.method) for part in _USUAL_FRACTIONS for squeezed in (False, True)]
        nearest = min([stated, *others], key=lambda framing: sum(gaps(framing)))
        return replace(nearest, processor=processor)


def _allowed_gap(pixels: NDArray[np.float32]) -> float:
    """Return the difference that a shift by one pixel makes. The libraries round sizes and crops to whole pixels."""
    shifted = np.abs(pixels[:, 1:, 1:] - pixels[:, :-1, :-1]).mean()
    return float(min(shifted, _LARGEST_GAP * pixels.std()))


class TimmPreprocessing(Preprocessing):
    def __init__(self, settings: dict[str, Any], channels: int) -> None:
        from timm.data import create_transform

        self.settings, self.transform = settings, create_transform(**settings)
        self.reads_grey = channels == 1 and len(settings["mean"]) == 1

    def _processed(self, picture: Image.Image) -> Tensor:
        values: Tensor = self.transform(picture)
        return values

    def _stated_framing(self) -> Framing:
        method = Image.Resampling[self.settings["interpolation"].upper()]
        return Framing(min(1, self.settings["crop_pct"]), self.settings["crop_mode"] == "squash", method)

    def _stated_normalization(self) -> MeanAndStd:
        mean, std = ([float(value) for value in self.settings[key]] for key in ("mean", "std"))
        return mean * (3 // len(mean)), std * (3 // len(std))

    def processor(self, side: int | None) -> Processor:
        from timm.data import create_transform

        height, width = map(int, (side, side) if side else self.settings["input_size"][1:])
        # Every value is a number or one of our own words, because these arguments are also written as code.
        arguments: dict[str, Any] = {
            "input_size": (3, height, width),
            "interpolation": self._stated_framing().method.name.lower(),
            "crop_pct": float(self.settings["crop_pct"]),
            "crop_mode": next((mode for mode in ("squash", "border") if mode == self.settings["crop_mode"]), "center"),
            "mean": tuple(self._stated_normalization()[0]),  # the colour of a border
            "normalize": False,
        }
        transform = create_transform(**arguments)
        code = f"transform = {_call('timm.data.create_transform', arguments)}\npixels = transform(photo).numpy()"
        return Processor((height, width), lambda picture: transform(picture).numpy(), "timm", code)


class TransformersPreprocessing(Preprocessing):
    def __init__(self, image_processor: Any, channels: int) -> None:
        self.image_processor = image_processor
        self.settings: dict[str, Any] = json.loads(image_processor.to_json_string())
        has_one_mean = not self.settings.get("do_normalize") or np.size(self.settings["image_mean"]) == 1
        self.reads_grey = channels == 1 and has_one_mean

    def _processed(self, picture: Image.Image) -> Tensor:
        values: Tensor = self.image_processor(picture, return_tensors="pt").pixel_values[0]
        return values

    def _stated_framing(self) -> Framing:
        settings = self.settings
        size = settings.get("size") or {}
        crop = settings.get("do_center_crop") and settings.get("crop_size")
        method = Image.Resampling(int(settings.get("resample", Image.Resampling.BILINEAR)))
        resized = size.get("shortest_edge") or size.get("height")
        if not resized:
            return Framing(method=method)
        side = crop["height"] if crop else resized
        # ConvNeXt's processor, which ResNets use too, crops by a fraction below 384 pixels and squeezes from there on.
        by_fraction = settings.get("crop_pct") and not crop
        fraction = settings["crop_pct"] if by_fraction and side < 384 else side / resized
        squeezes = not size.get("shortest_edge") or bool(by_fraction and side >= 384)
        return Framing(min(1, fraction), squeezes, method)

    def _stated_normalization(self) -> MeanAndStd:
        settings = self.settings
        scale = 255 * (settings["rescale_factor"] if settings.get("do_rescale") else 1)
        mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0.0, 1.0)
        mean = torch.tensor(mean).expand(3) + bool(settings.get("rescale_offset"))
        std = torch.tensor(std).expand(3)
        if settings.get("include_top"):  # EfficientNet's divides a second time
            std = std * torch.tensor(settings["image_std"])
        return (mean / scale).tolist(), (std / scale).tolist()

    def processor(self, side: int | None) -> Processor:
        kind = type(self.image_processor)
        arguments = self._resizing_arguments(side)
        resizer = kind(**arguments)
        red = resizer(Image.new("RGB", (512, 512), "red"), return_tensors="pt").pixel_values[0]
        swaps_channels = bool(red[2].max() > red[0].max())  # some processors have no switch for this

        def run(picture: Image.Image) -> NDArray[np.uint8]:
            pixels: NDArray[np.uint8] = resizer(picture, return_tensors="pt").pixel_values[0].byte().numpy()
            return pixels[::-1] if swaps_channels else pixels

        code = (
            f"processor = {_call(f'transformers.{kind.__name__}', arguments)}\n"
            'pixels = processor(photo, return_tensors="pt").pixel_values[0].byte().numpy()'
        )
        return Processor(tuple(red.shape[1:]), run, "transformers", code + "[::-1]" * swaps_channels)

    def _resizing_arguments(self, side: int | None) -> dict[str, Any]:
        """Return the processor's settings without its arithmetic.

        They are also written as code, so only the library's own names pass, and only with numbers as values.
        """
        height, width = self.size or (1, 1)

        def scaled(key: str, length: int) -> int:
            if side is None:
                return int(length)
            own = height if key.endswith("height") else width if key.endswith("width") else min(height, width)
            return round(length * int(side) / own)

        arguments: dict[str, Any] = {}
        for name in type(self.image_processor).valid_kwargs.__annotations__:
            value = self.settings.get(name)
            if name in _ARITHMETIC_STEPS:
                arguments[name] = False
            elif isinstance(value, dict):
                arguments[name] = {key: scaled(key, value[key]) for key in sorted(_SIZE_KEYS) if value.get(key)}
            elif isinstance(value, int | float) and name not in _ARITHMETIC_VALUES:
                arguments[name] = scaled(name, int(value)) if name == "resize_short" else value
        return arguments


def _call(function: str, arguments: dict[str, Any]) -> str:
    """Return a call as Python code, with one argument to a line."""
    lines = "".join(f"    {name}={value!r},\n" for name, value in arguments.items())
    return f"{function}(\n{lines})"
