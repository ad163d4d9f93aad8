"""Small operations on any PyTorch module."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shrinker.core.devices import device_of, half_precision, repeatable_cudnn, views_may_copy


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards every layer is back in its own mode."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), repeatable_cudnn(), views_may_copy():
            yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def weighted_layers(model: nn.Module) -> dict[str, nn.Conv2d | nn.Linear]:
    """The convolutions and linear layers by name: the layers that compression works on."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}


@contextmanager
def autocast(model: nn.Module) -> Iterator[None]:
    """Computes in 16 bits where the device has them."""
    precision = half_precision(device := device_of(model))
    with torch.autocast(device.type, precision, enabled=precision is not None), views_may_copy():
        yield


def channels_last(images: Tensor, model: nn.Module) -> Tensor:
    return images.to(device_of(model), memory_format=torch.channels_last, copy=True)


def sharing_tensors(model: nn.Module) -> nn.Module:
    """A copy whose weights take no more memory. Replace them, and never write into them."""
    return copy.deepcopy(model, {id(each): nn.Parameter(each.data, each.requires_grad) for each in model.parameters()})
