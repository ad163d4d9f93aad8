"""Layers that pruning has narrowed or taken out."""

import inspect
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from shrinker.layers.factored import Factored
from shrinker.layers.low_bit import LowBit

HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
HEAD_WIDTHS = ("attn_dim", "all_head_size")  # of all the heads together
_SIZES = (
    *("in_channels", "out_channels", "groups", "in_features", "out_features"),
    *("num_features", "num_channels", "num_groups", "normalized_shape", "num_parameters"),
)


def describe(model: nn.Module) -> dict[str, dict[str, Any]]:
    """For each layer, the sizes that it was built with and the shapes of its own tensors."""
    described = {}
    for name, layer in _layers(model).items():
        tensors = chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False))
        sizes: dict[str, Any] = {key: list(tensor.shape) for key, tensor in tensors if tensor.ndim}
        if isinstance(layer, LowBit):
            sizes["weight"] = list(layer.weight_shape)
        if isinstance(layer, LowBit) or not any(True for _ in layer.children()):
            sizes |= {key: getattr(layer, key) for key in _SIZES if hasattr(layer, key)}
        elif any(isinstance(getattr(layer, key, None), int) for key in HEAD_COUNTS):
            sizes |= {
                key: size for key in (*HEAD_COUNTS, *HEAD_WIDTHS) if isinstance(size := vars(layer).get(key), int)
            }
        if sizes:
            described[name] = sizes
    return described


def resize(model: nn.Module, layers: Mapping[str, Mapping[str, Any]]) -> None:
    """Give `model`, in place, the sizes that `describe` gave. A tensor that changes its shape loses its values."""
    for name, sizes in layers.items():
        layer = model.get_submodule(name)
        if isinstance(layer, Factored):  # a user's factory may build it so
            continue
        for key, size in sizes.items():
            if key in (*_SIZES, *HEAD_COUNTS, *HEAD_WIDTHS):
                setattr(layer, key, tuple(size) if isinstance(size, list) else size)
            elif getattr(layer, key) is None:  # the bias that folding gave it
                setattr(layer, key, nn.Parameter(torch.ones(tuple(size))))
            elif list((tensor := getattr(layer, key)).shape) != list(size):
                tensor.data = tensor.new_ones(tuple(size))


def removed(model: nn.Module) -> dict[str, bool]:
    return {name: True for name, layer in _layers(model).items() if name and isinstance(layer, nn.Identity)}


def remove(model: nn.Module, names: Mapping[str, bool]) -> None:
    for name in names:
        takes_more = len(inspect.signature(model.get_submodule(name).forward).parameters) > 1
        model.set_submodule(name, _Skipped() if takes_more else nn.Identity())


class _Skipped(nn.Identity):
    """In the place of a block that gets more than its input, such as an attention mask."""

    def forward(self, input: Tensor, *_: Any, **__: Any) -> Tensor:
        return input


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """Without the parts of low-bit layers, which follow from their formats."""
    parts = {part for layer in model.modules() if isinstance(layer, LowBit) for part in layer.children()}
    return {name: layer for name, layer in model.named_modules() if layer not in parts}
