"""The shapes with which a network's layers run, from which their costs are computed."""

import math
from typing import NamedTuple

import torch
from torch import nn

from shrinker.core.devices import device_of
from shrinker.core.hooks import watching
from shrinker.core.modules import evaluating, weighted_layers


class Call(NamedTuple):
    """One call of a convolution or a linear layer on one example. A linear layer has no kernel."""

    inputs: int
    """The input channels or features."""
    outputs: int
    size: tuple[int, ...]
    """The height and width of a convolution's input, or a linear layer's number of tokens."""
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = (1, 1)
    groups: int = 1

    @property
    def weights(self) -> int:
        """The number of weights, without the bias."""
        return self.inputs * self.outputs * math.prod(self.kernel) // self.groups

    @property
    def output_size(self) -> tuple[int, ...]:
        """The output's `size`, assuming "same" padding."""
        return tuple(math.ceil(side / step) for side, step in zip(self.size, self.stride, strict=False))

    @property
    def macs(self) -> int:
        """The number of multiply-accumulates."""
        return self.weights * math.prod(self.output_size)

    @property
    def values(self) -> int:
        """The number of values in the output."""
        return self.outputs * math.prod(self.output_size)


def calls_of(model: nn.Module, image_shape: tuple[int, ...]) -> dict[str, list[Call]]:
    """Run `model` on one example, and return each layer's calls by its name. A layer that does not run is left out."""
    layers = weighted_layers(model)
    with watching(layers, lambda inputs, _: inputs.shape) as input_shapes, evaluating(model):
        model(torch.zeros(1, *image_shape, device=device_of(model)))
    calls = {}
    for name, shapes in input_shapes.items():
        if shapes:
            calls[name] = [_call(layers[name], shape) for shape in shapes]
    return calls


def _call(layer: nn.Conv2d | nn.Linear, shape: torch.Size) -> Call:
    if isinstance(layer, nn.Linear):
        return Call(layer.in_features, layer.out_features, (shape[:-1].numel(),))
    return Call(layer.in_channels, layer.out_channels, tuple(shape[2:]), layer.kernel_size, layer.stride, layer.groups)
