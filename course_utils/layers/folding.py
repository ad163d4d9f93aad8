"""Merging each BatchNorm into the convolution before it."""

import copy
from collections import Counter
from collections.abc import Collection

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.nn.utils.parametrize import is_parametrized

from shrinker.layers.tracing import layer_at, trace


def custom_layers(model: nn.Module) -> dict[str, bool]:
    """Return the layers that cannot be folded or quantized, by name, in the form that a checkpoint records."""
    kinds = nn.Conv2d | nn.Linear | nn.BatchNorm2d
    return {name: True for name, layer in model.named_modules() if isinstance(layer, kinds) and _is_custom(layer)}


def _is_custom(layer: nn.Module) -> bool:
    """Return whether a layer computes more than its base class, as a BatchNorm with a built-in activation does."""
    has_own_forward = not type(layer).forward.__module__.startswith(("torch.nn.", "modelopt.", "course_utils."))
    # Weight normalisation and spectral normalisation, in their new and old forms, make the weight at each call.
    return has_own_forward or is_parametrized(layer, "weight") or hasattr(layer, "weight_v")


def folded(model: nn.Module, skipped: Collection[str] = ()) -> nn.Module:
    """Return a copy for evaluation, with the same outputs. Each folded BatchNorm becomes an `nn.Identity`.

    The `skipped` layers stay. They are passed in, and not detected here, so that a checkpoint replays what was done.
    """
    model = copy.deepcopy(model).eval()
    graph = trace(model)
    calls = Counter(node.target for node in graph.graph.nodes if node.op == "call_module")
    for node in graph.graph.nodes:
        norm = layer_at(graph, node)
        if not isinstance(norm, nn.BatchNorm2d) or norm.running_var is None or node.target in skipped:
            continue
        (source,) = node.all_input_nodes
        conv = layer_at(graph, source)
        # A convolution whose output, or whose weights, are used elsewhere too must stay as it is.
        is_used_once = len(source.users) == calls[source.target] == calls[node.target] == 1
        if isinstance(conv, nn.Conv2d) and is_used_once and source.target not in skipped:
            model.set_submodule(source.target, fuse_conv_bn_eval(conv, norm))
            model.set_submodule(node.target, nn.Identity())
    return model.eval()
