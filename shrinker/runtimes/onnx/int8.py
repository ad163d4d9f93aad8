"""A float ONNX file in int8, by ONNX Runtime's own quantizer. It takes whatever can be exported."""

import logging
import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from shrinker.core.errors import resource_failures_explained
from shrinker.layers.int8_limits import BIAS_LIMIT, SMALLEST_RANGE, WEIGHT_LIMIT
from shrinker.runtimes.onnx.export import shorten_names
from shrinker.runtimes.onnx.session import OnnxModel

# Those with integer kernels that pay. Attention's products, softmax and normalisation are too fragile.
_STATIC = (
    *("Conv", "Gemm", "Add", "Mul", "Concat", "Relu", "Clip", "LeakyRelu", "Sigmoid"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Pad", "Slice"),
)


def quantized_file(content: bytes, batches: Sequence[Tensor], in_float: Collection[int] = ()) -> bytes:
    """Layers are numbered as they run. Those `in_float` stay so, with the steps from each to the next layer.

    A convolutional network gets scales from `batches`. A transformer's activations have outliers that no fixed
    scale suits, so its file measures their range as it runs. Weights use 7 bits, which no CPU's kernels overflow.
    """
    from onnxruntime import quantization

    model = onnx.load_from_string(content)
    layers = _layers(model)
    excluded, number = [], -1
    for index, node in enumerate(model.graph.node):
        node.name = f"n{index}"
        number += index in layers
        if number < 0 or number in in_float:
            excluded.append(node.name)
    in_products = sum(count for index, count in layers.items() if model.graph.node[index].op_type == "MatMul")
    options: Any = {"per_channel": True, "reduce_range": True, "nodes_to_exclude": excluded}
    is_dynamic = 2 * in_products > sum(layers.values())
    if not is_dynamic:
        _correct_biases(model, [node for node in model.graph.node if node.name not in excluded], batches[:8])
    with resource_failures_explained(), tempfile.TemporaryDirectory() as folder, _without_advice():
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        del model
        if is_dynamic:
            excluded.append(f"n{max(layers)}")  # it costs nothing, and a student can then be shown its input
            excluded += [f"{name}_MatMul" for name in excluded]  # the quantizer's name for what was a Gemm
            quantization.quantize_dynamic(source, result, ["MatMul"], **options)
        else:
            options |= {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": list(_STATIC)}
            options["extra_options"] = {
                "OpTypesToExcludeOutputQuantization": ["Gemm"],  # or logits would tie
                "MinimumRealRange": SMALLEST_RANGE,
            }
            quantization.quantize_static(source, result, _Feeds(batches), **options)
        model = onnx.load(result)
    _halve_large_biases(model)
    shorten_names(model)
    quantized: bytes = model.SerializeToString()
    return quantized


def _correct_biases(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], batches: Sequence[Tensor]) -> None:
    """Rounding a filter shifts the mean of its output. Its bias can take that back (Nagel et al., 2019)."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    readers = Counter(name for node in model.graph.node for name in node.input)
    convolutions = [
        node
        for node in nodes
        if node.op_type == "Conv"
        and len(node.input) == 3
        and {*node.input[1:]} <= {*stored}
        and readers[node.input[2]] == 1
    ]
    if not (inputs := sorted({node.input[0] for node in convolutions} - {"images"})):
        return
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inputs))
    session = OnnxModel(model.SerializeToString(), threads=torch.get_num_threads()).session
    del model.graph.output[-len(inputs) :]
    means = dict.fromkeys(inputs, np.zeros(()))
    for images in batches:
        for name, values in zip(inputs, session.run(inputs, {"images": images.contiguous().numpy()}), strict=True):
            means[name] = means[name] + values.mean(axis=(0, *range(2, values.ndim))) / len(batches)
    for node in convolutions:
        if node.input[0] in means:
            weight, bias = (onnx.numpy_helper.to_array(stored[name]) for name in node.input[1:])
            taps = weight.reshape(*weight.shape[:2], -1)
            scale = np.abs(taps).max(axis=(1, 2), keepdims=True).clip(min=1e-30) / WEIGHT_LIMIT
            by_group = means[node.input[0]].reshape(-1, weight.shape[1])
            seen = by_group.repeat(len(weight) // len(by_group), axis=0)
            shift = (((taps / scale).round() * scale - taps).sum(axis=2) * seen).sum(axis=1)
            stored[node.input[2]].CopyFrom(
                onnx.numpy_helper.from_array((bias - shift).astype(bias.dtype), node.input[2])
            )


def _halve_large_biases(model: onnx.ModelProto) -> None:
    """Double the scale of each channel whose integer bias is over `BIAS_LIMIT`.

    The quantizer lets a faint channel's bias fill all of its 32 bits. Adding the products then overflows them.
    """
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    constants = {
        node.output[0]: node
        for node in model.graph.node
        if node.op_type == "DequantizeLinear" and node.input[0] in stored
    }
    biases_by_weight = defaultdict(list)  # a layer that is called twice has one weight and two biases
    for node in model.graph.node:
        if node.op_type in ("Conv", "Gemm") and len(node.input) == 3 and {*node.input[1:]} <= {*constants}:
            biases_by_weight[node.input[1]].append(constants[node.input[2]])

    def read(name: str) -> np.ndarray:
        return onnx.numpy_helper.to_array(stored[name])

    def write(name: str, values: np.ndarray) -> None:
        stored[name].CopyFrom(onnx.numpy_helper.from_array(values.astype(read(name).dtype), name))

    for weight, biases in biases_by_weight.items():
        is_large = np.any([np.abs(read(bias.input[0]).astype(float)) > BIAS_LIMIT for bias in biases], axis=0)
        if not is_large.any():
            continue
        factors = np.where(is_large, 2.0, 1.0)  # (output channels,)
        for node in (constants[weight], *biases):
            integers, scales = node.input[:2]
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            write(integers, (read(integers).swapaxes(axis, -1) / factors).swapaxes(axis, -1).round())
            write(scales, read(scales) * factors)


def count_layers(content: bytes) -> int:
    return len(_layers(onnx.load_from_string(content)))


def _layers(model: onnx.ModelProto) -> dict[int, int]:
    """By position in the graph, each layer's number of weights."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    return {
        index: sizes[node.input[1]]
        for index, node in enumerate(model.graph.node)
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in sizes
    }


class _Feeds:
    def __init__(self, batches: Sequence[Tensor]) -> None:
        self.feeds = ({"images": images.contiguous().numpy()} for images in batches)

    def get_next(self) -> dict[str, Any] | None:
        return next(self.feeds, None)


@contextmanager
def _without_advice() -> Iterator[None]:
    """The quantizer tells the root logger to optimise the graph first, which the exporter has done."""

    def is_news(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING or "onnxruntime" not in record.pathname

    logging.getLogger().addFilter(is_news)
    try:
        yield
    finally:
        logging.getLogger().removeFilter(is_news)
