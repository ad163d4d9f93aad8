"""Layers whose weights, and optionally inputs, are quantized to one of `number_formats`. They compute in float32."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shrinker.core import CourseError
from shrinker.layers.number_formats import Packed, round_to

_INT8_LIMIT = 127
_SMALLEST_AMAX = 1e-12


def as_rows(weight: Tensor) -> Tensor:
    """Return a weight as a matrix with one row for each output.

    A convolution's input channels go last, so that a block holds neighbouring channels.
    """
    return weight.movedim(1, -1).flatten(1)


class Rounded(nn.Module):
    """A fake-quantized weight: float rows that are rounded whenever they are used, so that they can be trained."""

    def __init__(self, rows: Tensor, format: str) -> None:
        super().__init__()
        self.format = format
        self.rows = nn.Parameter(rows.detach().contiguous(), rows.requires_grad)

    def forward(self) -> Tensor:
        return round_to(self.rows, self.format)


class InputRounder(nn.Module):
    """Fake-quantizes a layer's inputs.

    Block scales are computed from each input. The tensor's scale comes from `amax`, which is calibrated beforehand so
    that no example affects another in its batch.
    """

    amax: Tensor

    def __init__(self, format: str, amax: Tensor, channel_axis: int) -> None:
        super().__init__()
        self.format = format
        self.channel_axis = channel_axis
        self.register_buffer("amax", amax.float())

    def forward(self, x: Tensor) -> Tensor:
        if self.format == "int8":  # integer kernels take one scale for the whole input
            scale = self.amax.clamp(min=_SMALLEST_AMAX) / _INT8_LIMIT
            levels = (x.detach() / scale).round_().clamp_(-_INT8_LIMIT, _INT8_LIMIT)
            return levels * scale + (x - x.detach())  # the straight-through estimator
        channels_last = x.movedim(self.channel_axis, -1)
        return round_to(channels_last, self.format, self.amax).movedim(-1, self.channel_axis)


class LowBit(nn.Module):
    """A mixin for a layer whose weight is decoded from `stored`, and whose inputs pass through `round_input`."""

    stored: Rounded | Packed
    round_input: nn.Module
    weight_shape: torch.Size

    @property
    def weight(self) -> Tensor:
        """The quantized weight as floats, in the layer's usual shape."""
        outputs, inputs, *kernel = self.weight_shape
        rows: Tensor = self.stored()
        return rows.reshape(outputs, *kernel, inputs).movedim(-1, 1)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = super().forward(self.round_input(x))
        return output


class LowBitLinear(LowBit, nn.Linear):  # type: ignore[override]
    """A linear layer with a quantized weight."""


class LowBitConv2d(LowBit, nn.Conv2d):  # type: ignore[override]
    """A convolution with a quantized weight."""


class LowBitEmbedding(LowBit, nn.Embedding):  # type: ignore[override]
    """An embedding with a quantized table."""


LOW_BIT_TYPES: dict[type, type[LowBit]] = {
    nn.Linear: LowBitLinear,
    nn.Conv2d: LowBitConv2d,
    nn.Embedding: LowBitEmbedding,
}


def describe(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Return each low-bit layer's format, whether its weight is packed, and whether its inputs are quantized."""
    return {
        name: {
            "format": layer.stored.format,
            "packed": isinstance(layer.stored, Packed),
            "inputs": isinstance(layer.round_input, InputRounder),
        }
        for name, layer in model.named_modules()
        if isinstance(layer, LowBit)
    }


def convert(model: nn.Module, layers: Mapping[str, Mapping[str, Any]]) -> None:
    """Quantize the named layers in place, with settings as `describe` returns them. Tied weights stay tied."""
    stored_by_weight: dict[Tensor, Rounded | Packed] = {}
    for name, settings in layers.items():
        layer: Any = model.get_submodule(name)
        if isinstance(layer, LowBit):  # a user's factory may have quantized it already
            continue
        weight = layer.weight
        if weight not in stored_by_weight:
            storage = Packed if settings["packed"] else Rounded
            stored_by_weight[weight] = storage(as_rows(weight), settings["format"])
        del layer.weight
        layer.__class__ = LOW_BIT_TYPES[type(layer)]  # it keeps its bias, its settings and its hooks
        layer.stored = stored_by_weight[weight]
        layer.weight_shape = weight.shape
        if settings["inputs"]:
            channel_axis = -3 if isinstance(layer, nn.Conv2d) else -1
            layer.round_input = InputRounder(settings["format"], weight.new_ones(()), channel_axis)
        else:
            layer.round_input = nn.Identity()


def packed(model: nn.Module) -> nn.Module:
    """Return a copy in which every fake-quantized weight is stored as its real bytes."""
    replacements = {}
    for module in model.modules():
        if isinstance(module, Rounded):
            replacements[id(module)] = Packed(module.rows, module.format)
    # deepcopy takes what its memo holds as already copied, so the float weights are never duplicated.
    return copy.deepcopy(model, memo=replacements)


def refuse_rounded(model: nn.Module, action: str) -> None:
    """Raise a CourseError if `model` has a quantized layer, because most techniques need float weights.

    `action` is the verb for the message, such as "factor".
    """
    for name, layer in model.named_modules():
        is_int8_layer = hasattr(layer, "rounded_weight")  # from quantization-aware training
        if isinstance(layer, LowBit) or is_int8_layer:
            format = layer.stored.format if isinstance(layer, LowBit) else "int8"
            raise CourseError(
                f"The weights of {name.removeprefix('steps.') or 'this layer'} are in {format} already, "
                f"so there is no float layer to {action} there.\n"
                "Start from the float model that it was made from, and quantize last."
            )
