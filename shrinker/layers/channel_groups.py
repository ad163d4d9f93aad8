"""Which channels of a network can be removed, and which tensors each of them runs through, by tracing with torch.fx."""

import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, fx, nn

from shrinker.core import CourseError
from shrinker.core.errors import raise_if_out_of_resources
from shrinker.layers.low_bit import LowBit, refuse_rounded

# Operations that treat each channel alone and keep the channels' order, as layers, functions or tensor methods.
_CHANNELWISE = {
    *("relu", "relu6", "leakyrelu", "rrelu", "elu", "celu", "selu", "gelu", "silu", "mish", "softplus", "softsign"),
    *("sigmoid", "logsigmoid", "hardsigmoid", "hardswish", "tanh", "hardtanh", "threshold"),
    *("tanhshrink", "hardshrink", "softshrink", "dropout", "dropout2d", "alphadropout", "identity", "flatten"),
    *("maxpool2d", "avgpool2d", "adaptivemaxpool2d", "adaptiveavgpool2d"),
}


@dataclass(eq=False)
class ChannelGroup:
    """Layers that share a set of channels. `producers` have a row for each channel, and `consumers` a column."""

    producers: list[str]
    consumers: list[str] = field(default_factory=list)
    fixed: bool = False
    """Whether the channels reach something that cannot be narrowed."""

    def tensors(self, model: nn.Module) -> Iterator[tuple[str, Tensor, int]]:
        """Yield the name, the value and the channel axis of each parameter and buffer that has these channels."""
        for name in self.producers:
            for key, tensor in model.get_submodule(name).state_dict(keep_vars=True).items():
                if tensor.ndim:
                    yield f"{name}.{key}", tensor, 0
        for name in self.consumers:
            yield f"{name}.weight", model.get_parameter(f"{name}.weight"), 1

    def is_prunable(self, model: nn.Module) -> bool:
        """Return whether channels can be removed. After a flatten or a broadcast gate, the layers' sizes disagree."""
        if self.fixed or not self.consumers:
            return False
        widths = {tensor.shape[axis] for _, tensor, axis in self.tensors(model)}
        return len(widths) == 1


def channel_groups(model: nn.Module) -> dict[str, ChannelGroup]:
    """Return the groups that can be narrowed, each under its first layer's name.

    Channels that reach a sum, the output, a low-bit layer or an operation that is unknown here stay as they are.
    """
    try:
        nodes = list(_Tracer().trace(model).nodes)
    except Exception as error:  # tracing runs the user's own forward pass
        raise_if_out_of_resources(error)
        refuse_rounded(model, "narrow")
        raise CourseError(
            f"Channels are found with torch.fx, which cannot trace this {type(model).__name__} ({error}).\n"
            "Prune single weights, or take control flow that depends on the input out of `forward`."
        ) from error
    groups = [group for group in _follow_channels(model, nodes) if group.is_prunable(model)]
    if not groups:
        refuse_rounded(model, "narrow")
        raise CourseError(
            f"This {type(model).__name__} has no channel that can be removed on its own.\nPrune single weights instead."
        )
    call_order = [node.target for node in nodes if node.op == "call_module"]
    return {min(group.producers, key=call_order.index): group for group in groups}


class _Tracer(fx.Tracer):
    """Does not look inside low-bit layers."""

    def is_leaf_module(self, layer: nn.Module, name: str) -> bool:
        return isinstance(layer, LowBit) or super().is_leaf_module(layer, name)


def _follow_channels(model: nn.Module, nodes: list[fx.Node]) -> list[ChannelGroup]:
    """Walk the graph from input to output, and return all groups of channels, the fixed ones too."""
    calls = Counter(node.target for node in nodes if node.op == "call_module")
    group_of: dict[fx.Node, ChannelGroup] = {}
    for node in nodes:
        name = str(node.target)
        inputs = [group_of.get(source) or ChannelGroup([], fixed=True) for source in node.all_input_nodes]
        layer = model.get_submodule(name) if node.op == "call_module" else None
        is_resizable = calls[node.target] == 1 and not isinstance(layer, LowBit)
        mixes_channels = isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
        if is_resizable and mixes_channels:
            inputs[0].consumers.append(name)
            group_of[node] = ChannelGroup([name])
        elif is_resizable and _has_channelwise_weights(layer):
            inputs[0].producers.append(name)
            group_of[node] = inputs[0]
        elif len(inputs) == 1 and _is_channelwise(node, layer):
            group_of[node] = inputs[0]
        elif len(inputs) == 2 and node.target is operator.mul and inputs[0] is not inputs[1]:
            # A gate ties the channels of its two inputs together.
            first, second = inputs
            joined = ChannelGroup(second.producers + first.producers, first.consumers + second.consumers)
            joined.fixed = first.fixed or second.fixed
            group_of = {earlier: joined if group in inputs else group for earlier, group in group_of.items()}
            group_of[node] = joined
        else:
            for group in inputs:
                group.fixed = True
    return list(dict.fromkeys(group_of.values()))


def _has_channelwise_weights(layer: nn.Module | None) -> bool:
    """Return whether the layer has weights for each channel, and does not mix the channels."""
    is_depthwise = isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels == layer.out_channels
    return is_depthwise or isinstance(layer, nn.BatchNorm2d) or (isinstance(layer, nn.PReLU) and len(layer.weight) > 1)


def _is_channelwise(node: fx.Node, layer: nn.Module | None) -> bool:
    """Return whether the node passes each channel on alone, and has no weights for single channels."""
    if isinstance(layer, nn.PReLU):
        return layer.num_parameters == 1
    name = getattr(node.target, "__name__", str(node.target)) if layer is None else type(layer).__name__
    return node.op.startswith("call_") and name.lower().replace("_", "") in _CHANNELWISE
