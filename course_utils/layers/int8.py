"""A network that rounds wherever its integer file will, so that what you train is what you deploy."""

import operator
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from course_utils.layers.folding import folded, layer_at, trace
from course_utils.layers.quantized import QuantizedConv2d, QuantizedLinear, QuantizedWeights, Quantizer
from shrinker.core import CourseError
from shrinker.layers.low_bit import refuse_rounded


class Int8Network(nn.Module):
    """`model` with BatchNorm folded and quantizers in place. `quantization.to_int8` makes one and sets its scales."""

    def __init__(self, model: nn.Module, spared: Collection[str] = ()) -> None:
        super().__init__()
        self.steps = _quantized_steps(model, spared)
        if not any(self.layers_with_inputs()):
            refuse_rounded(model, "quantize")
            raise CourseError("The model has no convolution or linear layer inside it.\nThere is nothing to quantize.")
        self.to(next(model.parameters()).device).eval()

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.steps(images)
        return logits

    def graphs(self) -> list[fx.GraphModule]:
        """The whole network's steps, and those of the parts of any layer that cannot be traced."""
        return [each for each in self.modules() if isinstance(each, fx.GraphModule)]

    def layers_with_inputs(self) -> Iterator[tuple[fx.Node, QuantizedWeights, Quantizer]]:
        """Each call of a layer with weights, and the quantizer that feeds it."""
        for steps in self.graphs():
            yield from layers_with_inputs(steps)


def layers_with_inputs(steps: fx.GraphModule) -> Iterator[tuple[fx.Node, QuantizedWeights, Quantizer]]:
    for node in steps.graph.nodes:
        if isinstance(layer := layer_at(steps, node), QuantizedWeights):
            quantizer = layer_at(steps, node.all_input_nodes[0])
            assert isinstance(quantizer, Quantizer)
            yield node, layer, quantizer


def _quantized_steps(model: nn.Module, spared: Collection[str] = ()) -> fx.GraphModule:
    steps = trace(folded(model, spared))
    _drop_idle_layers(steps)
    for name in dict.fromkeys(str(node.target) for node in steps.graph.nodes if node.op == "call_module"):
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


def _quantize_parts(untraceable: nn.Module, place: str, spared: Collection[str]) -> None:
    """Its own steps stay in float. Each layer that it holds becomes a small int8 network."""
    for name, part in list(untraceable.named_children()):
        if isinstance(part, nn.Conv2d | nn.Linear) and f"{place}.{name}" not in spared:
            setattr(untraceable, name, _quantized_steps(nn.Sequential(part)))
        elif not isinstance(part, nn.MultiheadAttention):  # it reads its parts' weights directly
            _quantize_parts(part, f"{place}.{name}", spared)


def _drop_idle_layers(steps: fx.GraphModule) -> None:
    for node in list(steps.graph.nodes):
        if isinstance(layer_at(steps, node), nn.Identity | nn.Dropout):
            node.replace_all_uses_with(node.all_input_nodes[0])
            steps.graph.erase_node(node)
    steps.delete_all_unused_submodules()


def _insert_quantizers(steps: fx.GraphModule) -> None:
    """Integer kernels read and write integers. Checkpoints name the quantizers by this order, so it is fixed."""

    def is_kernel(node: fx.Node) -> bool:
        adds_tensors = node.target in (operator.add, torch.add) and len(node.all_input_nodes) == 2
        return adds_tensors or isinstance(layer_at(steps, node), QuantizedWeights)

    def is_relu(node: fx.Node) -> bool:
        return node.target in (F.relu, torch.relu) or isinstance(layer_at(steps, node), nn.ReLU | nn.ReLU6)

    rounded = set()
    for node in filter(is_kernel, steps.graph.nodes):
        rounded.update(node.all_input_nodes)
        # A ReLU comes free with the rounding after it, since uint8 has no negative values.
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
