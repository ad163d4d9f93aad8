"""A learner's integers as an ONNX graph, so that ONNX Runtime's own kernels can run them."""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from course_kit.labs.integer_inference.solution import Grid, Step, fold, quantize_weights
from course_utils.models.resnet import ResNet
from shrinker.runtimes.onnx.session import OnnxModel


class _Graph:
    """Collects the nodes and constants of an ONNX graph. An activation has the name of its grid."""

    def __init__(self, grids: dict[str, Grid]) -> None:
        self.grids = grids
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def node(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Add a node, and return its output's name. An input is a name, or a value that becomes a constant."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        name = name or f"node{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], **attributes))
        return name

    def _constant(self, value: Any) -> str:
        array = value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def grid(self, name: str) -> tuple[np.float32, np.uint8]:
        scale, zero_point = self.grids[name]
        return np.float32(scale), np.uint8(zero_point)

    def conv(self, layer: Step, conv: Any, norm: Any, source: str, name: str) -> str:
        """Add a quantized convolution. The runtime derives its factors from the scales, not from the learner's."""
        _, scales = quantize_weights(fold(conv, norm)[0])
        # Unsigned, because on processors without VNNI the kernel for signed weights saturates.
        weight = ((layer["weight"].int() + 128).to(torch.uint8), scales, np.uint8(128))
        inputs = (source, *self.grid(source), *weight, *self.grid(name), layer["bias"])
        return self.node("QLinearConv", *inputs, name=name, strides=conv.stride, pads=[1] * 4)

    def block(self, step: Step, block: Any, source: str, name: str) -> str:
        """Add a residual block."""
        inner = self.conv(step["conv1"], block.conv1, block.bn1, source, f"{name}.inner")
        branch = self.conv(step["conv2"], block.conv2, block.bn2, inner, f"{name}.branch")
        shortcut = source
        padding = (block.conv2.out_channels - block.conv1.in_channels) // 2
        if padding:  # the shortcut subsamples the image, and adds channels of zeros on both sides
            starts, ends, axes, steps = np.array([[0, 0], [2**31, 2**31], [2, 3], block.conv1.stride], np.int64)
            subsampled = self.node("Slice", source, starts, ends, axes, steps)
            _, zero_point = self.grid(source)
            shortcut = self.node("Pad", subsampled, np.array([0, padding, 0, 0] * 2, np.int64), zero_point)
        inputs = (branch, *self.grid(branch), shortcut, *self.grid(source), *self.grid(f"{name}.out"))
        return self.node("QLinearAdd", *inputs, name=f"{name}.out", domain="com.microsoft")


def in_onnx_runtime(model: ResNet, grids: dict[str, Grid], network: Step) -> OnnxModel:
    """Return the learner's network as a model in ONNX Runtime.

    Its outputs are the logits, in units of the classifier's weights, and then the stem's and each block's levels.
    """
    graph = _Graph(grids)
    normalized = graph.node("Div", graph.node("Sub", "images", model.normalize.mean), model.normalize.std)
    levels = graph.node("QuantizeLinear", normalized, *graph.grid("input"), name="input")
    stages = [graph.conv(network["stem"], model.conv1, model.bn1, levels, "stem")]
    for step, (name, block) in zip(network["blocks"], model.blocks().items(), strict=True):
        stages.append(graph.block(step, block, stages[-1], name))
    values = graph.node("DequantizeLinear", stages[-1], np.float32(1), graph.grid(stages[-1])[1])
    totals = graph.node("ReduceSum", values, np.array([2, 3], np.int64), keepdims=0)
    weight, bias = (network["classifier"][part].float() for part in ("weight", "bias"))
    graph.node("Gemm", totals, weight, bias, name="logits", transB=1)

    inputs = [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["N", 3, "H", "W"])]
    outputs = [helper.make_empty_tensor_value_info(name) for name in ("logits", *stages)]
    whole = helper.make_graph(graph.nodes, "integers", inputs, outputs, graph.constants)
    versions = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    content = helper.make_model(whole, opset_imports=versions, ir_version=9).SerializeToString()
    return OnnxModel(content, threads=torch.get_num_threads())
