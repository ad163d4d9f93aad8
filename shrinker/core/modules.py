"""Running, inspecting and copying any PyTorch module."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shrinker.core.devices import device_of, half_precision, repeatable_cudnn
from shrinker.core.memory_format import ChannelsLastGuard


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, without gradients. Afterwards every layer is back in its own mode."""
    was_training = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), repeatable_cudnn(), ChannelsLastGuard():
            yield
    finally:
        for layer, training in was_training.items():
            layer.training = training


@contextmanager
def autocast(model: nn.Module) -> Iterator[None]:
    """Use mixed precision inside the block, if the model's device computes in 16 bits natively."""
    device = device_of(model)
    precision = half_precision(device)
    with torch.autocast(device.type, precision, enabled=precision is not None), ChannelsLastGuard():
        yield


def channels_last(images: Tensor, model: nn.Module) -> Tensor:
    """Return a channels-last copy of `images` on the model's device. The model may then change it in place."""
    return images.to(device_of(model), memory_format=torch.channels_last, copy=True)


def weighted_layers(model: nn.Module) -> dict[str, nn.Conv2d | nn.Linear]:
    """Return the convolutions and linear layers by name. These are the layers that compression works on."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}


def sharing_tensors(model: nn.Module) -> nn.Module:
    """Return a copy of `model` whose parameters use the same memory. Replace them, and never write into them."""
    # For an object whose id is in the memo, deepcopy takes the given value and makes no copy.
    memo = {id(parameter): nn.Parameter(parameter.data, parameter.requires_grad) for parameter in model.parameters()}
    return copy.deepcopy(model, memo)
