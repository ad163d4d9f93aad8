"""Which channels of a network can go, and which tensors each of them runs through."""

import copy
import operator
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn

from shrinker.core import CourseError
from shrinker.layers.changes import recorded
from shrinker.layers.low_bit import LowBit, refuse_rounded

# Operations that treat each channel alone and keep the channels' order, as layers, functions or tensor methods.
_CHANNELWISE = {
    *("relu", "relu6", "leakyrelu", "rrelu", "elu", "celu", "selu", "gelu", "silu", "mish", "softplus", "softsign"),
    *("sigmoid", "logsigmoid", "hardsigmoid", "hardswish", "tanh", "hardtanh", "threshold"),
    *("tanhshrink", "hardshrink", "softshrink", "dropout", "dropout2d", "alphadropout", "identity", "flatten"),
    *("maxpool2d", "avgpool2d", "adaptivemaxpool2d", "adaptiveavgpool2d"),
}


@dataclass(eq=False)
class Group:
    """Layers that share a set of channels. `makers` have a row for each channel, and `readers` a column."""

    makers: list[str]
    readers: list[str] = field(default_factory=list)
    fixed: bool = False

    def tensors(self, model: nn.Module) -> Iterator[tuple[str, Tensor, int]]:
        """Each parameter and statistic that the channels run through, by name, with their axis in it."""
        for name in self.makers:
            for key, tensor in model.get_submodule(name).state_dict(keep_vars=True).items():
                if tensor.ndim:
                    yield f"{name}.{key}", tensor, 0
        for name in self.readers:
            yield f"{name}.weight", model.get_parameter(f"{name}.weight"), 1


class _Tracer(fx.Tracer):
    def is_leaf_module(self, layer: nn.Module, name: str) -> bool:
        return isinstance(layer, LowBit) or super().is_leaf_module(layer, name)


def channel_groups(model: nn.Module) -> dict[str, Group]:
    """The groups that can be narrowed, each under its first layer's name.

    Channels that reach a sum, the output, a low-bit layer or an operation that is unknown here stay as they are.
    """
    try:
        nodes = list(_Tracer().trace(model).nodes)
    except Exception as error:  # tracing runs the user's own forward pass
        refuse_rounded(model, "narrow")
        raise CourseError(
            f"Channels are found with torch.fx, which cannot trace this {type(model).__name__} ({error}).\n"
            "Prune single weights, or take control flow that depends on the input out of `forward`."
        ) from error
    calls = Counter(node.target for node in nodes if node.op == "call_module")
    group_of: dict[fx.Node, Group] = {}
    for node in nodes:
        inputs = [group_of.get(each) or Group([], fixed=True) for each in node.all_input_nodes]
        layer = model.get_submodule(node.target) if node.op == "call_module" else None
        is_free = calls[node.target] == 1 and not isinstance(layer, LowBit)
        if is_free and (isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)):
            inputs[0].readers.append(node.target)
            group_of[node] = Group([node.target])
        elif is_free and _has_channelwise_weights(layer):
            inputs[0].makers.append(node.target)
            group_of[node] = inputs[0]
        elif len(inputs) == 1 and _is_channelwise(node, layer):
            group_of[node] = inputs[0]
        elif len(inputs) == 2 and node.target is operator.mul and inputs[0] is not inputs[1]:  # a gate
            first, second = inputs
            joined = Group(second.makers + first.makers, first.readers + second.readers, first.fixed or second.fixed)
            group_of = {each: joined if group in inputs else group for each, group in group_of.items()} | {node: joined}
        else:
            for group in inputs:
                group.fixed = True
    order = list(calls)
    groups = [group for group in dict.fromkeys(group_of.values()) if group.readers and not group.fixed]
    # After a flatten, or a gate that is broadcast, the sizes no longer agree.
    groups = [group for group in groups if len({each.shape[axis] for _, each, axis in group.tensors(model)}) == 1]
    if not groups:
        refuse_rounded(model, "narrow")
        raise CourseError(
            f"This {type(model).__name__} has no channel that can be removed on its own.\nPrune single weights instead."
        )
    return {str(min(group.makers, key=order.index)): group for group in groups}


def _has_channelwise_weights(layer: nn.Module | None) -> bool:
    is_depthwise = isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels == layer.out_channels
    return is_depthwise or isinstance(layer, nn.BatchNorm2d) or (isinstance(layer, nn.PReLU) and len(layer.weight) > 1)


def _is_channelwise(node: fx.Node, layer: nn.Module | None) -> bool:
    if isinstance(layer, nn.PReLU):
        return layer.num_parameters == 1
    name = getattr(node.target, "__name__", str(node.target)) if layer is None else type(layer).__name__
    return node.op.startswith("call_") and name.lower().replace("_", "") in _CHANNELWISE


def per_channel(model: nn.Module, scores: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One score for each channel: the mean over the weights that would go with it."""
    pooled = {}
    for name, group in channel_groups(model).items():
        sides = [(each, 0) for each in group.makers if each in scores] + [(each, 1) for each in group.readers]
        pooled[name] = torch.cat([scores[each].transpose(0, axis).flatten(1) for each, axis in sides], dim=1).mean(1)
    return pooled


def remove_channels(model: nn.Module, masks: Mapping[str, Tensor]) -> nn.Module:
    """A narrower copy, which computes what the masked model does."""
    groups = channel_groups(model)
    if wrong := [name for name, mask in masks.items() if name not in groups or mask.ndim != 1]:
        raise CourseError(
            f"The mask for {wrong[0]} does not select channels, so nothing can be cut out.\n"
            'Make the masks from `per_channel` scores, or prune with unit="channels".'
        )
    narrow = copy.deepcopy(model)
    for name, mask in masks.items():
        for key, tensor, axis in list(groups[name].tensors(narrow)):
            owner, _, attribute = key.rpartition(".")
            kept = tensor.detach().index_select(axis, mask.nonzero().flatten().to(tensor.device))
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(
                narrow.get_submodule(owner),
                attribute,
                nn.Parameter(kept, tensor.requires_grad) if is_parameter else kept,
            )
        for each in groups[name].makers + groups[name].readers:
            _update_sizes(narrow.get_submodule(each), int(mask.sum()))
    return recorded("resize", model, narrow)


def _update_sizes(layer: nn.Module, width: int) -> None:
    if isinstance(layer, nn.BatchNorm2d):
        layer.num_features = width
    elif isinstance(layer, nn.PReLU):
        layer.num_parameters = width
    elif isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif isinstance(layer, nn.Conv2d):
        layer.groups = 1 if layer.groups == 1 else width
        layer.out_channels, layer.in_channels = len(layer.weight), layer.weight.shape[1] * layer.groups
