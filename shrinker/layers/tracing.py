"""Reading a network's forward pass as a torch.fx graph, even if some of its layers cannot be traced."""

from typing import Any

from torch import fx, nn

from shrinker.core import CourseError
from shrinker.core.errors import raise_if_out_of_resources


def trace(model: nn.Module) -> fx.GraphModule:
    """Return the same layers with an editable graph. A layer that cannot be traced becomes a single node."""
    leaves: list[nn.Module] = []
    while True:
        tracer = _Tracer(leaves)
        try:
            return fx.GraphModule(model, tracer.trace(model))
        except Exception as error:  # tracing runs the user's own forward pass
            raise_if_out_of_resources(error)
            if tracer.failed is None or tracer.failed in leaves:
                cause = str(error).partition("\n")[0]
                raise CourseError(
                    f"The model's forward pass cannot be traced: {cause}\n"
                    "Rewrite it so that its steps do not depend on a tensor's values or length."
                ) from error
            leaves.append(tracer.failed)


def layer_at(graph: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    """Return the layer that this node calls, if it calls one."""
    return graph.get_submodule(str(node.target)) if node.op == "call_module" else None


class _Tracer(fx.Tracer):
    """Does not look inside `leaves`, and notes the innermost layer in which tracing has `failed`."""

    def __init__(self, leaves: list[nn.Module]) -> None:
        super().__init__()
        self.leaves = leaves
        self.failed: nn.Module | None = None

    def is_leaf_module(self, layer: nn.Module, name: str) -> bool:
        return layer in self.leaves or super().is_leaf_module(layer, name)

    def call_module(self, layer: nn.Module, *arguments: Any) -> Any:
        try:
            return super().call_module(layer, *arguments)
        except Exception:
            if self.failed is None:
                self.failed = layer
            raise
