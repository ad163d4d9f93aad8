"""Scoring whole channels, and cutting masked ones out of a network."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shrinker.core import CourseError
from shrinker.layers.changes import record_change
from shrinker.layers.channel_groups import channel_groups


def per_channel(model: nn.Module, scores: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return one score for each channel: the mean over the weights that would be removed with it."""
    pooled = {}
    for name, group in channel_groups(model).items():
        rows = [scores[layer].flatten(1) for layer in group.producers if layer in scores]
        columns = [scores[layer].transpose(0, 1).flatten(1) for layer in group.consumers]
        pooled[name] = torch.cat(rows + columns, dim=1).mean(dim=1)
    return pooled


def remove_channels(model: nn.Module, masks: Mapping[str, Tensor]) -> nn.Module:
    """Return a narrower copy, which computes what the masked model does."""
    groups = channel_groups(model)
    if wrong := [name for name, mask in masks.items() if name not in groups or mask.ndim != 1]:
        raise CourseError(
            f"The mask for {wrong[0]} does not select channels, so nothing can be cut out.\n"
            'Make the masks from `per_channel` scores, or prune with unit="channels".'
        )
    narrow = copy.deepcopy(model)
    for name, mask in masks.items():
        kept_channels = mask.nonzero().flatten()
        for key, tensor, axis in list(groups[name].tensors(narrow)):
            kept = tensor.detach().index_select(axis, kept_channels.to(tensor.device))
            if isinstance(tensor, nn.Parameter):
                kept = nn.Parameter(kept, tensor.requires_grad)
            owner, _, attribute = key.rpartition(".")
            setattr(narrow.get_submodule(owner), attribute, kept)
        for layer in groups[name].producers + groups[name].consumers:
            _update_sizes(narrow.get_submodule(layer), int(mask.sum()))
    return record_change("resize", model, narrow)


def _update_sizes(layer: nn.Module, width: int) -> None:
    """Make a layer's size attributes agree with its narrowed tensors."""
    if isinstance(layer, nn.BatchNorm2d):
        layer.num_features = width
    elif isinstance(layer, nn.PReLU):
        layer.num_parameters = width
    elif isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif isinstance(layer, nn.Conv2d):
        layer.groups = 1 if layer.groups == 1 else width
        layer.out_channels = layer.weight.shape[0]
        layer.in_channels = layer.weight.shape[1] * layer.groups
