"""A network that rounds wherever its integer file will, so that what you train is what you deploy."""

import operator
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from course_utils.layers.folding import folded
from course_utils.layers.quantized import QuantizedConv2d, QuantizedLinear, QuantizedWeights, Quantizer
from shrinker.core import CourseError
from shrinker.layers.low_bit import refuse_rounded
from shrinker.layers.tracing import layer_at, trace


class Int8Network(nn.Module):
    """`model` with BatchNorm folded and quantizers in prefix. `quantization.to_int8` makes one and sets its scales.

    The layers named in `spared` are neither folded nor quantized.
    """

    def __init__(self, model: nn.Module, spared: Collection[str] = ()) -> None:
        super().__init__()
        self.steps = _quantized_graph(model, spared)
        if not any(self.layers_with_inputs()):
            refuse_rounded(model, "quantize")
            raise CourseError("The model has no convolution or linear layer inside it.\nThere is nothing to quantize.")
        self.to(next(model.parameters()).device).eval()

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.steps(images)
        return logits

    def graphs(self) -> list[fx.GraphModule]:
        """Return the whole network's graph, and those of the parts of any layer that cannot be traced."""
        return [module for module in self.modules() if isinstance(module, fx.GraphModule)]

    def layers_with_inputs(self) -> Iterator[tuple[fx.Node, QuantizedWeights, Quantizer]]:
        """Yield each call of a layer with weights: its node, the layer, and the quantizer of its input."""
        for steps in self.graphs():
            yield from layers_with_inputs(steps)


def layers_with_inputs(steps: fx.GraphModule) -> Iterator[tuple[fx.Node, QuantizedWeights, Quantizer]]:
    """Yield each call of a layer with weights in one graph: its node, the layer, and the quantizer of its input."""
    for node in steps.graph.nodes:
        if isinstance(layer := layer_at(steps, node), QuantizedWeights):
            quantizer = layer_at(steps, node.all_input_nodes[0])
            assert isinstance(quantizer, Quantizer)
            yield node, layer, quantizer


def _quantized_graph(model: nn.Module, spared: Collection[str] = ()) -> fx.GraphModule:
    """Fold and trace `model`, and quantize its layers' weights and activations."""
    steps = trace(folded(model, spared))
    _remove_no_ops(steps)
    called = [str(node.target) for node in steps.graph.nodes if node.op == "call_module"]
    for name in dict.fromkeys(called):  # once each, in order
        layer = steps.get_submodule(name)
        if name in spared:
            continue
        if isinstance(layer, nn.Conv2d):
            steps.set_submodule(name, QuantizedConv2d(layer))
        elif isinstance(layer, nn.Linear):
            steps.set_submodule(name, QuantizedLinear(layer))
        elif not type(layer).__module__.startswith("torch.nn"):  # PyTorch's own read their parts' weights directly
            _quantize_parts(layer, name, spared)
    _insert_quantizers(steps)
    return steps


def _quantize_parts(untraceable: nn.Module, prefix: str, spared: Collection[str]) -> None:
    """Make a small int8 network of each layer inside an untraceable module. Its own operations stay in float."""
    for name, part in list(untraceable.named_children()):
        if isinstance(part, nn.Conv2d | nn.Linear) and f"{prefix}.{name}" not in spared:
            setattr(untraceable, name, _quantized_graph(nn.Sequential(part)))
        elif not isinstance(part, nn.MultiheadAttention):  # it reads its parts' weights directly
            _quantize_parts(part, f"{prefix}.{name}", spared)


def _remove_no_ops(steps: fx.GraphModule) -> None:
    """Remove the layers that do nothing in evaluation mode."""
    for node in list(steps.graph.nodes):
        if isinstance(layer_at(steps, node), nn.Identity | nn.Dropout):
            node.replace_all_uses_with(node.all_input_nodes[0])
            steps.graph.erase_node(node)
    steps.delete_all_unused_submodules()


def _insert_quantizers(steps: fx.GraphModule) -> None:
    """Quantize the inputs and outputs of every integer kernel. Checkpoints depend on the quantizers' order."""

    def is_kernel(node: fx.Node) -> bool:
        adds_tensors = node.target in (operator.add, torch.add) and len(node.all_input_nodes) == 2
        return adds_tensors or isinstance(layer_at(steps, node), QuantizedWeights)

    def is_relu(node: fx.Node) -> bool:
        return node.target in (F.relu, torch.relu) or isinstance(layer_at(steps, node), nn.ReLU | nn.ReLU6)

    rounded = set()
    for node in filter(is_kernel, steps.graph.nodes):
        rounded.update(node.all_input_nodes)
        # The quantizer after a ReLU does the ReLU's work, since uint8 has no negative values.
        users = list(node.users)
        result = users[0] if len(users) == 1 and is_relu(users[0]) else node
        if all(user.op != "output" for user in result.users):  # the logits stay floats
            rounded.add(result)

    for index, node in enumerate([node for node in steps.graph.nodes if node in rounded]):
        steps.add_submodule(f"quantizers.{index}", Quantizer())
        with steps.graph.inserting_after(node):
            quantized = steps.graph.call_module(f"quantizers.{index}")
        node.replace_all_uses_with(quantized)
        quantized.args = (node,)
    steps.recompile()
