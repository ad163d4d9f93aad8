"""What a model scores, and what it costs."""

import copy
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode

from course_utils.data.protocol import Examples
from course_utils.layers.quantized import QuantizedWeights
from shrinker.core import CourseError
from shrinker.core.devices import device_of, wait_for_gpu
from shrinker.core.hooks import watching
from shrinker.core.modules import evaluating, weighted_layers
from shrinker.layers.number_formats import Packed
from shrinker.runtimes.onnx.session import OnnxModel

__all__ = [
    "Latency",
    "accuracy",
    "accuracy_interval",
    "count_bytes",
    "count_flops",
    "count_nonzero_weights",
    "count_parameters",
    "latencies",
    "layer_macs",
    "predict",
    "time_calls",
    "weighted_layers",
]

IMAGE_SHAPE = (3, 32, 32)


def batch_logits(model: nn.Module, split: Examples) -> Iterator[Tensor]:
    """Yield the model's logits for each batch of `split`, on the model's device."""
    device = device_of(model)
    return (model(inputs.to(device, memory_format=split.layout)) for inputs, _ in split.batches())


def predict(model: nn.Module, split: Examples) -> Tensor:
    """Return the logits for every image or token of `split`, on the CPU."""
    with evaluating(model):
        return torch.cat([logits.float().cpu() for logits in batch_logits(model, split)])


def accuracy(model: nn.Module, split: Examples) -> float:
    """Return the percentage of `split` that `model` classifies correctly. For text, it is 100 / perplexity."""
    with evaluating(model):
        return split.score(batch_logits(model, split))


def accuracy_interval(percent: float, images: int) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy measured on so many images, in percent."""
    if not 0 <= percent <= 100 or images < 1:
        raise CourseError(f"{percent}% of {images} images is no accuracy.\nGive 0 to 100, and at least one image.")
    share, z = percent / 100, 1.96
    centre = share + z**2 / (2 * images)
    margin = z * math.sqrt(share * (1 - share) / images + z**2 / (4 * images**2))
    scale = 100 / (1 + z**2 / images)
    return max(0, scale * (centre - margin)), min(100, scale * (centre + margin))


def cross_entropy(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return the mean cross-entropy over a batch of images, or over every token of a batch of windows."""
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), label_smoothing=label_smoothing)


def count_parameters(model: nn.Module) -> int:
    """Count the learned values. A packed weight counts as the values that it holds, and a shared one once."""
    packed = sum(layer.shape.numel() for layer in model.modules() if isinstance(layer, Packed))
    return packed + sum(parameter.numel() for parameter in model.parameters())


def count_nonzero_weights(model: nn.Module) -> int:
    """Count the non-zero weights of convolutions, linear layers and attention's projections, without biases."""
    weights: list[Tensor] = [weight for name, weight in model.named_parameters() if name.endswith("_proj_weight")]
    for layer in model.modules():
        if isinstance(layer, _ConvNd | nn.Linear):
            weights.append(layer.rounded_weight() if isinstance(layer, QuantizedWeights) else layer.weight)
    return sum(int(weight.count_nonzero()) for weight in weights)


def count_bytes(model: nn.Module) -> int:
    """Count the bytes that must be stored: parameters, and buffers such as BatchNorm's statistics."""
    return sum(tensor.nbytes for tensor in distinct_tensors(model).values())


def distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict, with a shared tensor under its first name only."""
    first: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(tensor, name)
    return {name: tensor.detach() for tensor, name in first.items()}


class _MacCounter(TorchFunctionMode):
    """Counts multiply-accumulates by the functions that run, since some layers use weights without calling a layer."""

    macs = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        given = dict(zip(("input", "weight"), args, strict=False)) | kwargs
        if name in ("linear", "conv1d", "conv2d", "conv3d"):
            self.macs += output.numel() * given["weight"][0].numel()
        elif name.startswith("conv_transpose"):  # each input value meets one whole filter
            self.macs += given["input"].numel() * given["weight"][0].numel()
        elif name == "multi_head_attention_forward":  # it projects the queries, keys, values and its output
            self.macs += sum(tensor.numel() for tensor in (*args[:3], output[0])) * output[0].shape[-1]
        return output


def layer_macs(model: nn.Module, image_shape: tuple[int, ...] = IMAGE_SHAPE) -> dict[str, int]:
    """Return one image's multiply-accumulates in each of `weighted_layers`, and under "(other)" the rest."""
    layers = weighted_layers(model)
    with (
        watching(layers, lambda _, output: output.numel()) as outputs,
        evaluating(model),
        _MacCounter() as counter,
    ):
        model(torch.zeros(1, *image_shape, device=device_of(model)))
    # Each output value uses one whole filter.
    macs = {name: sum(outputs[name]) * layer.weight[0].numel() for name, layer in layers.items()}
    other = counter.macs - sum(macs.values())
    return macs | {"(other)": other} if other > 0 else macs


def count_flops(model: nn.Module, image_shape: tuple[int, ...] = IMAGE_SHAPE) -> int:
    """Return twice the multiply-accumulates of convolutions and linear maps, for one image.

    Attention's projections count. Its products of queries, keys and values have no weights, and do not.
    """
    return 2 * sum(layer_macs(model, image_shape).values())


@dataclass(frozen=True)
class Latency:
    """Milliseconds per call: the median, and the quartiles around it."""

    median: float
    low: float
    high: float


def time_calls(calls: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, Latency]:
    """The calls take turns, so that a busy moment on the machine slows all of them alike."""
    if repeats < 2:
        raise CourseError(f"{repeats} repeats give no spread.\nAsk for at least 2.")
    warm_up = 3
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(warm_up + repeats):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            wait_for_gpu()
            times[name].append(1000 * (time.perf_counter() - started))
    quartiles = {name: statistics.quantiles(values[warm_up:], method="inclusive") for name, values in times.items()}
    return {name: Latency(median, low, high) for name, (low, median, high) in quartiles.items()}


def latencies(
    models: Mapping[str, nn.Module],
    *,
    batch_size: int = 1,
    repeats: int = 15,
    image_shape: tuple[int, ...] = IMAGE_SHAPE,
) -> dict[str, Latency]:
    """Time each model on one batch, on one CPU thread. An `OnnxModel` keeps the threads that it was given."""
    images = torch.rand(batch_size, *image_shape, generator=torch.Generator().manual_seed(0))
    calls = {
        name: partial(model, images) if isinstance(model, OnnxModel) else _cpu_call(model, images)
        for name, model in models.items()
    }
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad():
            return time_calls(calls, repeats)
    finally:
        torch.set_num_threads(threads)


def _cpu_call(model: nn.Module, images: Tensor) -> Callable[[], object]:
    """Return a call of a CPU copy of `model`, on channels-last images if it takes them, since that is faster."""
    call = partial(copy.deepcopy(model).cpu().eval(), images.contiguous(memory_format=torch.channels_last))
    try:
        call()
    except RuntimeError:  # `x.view` needs the plain layout
        return partial(call.func, images)
    return call
