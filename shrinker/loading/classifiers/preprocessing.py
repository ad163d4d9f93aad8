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
_USUAL_CROP_FRACTIONS = (1.0, 0.95, 0.9, 0.875)
_PROBE_SIZES = ((700, 400), (480, 640), (512, 512))  # width and height
_PROBE_PATCH_SIDE = 100
_PLAIN_PICTURE_SIZE = (512, 512)
_BLUE = 2  # the last channel
_CONVNEXT_SQUEEZES_FROM = 384

# The settings of a transformers image processor that hold sizes, and those that control its arithmetic.
_SIZE_KEYS = {"height", "width", "max_height", "max_width", "shortest_edge", "longest_edge"}
_ARITHMETIC_STEPS = ("do_rescale", "do_normalize", "do_flip_channel_order", "include_top")
_ARITHMETIC_VALUES = ("rescale_factor", "rescale_offset", "image_mean", "image_std")


def probe_pictures() -> list[Image.Image]:
    """Return smooth pictures in many colours: a wide one, a tall one and a square one."""
    generator = torch.Generator().manual_seed(0)
    pictures = []
    for width, height in _PROBE_SIZES:
        shape = (height // _PROBE_PATCH_SIDE, width // _PROBE_PATCH_SIDE, 3)
        coarse = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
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
    def _processed(self, picture: Image.Image) -> Tensor:
        """Run the library's whole preprocessing."""

    @abstractmethod
    def _stated_framing(self) -> Framing:
        """Return the resizing and cropping that the library's settings describe. Its code may do something else."""

    @abstractmethod
    def _stated_normalization(self) -> MeanAndStd:
        """Return the normalisation that the library's settings describe. Its code may do something else."""

    def model_input(self, picture: Image.Image) -> Tensor:
        """Return what the library gives its model for `picture`, channels x height x width."""
        return self._processed(picture.convert("L") if self.reads_grey else picture).float()

    @cached_property
    def size(self) -> Size | None:
        """The height and width of the model's input. None if they depend on the picture."""
        shapes = {self.model_input(picture).shape[1:] for picture in probe_pictures()}
        if len(shapes) > 1:
            return None
        height, width = shapes.pop()
        return height, width

    @cached_property
    def blue_first(self) -> bool:
        """Whether the model takes blue, green and red, in that order."""
        response_to_red = (self._colour("red") - self._colour("black")).abs()
        return int(response_to_red.argmax()) == _BLUE and not self.reads_grey

    @cached_property
    def normalization(self) -> MeanAndStd:
        """All of the library's arithmetic, as a mean and a standard deviation for RGB pixels in [0, 1]."""
        # The library computes (x - mean) / std. Its results for x = 0 and x = 1 give both unknowns.
        black = self._colour("black")
        white = self._colour("white")
        std = 1 / (white - black)
        measured = torch.stack([-black * std, std])
        if self.blue_first:
            measured = measured.flip(1)
        stated = self._stated_normalization()
        # The stated numbers have no rounding errors, so a job keeps its identity on another computer.
        if torch.allclose(torch.tensor(stated).float(), measured, rtol=1e-4, atol=1e-5):
            return stated
        rounded_mean, rounded_std = measured.double().round(decimals=6).tolist()
        return rounded_mean, rounded_std

    def _colour(self, name: str) -> Tensor:
        """Return the three values that the library makes of a plain colour."""
        values = self.model_input(Image.new("RGB", _PLAIN_PICTURE_SIZE, name))
        _, height, width = values.shape
        return values[:, height // 2, width // 2].expand(3)  # the centre, since the border may be padding

    def framing(self, side: int | None) -> Framing:
        """Return how to make the model's pixels: at its own size, or at a square of `side` pixels.

        Pillow alone is used where it is measured to give the library's pixels. It reads large photos
        much faster, and the user then needs neither library to run the exported file.
        """
        stated = self._stated_framing()
        if self.size is None:
            return stated
        processor = self.processor(side)
        height, width = processor.size
        if height != width:
            return replace(stated, processor=processor)
        pictures = probe_pictures()
        wanted = [processor.run(picture).astype(np.float32) for picture in pictures]

        def gaps(framing: Framing) -> list[float]:
            """Return the mean absolute difference from the library's pixels, for each picture."""
            return [
                float(np.abs(framing.pixels(picture, height) - pixels).mean())
                for picture, pixels in zip(pictures, wanted, strict=True)
            ]

        if all(gap <= _allowed_gap(pixels) for gap, pixels in zip(gaps(stated), wanted, strict=True)):
            return stated
        # The library does the work. The nearest plain framing is for the browser, which cannot call it.
        candidates = [stated]
        for fraction in _USUAL_CROP_FRACTIONS:
            for squeezed in (False, True):
                candidates.append(Framing(fraction, squeezed, stated.method))
        nearest = min(candidates, key=lambda framing: sum(gaps(framing)))
        return replace(nearest, processor=processor)


def _allowed_gap(pixels: NDArray[np.float32]) -> float:
    """Return the difference that a shift by one pixel makes. The libraries round sizes and crops to whole pixels."""
    shifted = np.abs(pixels[:, 1:, 1:] - pixels[:, :-1, :-1]).mean()
    return float(min(shifted, _LARGEST_GAP * pixels.std()))


class TimmPreprocessing(Preprocessing):
    """The evaluation transform that timm builds from a model's data config."""

    def __init__(self, settings: dict[str, Any], channels: int) -> None:
        from timm.data import create_transform

        self.settings = settings
        self.transform = create_transform(**settings)
        self.reads_grey = channels == 1 and len(settings["mean"]) == 1

    def _processed(self, picture: Image.Image) -> Tensor:
        values: Tensor = self.transform(picture)
        return values

    def _stated_framing(self) -> Framing:
        method = Image.Resampling[self.settings["interpolation"].upper()]
        squeezed = self.settings["crop_mode"] == "squash"
        return Framing(min(1, self.settings["crop_pct"]), squeezed, method)

    def _stated_normalization(self) -> MeanAndStd:
        mean = [float(value) for value in self.settings["mean"]]
        std = [float(value) for value in self.settings["std"]]
        # A grey model's single value is repeated for the three channels.
        return mean * (3 // len(mean)), std * (3 // len(std))

    def processor(self, side: int | None) -> Processor:
        from timm.data import create_transform

        height, width = map(int, (side, side) if side else self.settings["input_size"][1:])
        crop_mode = self.settings["crop_mode"]
        mean, _ = self._stated_normalization()
        # Every value is a number or one of our own words, because these arguments are also written as code.
        arguments: dict[str, Any] = {
            "input_size": (3, height, width),
            "interpolation": self._stated_framing().method.name.lower(),
            "crop_pct": float(self.settings["crop_pct"]),
            "crop_mode": crop_mode if crop_mode in ("squash", "border") else "center",
            "mean": tuple(mean),  # the colour of a border
            "normalize": False,
        }
        transform = create_transform(**arguments)
        call = _call_as_code("timm.data.create_transform", arguments)
        code = f"transform = {call}\npixels = transform(photo).numpy()"
        return Processor((height, width), lambda picture: transform(picture).numpy(), "timm", code)


class TransformersPreprocessing(Preprocessing):
    """The image processor of a transformers model."""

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
        fraction = side / resized
        squeezed = not size.get("shortest_edge")
        # ConvNeXt's processor, which ResNets use too, crops by a fraction below 384 pixels and squeezes from there on.
        if settings.get("crop_pct") and not crop:
            if side < _CONVNEXT_SQUEEZES_FROM:
                fraction = settings["crop_pct"]
            else:
                squeezed = True
        return Framing(min(1, fraction), squeezed, method)

    def _stated_normalization(self) -> MeanAndStd:
        settings = self.settings
        scale = 255 * (settings["rescale_factor"] if settings.get("do_rescale") else 1)
        normalizes = settings.get("do_normalize")
        mean = torch.tensor(settings["image_mean"] if normalizes else 0.0).expand(3)
        std = torch.tensor(settings["image_std"] if normalizes else 1.0).expand(3)
        if settings.get("rescale_offset"):  # the processor subtracts 1 after it rescales
            mean = mean + 1
        if settings.get("include_top"):  # EfficientNet's divides a second time
            std = std * torch.tensor(settings["image_std"])
        return (mean / scale).tolist(), (std / scale).tolist()

    def processor(self, side: int | None) -> Processor:
        processor_class = type(self.image_processor)
        arguments = self._resizing_arguments(side)
        resizer = processor_class(**arguments)
        red = resizer(Image.new("RGB", _PLAIN_PICTURE_SIZE, "red"), return_tensors="pt").pixel_values[0]
        swaps_channels = bool(red[_BLUE].max() > red[0].max())  # some processors have no switch for this

        def run(picture: Image.Image) -> NDArray[np.uint8]:
            pixels: NDArray[np.uint8] = resizer(picture, return_tensors="pt").pixel_values[0].byte().numpy()
            return pixels[::-1] if swaps_channels else pixels

        call = _call_as_code(f"transformers.{processor_class.__name__}", arguments)
        code = f'processor = {call}\npixels = processor(photo, return_tensors="pt").pixel_values[0].byte().numpy()'
        if swaps_channels:
            code += "[::-1]"
        return Processor(tuple(red.shape[1:]), run, "transformers", code)

    def _resizing_arguments(self, side: int | None) -> dict[str, Any]:
        """Return the processor's settings without its arithmetic.

        They are also written as code, so only the library's own names pass, and only with numbers as values.
        """
        height, width = self.size or (1, 1)

        def scaled(key: str, length: int) -> int:
            """Return the length in the setting `key`, scaled so that the result is a square of `side` pixels."""
            if side is None:
                return int(length)
            if key.endswith("height"):
                own_side = height
            elif key.endswith("width"):
                own_side = width
            else:
                own_side = min(height, width)
            return round(length * int(side) / own_side)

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


def _call_as_code(function: str, arguments: dict[str, Any]) -> str:
    """Return a call as Python code, with one argument to a line."""
    lines = "".join(f"    {name}={value!r},\n" for name, value in arguments.items())
    return f"{function}(\n{lines})"
