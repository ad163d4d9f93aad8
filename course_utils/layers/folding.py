"""Reading a network's forward pass as a graph, and merging each BatchNorm into the convolution before it."""

import copy
from collections import Counter
from collections.abc import Collection
from typing import Any

from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.nn.utils.parametrize import is_parametrized

from shrinker.core import CourseError
from shrinker.core.errors import raise_if_out_of_resources


class _Tracer(fx.Tracer):
    """Remembers the innermost layer that it could not follow, and takes it as one step next time."""

    def __init__(self, opaque: list[nn.Module]) -> None:
        super().__init__()
        self.opaque = opaque
        self.failed: nn.Module | None = None

    def is_leaf_module(self, layer: nn.Module, name: str) -> bool:
        return layer in self.opaque or super().is_leaf_module(layer, name)

    def call_module(self, layer: nn.Module, *arguments: Any) -> Any:
        try:
            return super().call_module(layer, *arguments)
        except Exception:
            self.failed = layer if self.failed is None else self.failed
            raise


def trace(model: nn.Module) -> fx.GraphModule:
    """The same layers, with the forward pass as a list of steps that can be edited."""
    opaque: list[nn.Module] = []
    while True:
        tracer = _Tracer(opaque)
        try:
            return fx.GraphModule(model, tracer.trace(model))
        except Exception as error:  # tracing runs the user's own forward pass
            raise_if_out_of_resources(error)
            if tracer.failed is None or tracer.failed in opaque:
                raise CourseError(
                    f"The model's forward pass cannot be traced: {str(error).partition(chr(10))[0]}\n"
                    "Rewrite it so that its steps do not depend on a tensor's values or length."
                ) from error
            opaque.append(tracer.failed)


def layer_at(graph: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    """The layer that this step calls, if it calls one."""
    return graph.get_submodule(str(node.target)) if node.op == "call_module" else None


def customized(model: nn.Module) -> dict[str, bool]:
    """Return the layers that cannot be folded or quantized, because they compute more than their class does."""

    def is_customized(layer: nn.Module) -> bool:
        # Such as a BatchNorm that carries its activation.
        has_own_forward = not type(layer).forward.__module__.startswith(("torch.nn.", "modelopt.", "course_utils."))
        # Weight normalisation and spectral normalisation, in their new and old forms, make the weight at each call.
        return has_own_forward or is_parametrized(layer, "weight") or hasattr(layer, "weight_v")

    return {
        name: True
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Linear | nn.BatchNorm2d) and is_customized(layer)
    }


def folded(model: nn.Module, spared: Collection[str] = ()) -> nn.Module:
    """A copy for evaluation, with the same outputs. Each folded BatchNorm becomes an `nn.Identity`.

    The `spared` layers stay. They are named, and not looked for here, so that a checkpoint replays what was done.
    """
    model = copy.deepcopy(model).eval()
    graph = trace(model)
    calls = Counter(node.target for node in graph.graph.nodes if node.op == "call_module")
    for node in graph.graph.nodes:
        norm = layer_at(graph, node)
        if not isinstance(norm, nn.BatchNorm2d) or norm.running_var is None or node.target in spared:
            continue
        (source,) = node.all_input_nodes
        conv = layer_at(graph, source)
        # A convolution whose output, or whose weights, serve something else too must stay as it is.
        is_alone = len(source.users) == calls[source.target] == calls[node.target] == 1
        if isinstance(conv, nn.Conv2d) and is_alone and source.target not in spared:
            model.set_submodule(source.target, fuse_conv_bn_eval(conv, norm))
            model.set_submodule(node.target, nn.Identity())
    return model.eval()
