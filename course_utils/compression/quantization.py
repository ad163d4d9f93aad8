"""Choosing scales, and turning a float network into one that exports to integer kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from course_utils.compression.model_optimizer import without_quantizers
from course_utils.layers.folding import custom_layers, folded
from course_utils.layers.int8 import Int8Network
from course_utils.layers.quantized import Quantizer, fake_quantize
from course_utils.measure import weighted_layers
from shrinker.core import CourseError
from shrinker.core.devices import device_of, seeded
from shrinker.core.hooks import watching
from shrinker.core.modules import evaluating
from shrinker.layers.changes import record_change
from shrinker.layers.int8_limits import ACTIVATION_LIMIT, BIAS_LIMIT, SMALLEST_RANGE, WEIGHT_LIMIT
from shrinker.layers.low_bit import refuse_rounded
from shrinker.passes.batchnorm import Loader, images_of

__all__ = ["fake_quantize", "fold_batchnorm", "layer_inputs", "mse_amax", "to_int8"]

_SMALLEST_SCALE = 1e-12  # all-zero values fit any scale, but nothing can be divided by zero
_MIDDLE_ZERO_POINT = 128  # of uint8, for a symmetric range
_FOLDING_TOLERANCE = 0.01  # relative to the largest logit


def mse_amax(rows: Tensor, low: int, high: int) -> Tensor:
    """For each row, the clipping point that gives the least squared error on the integers `low` to `high`."""
    largest = rows.abs().amax(dim=-1, keepdim=True).clamp(min=_SMALLEST_SCALE)
    candidates = [share * largest for share in torch.linspace(0.02, 1, 50).tolist()]
    errors = [(fake_quantize(rows, amax / high, low, high) - rows).square().sum(dim=-1) for amax in candidates]
    return torch.cat(candidates, dim=-1).gather(-1, torch.stack(errors, dim=-1).argmin(dim=-1, keepdim=True))


def fold_batchnorm(model: nn.Module) -> nn.Module:
    """Return a copy for evaluation, in which each BatchNorm after a float convolution is merged into it."""
    skipped = custom_layers(model)
    return record_change("fold", model, folded(model, skipped), skipped)


def layer_inputs(model: nn.Module, images: Tensor) -> dict[str, Tensor]:
    """Return what each convolution and linear layer receives when `model` is given one batch."""
    with watching(weighted_layers(model), lambda x, _: x.clone()) as seen, evaluating(model):
        model(images_of([images])[0].to(device_of(model)))
    return {name: calls[-1] for name, calls in seen.items() if calls}


@torch.no_grad()
def to_int8(model: nn.Module, calibration: Loader) -> nn.Module:
    """Return a copy with 8-bit weights and activations. `train` refines it, and `export_onnx` writes its integers.

    The scales cover the ranges seen on `calibration`, a loader of training images. A model that went
    through `mtq.quantize` keeps each input's amax, and its weights' exact integers if they fit in 7 bits.
    """
    if isinstance(model, Int8Network):
        refuse_rounded(model, "quantize")
    batches = images_of(calibration)
    if not all(tensor.isfinite().all() for tensor in (*model.parameters(), *batches)):
        raise CourseError("The weights or the calibration images hold NaN or infinite values.\nRemove them first.")
    plain, weight_scales, input_amax = without_quantizers(model)
    skipped = custom_layers(plain)
    _require_same_logits(plain, folded(plain, skipped), batches[0][:2])
    network = Int8Network(plain, skipped)
    calls = list(network.layers_with_inputs())
    for node, layer, _ in calls:
        largest = _channel_amax(layer.weight)
        scale = largest / WEIGHT_LIMIT
        if node.target in weight_scales:  # folding stretched each channel, and its grid with it
            stretch = largest / _channel_amax(weighted_layers(plain)[node.target].weight)
            scale = scale.maximum(weight_scales[node.target] * stretch)
        layer.log_scale.copy_(scale.log())

    _calibrate_activations(network, batches)
    for node, layer, quantizer in calls:
        if node.target in input_amax:
            zero_point = _MIDDLE_ZERO_POINT if quantizer.zero_point else 0
            quantizer.zero_point.fill_(zero_point)
            quantizer.log_scale.copy_((input_amax[node.target] / (ACTIVATION_LIMIT - zero_point)).log())
        if layer.bias is not None:
            # The bias is stored in 32 bits, in units of both scales. A nearly dead channel would overflow them.
            floor = (layer.bias.abs() + 1).log() - quantizer.log_scale - torch.tensor(float(BIAS_LIMIT)).log()
            layer.log_scale.clamp_(min=floor)
    return record_change("int8", plain, network, skipped)


def _require_same_logits(model: nn.Module, rewritten: nn.Module, images: Tensor) -> None:
    """Refuse a network whose logits change when BatchNorm is folded."""
    with evaluating(model), seeded():
        before = model(images.to(device_of(model)))
    with evaluating(rewritten), seeded():
        gap = (rewritten(images.to(device_of(model))) - before).abs().max()
    if gap > _FOLDING_TOLERANCE * max(1, before.abs().max()):
        raise CourseError(
            f"Folding BatchNorm changes this network's logits by up to {gap:.3g}.\n"
            "Remove the hooks on its layers, or use `shrink`, which quantizes the exported graph."
        )


def _channel_amax(weight: Tensor) -> Tensor:
    """Return each output channel's largest absolute weight."""
    return weight.flatten(1).abs().amax(dim=1).clamp(min=_SMALLEST_SCALE)


def _calibrate_activations(network: Int8Network, batches: Sequence[Tensor]) -> None:
    """Set each quantizer's scale and zero point to cover the range that it sees on `batches`."""
    quantizers = {name: layer for name, layer in network.named_modules() if isinstance(layer, Quantizer)}
    for quantizer in quantizers.values():
        quantizer.is_enabled = False  # nothing is rounded while there are no scales
    with watching(quantizers, lambda x, _: torch.stack(x.aminmax())) as extremes, evaluating(network):
        for images in batches:
            network(images.to(device_of(network)))
    for name, quantizer in quantizers.items():
        quantizer.is_enabled = True
        seen = torch.stack(extremes[name])
        if not seen.isfinite().all():
            raise CourseError("Calibration met NaN or infinite activations.\nCheck that the float model runs.")
        low, high = min(seen.min().item(), 0), max(seen.max().item(), 0)  # zero must be exact, for padding
        scale = (high - low or SMALLEST_RANGE) / ACTIVATION_LIMIT
        quantizer.log_scale.copy_(torch.tensor(scale).log())
        quantizer.zero_point.fill_(round(-low / scale))
