"""The shapes with which a network's layers run."""

import math
from typing import NamedTuple

import torch
from torch import nn

from shrinker.core.devices import device_of
from shrinker.core.hooks import watching
from shrinker.core.modules import evaluating, weighted_layers


class Call(NamedTuple):
    """One call of a layer on one image. A linear layer has no kernel, and its `size` is its number of tokens."""

    inputs: int
    outputs: int
    size: tuple[int, ...]
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = (1, 1)
    groups: int = 1

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs * math.prod(self.kernel) // self.groups

    @property
    def output_size(self) -> tuple[int, ...]:
        return tuple(math.ceil(side / step) for side, step in zip(self.size, self.stride, strict=False))

    @property
    def macs(self) -> int:
        """The multiply-accumulates."""
        return self.weights * math.prod(self.output_size)

    @property
    def values(self) -> int:
        return self.outputs * math.prod(self.output_size)


def calls_of(model: nn.Module, image_shape: tuple[int, ...]) -> dict[str, list[Call]]:
    """By name, for the layers that run."""
    layers = weighted_layers(model)
    with watching(layers, lambda inputs, _: inputs.shape) as shapes, evaluating(model):
        model(torch.zeros(1, *image_shape, device=device_of(model)))
    return {name: [_call(layers[name], shape) for shape in seen] for name, seen in shapes.items() if seen}


def _call(layer: nn.Conv2d | nn.Linear, shape: torch.Size) -> Call:
    if isinstance(layer, nn.Linear):
        return Call(layer.in_features, layer.out_features, (shape[:-1].numel(),))
    return Call(layer.in_channels, layer.out_channels, tuple(shape[2:]), layer.kernel_size, layer.stride, layer.groups)
