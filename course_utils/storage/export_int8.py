"""An int8 network's export form: real integers, and the ONNX operators that runtimes fuse into integer kernels."""

import copy

import torch
from torch import Tensor, nn

from course_utils.layers.int8 import Int8Network, layers_with_inputs
from course_utils.layers.quantized import QuantizedWeights, Quantizer
from shrinker.layers.int8_limits import BIAS_LIMIT
from shrinker.layers.tracing import layer_at


def _operator(name: str, inputs: list[Tensor], dtype: torch.dtype, **attributes: int) -> Tensor:
    """Return the output of the ONNX operator `name`, which has the shape of its first input."""
    return torch.onnx.ops.symbolic(f"::{name}", inputs, {**attributes}, dtype=dtype, shape=inputs[0].shape)


class _QuantizeDequantize(nn.Module):
    """A `Quantizer` as ONNX's pair of QuantizeLinear and DequantizeLinear."""

    def __init__(self, quantizer: Quantizer) -> None:
        super().__init__()
        self.scale = nn.Buffer(quantizer.log_scale.exp())
        self.zero_point = nn.Buffer(quantizer.zero_point.clone())

    def forward(self, x: Tensor) -> Tensor:
        integers = _operator("QuantizeLinear", [x, self.scale, self.zero_point], torch.uint8)
        return _operator("DequantizeLinear", [integers, self.scale, self.zero_point], torch.float32)


class _IntegerLayer(nn.Module):
    """A quantized layer with int8 weights and an int32 bias, each behind a DequantizeLinear."""

    def __init__(self, layer: QuantizedWeights, input_quantizer: Quantizer) -> None:
        super().__init__()
        self.apply_weights = layer.apply_weights
        input_scale, weight_scale = input_quantizer.log_scale.exp(), layer.log_scale.exp()
        if layer.bias is not None:  # after training, the bias of a channel with a tiny scale may overflow int32
            weight_scale = weight_scale.maximum(layer.bias.abs() / (input_scale * BIAS_LIMIT))
        integers = (layer.rounded_weight() / weight_scale.view_as(layer.scale())).round()
        self.weight = nn.Buffer(integers.to(torch.int8).contiguous())
        self.weight_scale = nn.Buffer(weight_scale)
        self.zero_point = nn.Buffer(torch.zeros(len(layer.weight), dtype=torch.int8))
        # The bias is added to a sum of integer products, so it needs their scale.
        self.bias_scale = nn.Buffer(weight_scale * input_scale)
        self.bias = None if layer.bias is None else nn.Buffer((layer.bias / self.bias_scale).round().to(torch.int32))

    def forward(self, x: Tensor) -> Tensor:
        weight = _operator("DequantizeLinear", [self.weight, self.weight_scale, self.zero_point], torch.float32, axis=0)
        if self.bias is None:
            return self.apply_weights(x, weight, None)
        bias = _operator("DequantizeLinear", [self.bias, self.bias_scale], torch.float32, axis=0)
        return self.apply_weights(x, weight, bias)


@torch.no_grad()
def with_integers(network: Int8Network) -> nn.Module:
    """Return a copy that holds integers, for `torch.onnx.export` only. In PyTorch its operators compute nothing."""
    network = copy.deepcopy(network)
    for steps in network.graphs():
        for node, layer, quantizer in list(layers_with_inputs(steps)):
            node.target = f"integers.{node.name}"
            steps.add_submodule(node.target, _IntegerLayer(layer, quantizer))
        for node in steps.graph.nodes:
            called = layer_at(steps, node)
            if isinstance(called, Quantizer):
                steps.set_submodule(node.target, _QuantizeDequantize(called))
        steps.delete_all_unused_submodules()
        steps.recompile()
    return network.eval()
