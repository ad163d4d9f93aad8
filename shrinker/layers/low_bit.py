"""Layers whose weights, and perhaps inputs, are in one of `number_formats`. They compute in float32."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shrinker.core import CourseError
from shrinker.layers.number_formats import Packed, round_to


def as_rows(weight: Tensor) -> Tensor:
    """One row for each output. A convolution's input channels go last, so that a block is neighbouring channels."""
    return weight.movedim(1, -1).flatten(1)


class Rounded(nn.Module):
    """Float rows that are rounded whenever they are used, so that they can be trained."""

    def __init__(self, rows: Tensor, format: str) -> None:
        super().__init__()
        self.format = format
        self.rows = nn.Parameter(rows.detach().contiguous(), rows.requires_grad)

    def forward(self) -> Tensor:
        return round_to(self.rows, self.format)


class InputRounder(nn.Module):
    """Block scales follow each input. `amax` was calibrated, so that no image affects another of its batch."""

    amax: Tensor

    def __init__(self, format: str, amax: Tensor, channel_axis: int) -> None:
        super().__init__()
        self.format, self.channel_axis = format, channel_axis
        self.register_buffer("amax", amax.float())

    def forward(self, x: Tensor) -> Tensor:
        if self.format == "int8":  # one scale for the whole tensor, as in lesson 04
            scale = self.amax.clamp(min=1e-12) / 127
            return (x.detach() / scale).round_().clamp_(-127, 127) * scale + (x - x.detach())
        return round_to(x.movedim(self.channel_axis, -1), self.format, self.amax).movedim(-1, self.channel_axis)


class LowBit(nn.Module):
    """Mixed into a layer, it replaces the weight by what `stored` gives."""

    stored: Rounded | Packed
    round_input: nn.Module
    weight_shape: torch.Size

    @property
    def weight(self) -> Tensor:
        outputs, inputs, *kernel = self.weight_shape
        rows: Tensor = self.stored()
        return rows.reshape(outputs, *kernel, inputs).movedim(-1, 1)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = super().forward(self.round_input(x))
        return output


class LowBitLinear(LowBit, nn.Linear):  # type: ignore[override]
    pass


class LowBitConv2d(LowBit, nn.Conv2d):  # type: ignore[override]
    pass


class LowBitEmbedding(LowBit, nn.Embedding):  # type: ignore[override]
    pass


LOW_BIT_TYPES: dict[type, type[LowBit]] = {
    nn.Linear: LowBitLinear,
    nn.Conv2d: LowBitConv2d,
    nn.Embedding: LowBitEmbedding,
}


def convert(model: nn.Module, layers: Mapping[str, Mapping[str, Any]]) -> None:
    """Change `model` in place into what `describe` gave. Layers that share a weight go on sharing it."""
    shared: dict[Tensor, Rounded | Packed] = {}
    for name, settings in layers.items():
        layer: Any = model.get_submodule(name)
        if isinstance(layer, LowBit):  # a user's factory may build it so
            continue
        weight = layer.weight
        if weight not in shared:
            shared[weight] = (Packed if settings["packed"] else Rounded)(as_rows(weight), settings["format"])
        del layer.weight
        layer.__class__ = LOW_BIT_TYPES[type(layer)]
        layer.stored, layer.weight_shape, layer.round_input = shared[weight], weight.shape, nn.Identity()
        if settings["inputs"]:
            channel_axis = -3 if isinstance(layer, nn.Conv2d) else -1
            layer.round_input = InputRounder(settings["format"], weight.new_ones(()), channel_axis)


def describe(model: nn.Module) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "format": layer.stored.format,
            "packed": isinstance(layer.stored, Packed),
            "inputs": isinstance(layer.round_input, InputRounder),
        }
        for name, layer in model.named_modules()
        if isinstance(layer, LowBit)
    }


def packed(model: nn.Module) -> nn.Module:
    """A copy that holds the real bytes of every rounded weight."""
    copies = {id(each): Packed(each.rows, each.format) for each in model.modules() if isinstance(each, Rounded)}
    return copy.deepcopy(model, memo=copies)  # takes these as the copies, so the floats are never duplicated


def refuse_rounded(model: nn.Module, action: str) -> None:
    """Most techniques need float weights, so quantization comes last. `action` is a verb, such as "factor"."""
    for name, layer in model.named_modules():
        if isinstance(layer, LowBit) or hasattr(layer, "rounded_weight"):
            format = layer.stored.format if isinstance(layer, LowBit) else "int8"
            raise CourseError(
                f"The weights of {name.removeprefix('steps.') or 'this layer'} are in {format} already, "
                f"so there is no float layer to {action} there.\n"
                "Start from the float model that it was made from, and quantize last."
            )
