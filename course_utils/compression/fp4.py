"""Four-bit networks: rounding, packing, and keeping the sensitive layers at eight bits."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from course_utils.compression.distillation import distillation_loss
from shrinker.core import CourseError, progress_bar
from shrinker.core.devices import device_of
from shrinker.core.hooks import watching
from shrinker.core.modules import evaluating
from shrinker.layers.changes import record_change
from shrinker.layers.low_bit import (
    LOW_BIT_TYPES,
    InputRounder,
    LowBit,
    as_rows,
    convert,
    describe,
    packed,
    refuse_rounded,
)
from shrinker.layers.number_formats import FORMATS, Packed, checked_format, round_to, stored_bytes
from shrinker.passes.allocation import Budget, allocate

__all__ = [
    "FORMATS",
    "Packed",
    "as_rows",
    "bits_per_weight",
    "choose_formats",
    "layers",
    "pack",
    "quantize",
    "round_to",
    "sensitivity",
]

Formats = str | Mapping[str, str]


def layers(model: nn.Module) -> dict[str, Any]:
    """Return the linear layers, convolutions and embeddings by name. Of those that share a weight, only the first."""
    return {names[0]: model.get_submodule(names[0]) for names in _layers_by_weight(model).values()}


def quantize(model: nn.Module, formats: Formats = "nvfp4", calibration: Tensor | None = None) -> nn.Module:
    """Return a trainable copy that rounds its weights as it runs. `formats` is one for all layers, or one by name.

    With a `calibration` batch, each of those layers also rounds its inputs, to the same format.
    """
    formats = _by_layer(model, formats)
    for name in formats:
        if not model.get_parameter(f"{name}.weight".lstrip(".")).isfinite().all():
            raise CourseError(f"The weights of {name} hold NaN or infinite values.\nLoad an intact checkpoint.")
    amax = {} if calibration is None else _input_amax(model, calibration)
    settings: dict[str, dict[str, object]] = {}
    for names in _layers_by_weight(model).values():
        if format := formats.get(names[0]):
            settings |= {name: {"format": format, "packed": False, "inputs": name in amax} for name in names}
    rounded = copy.deepcopy(model)
    convert(rounded, settings)
    for name, layer in rounded.named_modules():
        if isinstance(layer, LowBit) and isinstance(layer.round_input, InputRounder) and name in settings:
            layer.round_input.amax.copy_(amax[name])
    return record_change("low_bit", model, rounded)


def pack(model: nn.Module) -> nn.Module:
    """Return a copy of a model from `quantize` that holds only the packed bytes, and decodes them as it runs."""
    if not describe(model):
        raise CourseError("The model has no low-bit layer to pack.\nCall quantize first, on a float model.")
    return record_change("pack", model, packed(model))


def bits_per_weight(model: nn.Module, formats: Formats) -> float:
    """Return the mean bits over `layers(model)`, with scales and padding. A layer without a format counts as 32."""
    formats = _by_layer(model, formats)
    all_layers = layers(model)
    size = sum(_bytes(layer, formats.get(name)) for name, layer in all_layers.items())
    return 8 * size / sum(layer.weight.numel() for layer in all_layers.values())


def sensitivity(
    model: nn.Module,
    inputs: Tensor,
    format: str = "nvfp4",
    *,
    activations: bool = False,
    groups: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, float]:
    """Return, by layer, the KL divergence of the predictions on one batch when that layer alone is rounded.

    `groups` rounds several layers at a time, and divides their divergence among them by size.
    """
    all_layers = layers(model)
    inputs = inputs.to(device_of(model))
    groups = groups or {name: [name] for name in all_layers}
    damage: dict[str, float] = {}
    with evaluating(model), progress_bar("sensitivity", len(groups), unit="layer") as bar:
        before = model(inputs)
        for names in groups.values():
            rounded = quantize(model, dict.fromkeys(names, format), inputs if activations else None)
            divergence = distillation_loss(rounded(inputs), before, temperature=1).item()
            sizes = {name: all_layers[name].weight.numel() for name in names}
            damage |= {name: divergence * size / sum(sizes.values()) for name, size in sizes.items()}
            bar.update()
    return damage


def choose_formats(
    model: nn.Module,
    damage: Mapping[str, float],
    bits: float,
    *,
    protect: Collection[str] = (),
    low: str = "nvfp4",
    high: str = "int8",
) -> dict[str, str]:
    """Give `high` to the layers that together have the most `damage` within a mean of `bits`, and `low` to the rest.

    The layers in `protect` get `high` in any case, from the same budget.
    """
    all_layers = layers(model)
    if not all(math.isfinite(damage.get(name, math.nan)) for name in all_layers):
        raise CourseError("The damage of some layers is missing, NaN or infinite.\nPass what `sensitivity` returns.")
    protect = [protect] if isinstance(protect, str) else protect
    formats = dict.fromkeys(all_layers, low) | dict.fromkeys(protect, high)
    floor = bits_per_weight(model, formats)
    if not (isinstance(bits, Real) and floor <= bits < math.inf):
        raise CourseError(
            f"A budget of {bits!r} bits a weight is out of reach: {low} takes {math.ceil(100 * floor) / 100:.2f} "
            f"with its scales{' and the protected layers' if protect else ''}.\nAsk for at least that."
        )
    free_bytes = (bits - floor) / 8 * sum(layer.weight.numel() for layer in all_layers.values())
    costs = {name: {"keep": damage[name], "raise": 0} for name in all_layers}
    extra_bytes = {}
    for name, layer in all_layers.items():
        extra_bytes[name] = {"keep": 0, "raise": _bytes(layer, high) - _bytes(layer, formats[name])}
    choices = allocate(costs, [Budget(extra_bytes, math.floor(free_bytes + 1e-6))])
    assert choices is not None  # keeping every layer as it is always fits
    return {name: high if choices[name] == "raise" else formats[name] for name in all_layers}


def _layers_by_weight(model: nn.Module) -> dict[Tensor, list[str]]:
    """Return the names of the layers that use each weight. Tied layers use the same one."""
    users: dict[Tensor, list[str]] = {}
    for name, layer in model.named_modules():
        if type(layer) in LOW_BIT_TYPES:
            users.setdefault(layer.get_parameter("weight"), []).append(name)
    return users


def _by_layer(model: nn.Module, formats: Formats) -> dict[str, str]:
    """Return a checked format for each layer that has one."""
    known = layers(model)
    if not known:
        refuse_rounded(model, "quantize")
        raise CourseError("The model has no float layer to quantize.\nPass one with convolutions or linear layers.")
    formats = dict.fromkeys(known, formats) if isinstance(formats, str) else formats
    if unknown := [name for name in formats if name not in known]:
        raise CourseError(f"There is no layer {unknown[0]!r} to quantize.\nName some of fp4.layers(model).")
    return {name: checked_format(format) for name, format in formats.items()}


def _bytes(layer: Any, format: str | None) -> int:
    weight = layer.weight
    return 4 * weight.numel() if format is None else stored_bytes((len(weight), weight[0].numel()), format)


def _input_amax(model: nn.Module, inputs: Tensor) -> dict[str, Tensor]:
    """Return the largest absolute input of each layer on one batch."""
    if not isinstance(inputs, Tensor) or not inputs.numel():
        raise CourseError("The calibration data is not one batch.\nPass next(data.train.batches(256))[0], say.")
    watched = {name: layer for name, layer in model.named_modules() if type(layer) in (nn.Linear, nn.Conv2d)}
    with watching(watched, lambda x, _: x.abs().max()) as seen, evaluating(model):
        model(inputs.to(device_of(model)))
    amax = {name: torch.stack(maxima).max() for name, maxima in seen.items() if maxima}
    if not all(value.isfinite() for value in amax.values()):
        raise CourseError("Calibration met NaN or infinite activations.\nCheck the batch, and that the model runs.")
    return amax
