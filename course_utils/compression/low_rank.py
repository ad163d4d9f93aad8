"""Replacing layers by thinner ones, with the SVD (Denton et al., 2014) or Tucker-2 (Kim et al., 2016)."""

import copy
import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from course_utils.compression.budgets import flops_budget, in_millions
from course_utils.measure import IMAGE_SHAPE, layer_macs, weighted_layers
from shrinker.core import CourseError
from shrinker.core.devices import device_of, seeded
from shrinker.core.hooks import watching
from shrinker.core.modules import evaluating
from shrinker.layers.changes import record_change
from shrinker.layers.factored import Factored, Rank
from shrinker.layers.low_bit import refuse_rounded

__all__ = ["choose_ranks", "factor", "factor_layer"]

Layer = nn.Conv2d | nn.Linear


@torch.no_grad()
def factor_layer(layer: Layer, rank: Rank) -> nn.Sequential:
    """Return two layers by the SVD, or for a convolution and a pair of ranks (outputs, inputs), three by Tucker-2."""
    rank = _checked_rank(layer, rank)
    weight = layer.weight.cpu().double()
    if isinstance(rank, int):
        u, s, vt = torch.linalg.svd(weight.flatten(1), full_matrices=False)
        root = s[:rank].sqrt()  # half the scale to each, so that both train at the same pace
        parts = [root[:, None] * vt[:rank], u[:, :rank] * root]
    else:
        from tensorly.decomposition import partial_tucker

        with np.errstate(invalid="ignore"):  # its relative error is 0 / 0 for a weight of zeros
            (core, (outputs, inputs)), _ = partial_tucker(weight.numpy(), list(rank), modes=[0, 1])
        parts = [torch.from_numpy(part.copy()) for part in (inputs.T, core, outputs)]
    with seeded():
        factored: Any = Factored(layer, rank)
    for piece, part in zip(factored, parts, strict=True):
        piece.weight.copy_(part.reshape(piece.weight.shape))
    if layer.bias is not None:
        factored[-1].bias.copy_(layer.bias)
    return factored


def factor(model: nn.Module, ranks: Mapping[str, Rank]) -> nn.Module:
    """Return a copy with the named layers factored. Recalibrate its BatchNorm, then fine-tune it."""
    factored = copy.deepcopy(model)
    layers = weighted_layers(factored)
    for name, rank in ranks.items():
        if not name or name not in layers:
            raise CourseError(f"There is no layer {name!r} to factor.\nName some of measure.weighted_layers(model).")
        try:
            factored.set_submodule(name, factor_layer(layers[name], rank))
        except CourseError as error:
            raise CourseError(f"{name}: {error}") from error
    return record_change("factor", model, factored)


class _Option(NamedTuple):
    rank: Rank | None  # None leaves the layer whole
    flops: int
    error: float  # the fraction of the squared singular values that is dropped


def choose_ranks(
    model: nn.Module,
    flops: float | str,
    *,
    method: str = "svd",
    multiple: int = 4,
    image_shape: tuple[int, ...] = IMAGE_SHAPE,
) -> dict[str, Rank]:
    """Return ranks, in multiples of `multiple`, that fit `flops`. Layers that are better left whole are left out.

    Each step makes the cut that loses the least of a layer's squared singular values for each FLOP that it saves.
    """
    if method not in ("svd", "tucker"):
        raise CourseError(f'There is no method {method!r}.\nChoose "svd" or "tucker".')
    if not isinstance(multiple, Integral) or multiple < 1:
        raise CourseError(f"Ranks cannot be multiples of {multiple!r}.\nGive a whole number such as 4 or 8.")
    macs = layer_macs(model, image_shape)
    budget = flops_budget(flops, 2 * sum(macs.values()))
    positions = _input_positions(model, image_shape)
    chosen = {name: _Option(None, 2 * count, 0.0) for name, count in macs.items()}
    options = {
        name: _options(name, layer, macs[name] // layer.weight.numel(), positions[name], method, int(multiple))
        for name, layer in weighted_layers(model).items()
        if macs[name] and _can_factor(layer)
    }
    while (total := sum(option.flops for option in chosen.values())) > budget:
        cuts = []
        for name, candidates in options.items():
            for option in candidates:
                useful_saving = min(chosen[name].flops - option.flops, total - budget)
                if useful_saving > 0:
                    cuts.append(((option.error - chosen[name].error) / useful_saving, name, option))
        if not cuts:
            refuse_rounded(model, "factor")
            raise CourseError(
                f"A budget of {in_millions(budget)} FLOPs is out of reach: with ranks in multiples of {multiple}, "
                f"the smallest network has {in_millions(math.ceil(total / 1e5) * 1e5 if total > 1e5 else total)}.\n"
                f"Raise the budget{', or pass multiple=1' if multiple > 1 else ''}."
            )
        _, name, option = min(cuts, key=lambda cut: cut[0])
        chosen[name] = option
    return {name: option.rank for name, option in chosen.items() if option.rank is not None}


def _options(
    name: str, layer: Layer, positions: int, input_positions: int, method: str, multiple: int
) -> list[_Option]:
    """Return every way to factor a layer. `positions` counts the pixels of its output."""
    weight = layer.weight.detach().cpu().double()
    if not weight.isfinite().all():
        raise CourseError(f"The weights of {name} hold NaN or infinite values.\nLoad an intact checkpoint.")
    outputs, inputs, kernel_size = weight.reshape(*weight.shape[:2], -1).shape
    u, s, _ = torch.linalg.svd(weight.flatten(1), full_matrices=False)
    total = s.square().sum().clamp(min=1e-300)
    if method == "svd" or kernel_size == 1:
        errors = (1 - s.square().cumsum(0) / total).tolist()
        ranks = range(multiple, len(s) + 1, multiple)
        return [_Option(r, 2 * positions * r * (inputs * kernel_size + outputs), errors[r - 1]) for r in ranks]
    # In the singular vectors of both axes, a pair of ranks keeps a corner of the core. Tucker-2 starts from there.
    v = torch.linalg.svd(weight.transpose(0, 1).flatten(1), full_matrices=False).U
    energy = torch.einsum("oihw,or,is->rshw", weight, u, v).square().sum(dim=(2, 3))
    errors = (1 - energy.cumsum(0).cumsum(1) / total).tolist()
    options = []
    for rank_out in range(multiple, u.shape[1] + 1, multiple):
        for rank_in in range(multiple, v.shape[1] + 1, multiple):
            if rank_out <= rank_in * kernel_size and rank_in <= rank_out * kernel_size:
                macs = input_positions * inputs * rank_in + positions * rank_out * (rank_in * kernel_size + outputs)
                options.append(_Option((rank_out, rank_in), 2 * macs, errors[rank_out - 1][rank_in - 1]))
    return options


def _input_positions(model: nn.Module, image_shape: tuple[int, ...]) -> dict[str, int]:
    """Return the pixels of each layer's input. Tucker-2's first convolution runs on those, before the stride."""
    with watching(weighted_layers(model), lambda x, _: math.prod(x.shape[2:])) as seen, evaluating(model):
        model(torch.zeros(1, *image_shape, device=device_of(model)))
    return {name: sum(calls) for name, calls in seen.items()}


def _can_factor(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, nn.Conv2d) and getattr(layer, "groups", 1) == 1


def _checked_rank(layer: Layer, rank: Any) -> Rank:
    """Return `rank` as an int or a pair of them, if the layer can be factored with it."""
    if not _can_factor(layer):
        refuse_rounded(layer, "factor")
        raise CourseError(f"{layer} cannot be factored.\nChoose a plain linear layer, or a convolution with groups=1.")
    if not layer.weight.isfinite().all():
        raise CourseError("The weights hold NaN or infinite values.\nLoad an intact checkpoint.")
    outputs, inputs, kernel_size = layer.weight.reshape(*layer.weight.shape[:2], -1).shape
    full = (min(outputs, inputs * kernel_size), min(inputs, outputs * kernel_size))
    if isinstance(rank, Integral) and 1 <= int(rank) <= full[0]:
        return int(rank)
    is_pair = isinstance(layer, nn.Conv2d) and isinstance(rank, tuple | list) and len(rank) == 2
    if is_pair and all(isinstance(r, Integral) and 1 <= int(r) <= most for r, most in zip(rank, full, strict=True)):
        rank_out, rank_in = map(int, rank)
        # A core can use no higher rank on one side than its other side and its kernel allow.
        return min(rank_out, rank_in * kernel_size), min(rank_in, rank_out * kernel_size)
    pair = f", or for Tucker-2 a pair from (1, 1) to {full}" if isinstance(layer, nn.Conv2d) else ""
    raise CourseError(
        f"A weight of shape {tuple(layer.weight.shape)} cannot have the rank {rank!r}.\n"
        f"Give a whole number from 1 to {full[0]}{pair}."
    )
