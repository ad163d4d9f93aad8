"""Describing the layers that pruning has narrowed or removed, and making the same changes to a new network."""

import inspect
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from shrinker.layers.factored import Factored
from shrinker.layers.low_bit import LowBit

_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_TOTAL_HEAD_WIDTHS = ("attn_dim", "all_head_size")
HEAD_SIZES = (*_HEAD_COUNTS, *_TOTAL_HEAD_WIDTHS)
"""The attributes of an attention module that are proportional to its number of heads, as libraries name them."""
_LAYER_SIZES = (
    "in_channels",
    "out_channels",
    "groups",
    "in_features",
    "out_features",
    "num_features",
    "num_channels",
    "num_groups",
    "normalized_shape",
    "num_parameters",
)


def head_count(module: nn.Module) -> int:
    """Return the number of heads of an attention module, or 0 for any other module."""
    for attribute in _HEAD_COUNTS:
        count = getattr(module, attribute, None)
        if isinstance(count, int):
            return count
    return 0


def describe(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Return, for each layer, the shapes of its own tensors and the sizes that it was built with."""
    described = {}
    for name, layer in _layers(model).items():
        if sizes := _tensor_shapes(layer) | _size_attributes(layer):
            described[name] = sizes
    return described


def resize(model: nn.Module, layers: Mapping[str, Mapping[str, Any]]) -> None:
    """Give the named layers the sizes that `describe` returned, in place. A resized tensor loses its values."""
    for name, sizes in layers.items():
        layer = model.get_submodule(name)
        if isinstance(layer, Factored):  # a user's factory may have factored it already
            continue
        for attribute, size in sizes.items():
            if attribute in _LAYER_SIZES or attribute in HEAD_SIZES:
                setattr(layer, attribute, tuple(size) if isinstance(size, list) else size)  # JSON has no tuples
            else:
                _resize_tensor(layer, attribute, tuple(size))


def removed(model: nn.Module) -> dict[str, bool]:
    """Return True by the name of each layer that is an identity, as removed blocks are."""
    return {name: True for name, layer in _layers(model).items() if name and isinstance(layer, nn.Identity)}


def remove(model: nn.Module, names: Mapping[str, bool]) -> None:
    """Replace the named layers by identities, in place."""
    for name in names:
        parameters = inspect.signature(model.get_submodule(name).forward).parameters
        model.set_submodule(name, _Skipped() if len(parameters) > 1 else nn.Identity())


class _Skipped(nn.Identity):
    """An identity that ignores further arguments, such as the attention mask of the block that it replaces."""

    def forward(self, input: Tensor, *_: Any, **__: Any) -> Tensor:
        return input


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return all modules by name, except those inside low-bit layers, whose sizes follow from their formats."""
    inner: set[nn.Module] = set()
    for layer in model.modules():
        if isinstance(layer, LowBit):
            inner.update(layer.children())
    return {name: layer for name, layer in model.named_modules() if layer not in inner}


def _tensor_shapes(layer: nn.Module) -> dict[str, Any]:
    tensors = chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False))
    shapes = {name: list(tensor.shape) for name, tensor in tensors if tensor.ndim}
    if isinstance(layer, LowBit):
        shapes["weight"] = list(layer.weight_shape)
    return shapes


def _size_attributes(layer: nn.Module) -> dict[str, Any]:
    """Return the sizes of a single layer, or those of an attention module. Any other container has none."""
    if isinstance(layer, LowBit) or not list(layer.children()):
        return {name: getattr(layer, name) for name in _LAYER_SIZES if hasattr(layer, name)}
    if head_count(layer):
        attributes = vars(layer)  # without properties, which cannot be set
        return {name: attributes[name] for name in HEAD_SIZES if isinstance(attributes.get(name), int)}
    return {}


def _resize_tensor(layer: nn.Module, name: str, shape: tuple[int, ...]) -> None:
    tensor = getattr(layer, name)
    if tensor is None:  # a bias that folding BatchNorm added
        setattr(layer, name, nn.Parameter(torch.ones(shape)))
    elif tensor.shape != shape:
        tensor.data = tensor.new_ones(shape)
