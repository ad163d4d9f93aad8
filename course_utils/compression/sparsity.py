"""Masks: choosing them from scores, putting them on a model, and holding them through training.

Scores and masks are dictionaries by layer name. An entry has the shape of the layer's weight, or one value for
each of its channels. A mask is True for what stays.
"""

import copy
import math
from collections.abc import Mapping
from numbers import Real

import torch
from torch import Tensor, nn

from course_utils.compression.channels import per_channel, remove_channels
from course_utils.measure import weighted_layers
from course_utils.training import AfterStep
from shrinker.core import CourseError
from shrinker.layers.channel_groups import channel_groups
from shrinker.layers.low_bit import LowBit, Rounded, as_rows

__all__ = ["apply_masks", "keep_pruned", "per_channel", "remove_channels", "select", "sparsity_of"]

ByLayer = Mapping[str, Tensor]


def checked_sparsity(sparsity: float) -> float:
    """Return `sparsity` as a float, or refuse one that is not from 0 to below 1."""
    if not (isinstance(sparsity, Real) and 0 <= sparsity < 1):
        raise CourseError(
            f"The sparsity {sparsity!r} cannot be used.\nGive the fraction to remove, 0 to below 1: 0.9 means 90%."
        )
    return float(sparsity)


def select(
    scores: ByLayer, sparsity: float, *, scope: str = "global", previous: ByLayer | None = None
) -> dict[str, Tensor]:
    """Return masks that remove the fraction `sparsity` with the lowest scores, from all layers or ("local") from each.

    What `previous` masks removed stays removed. Every layer keeps at least its highest score. Among tied scores, the
    removed ones are spread evenly over the positions.
    """
    sparsity = checked_sparsity(sparsity)
    if scope not in ("global", "local"):
        raise CourseError(f'There is no scope {scope!r}.\nChoose "global" or "local".')
    if not scores:
        raise CourseError("There is nothing to prune.\nUse a model with a convolution or a linear layer.")
    if scope == "local":
        masks: dict[str, Tensor] = {}
        for name, layer_scores in scores.items():
            size = layer_scores.numel()
            masks |= _mask_lowest({name: layer_scores}, min(round(sparsity * size), size - 1), previous)
        return masks
    total = sum(layer_scores.numel() for layer_scores in scores.values())
    count = round(sparsity * total)
    if count > total - len(scores):
        highest = math.floor(1e6 * (1 - len(scores) / total)) / 1e6  # rounded down to six digits
        raise CourseError(
            f"A sparsity of {sparsity:g} would empty a layer: it leaves {total - count} of {total:,} "
            f"for {len(scores)} layers.\nChoose at most {highest:g}."
        )
    return _mask_lowest(scores, count, previous)


def _mask_lowest(scores: ByLayer, count: int, previous: ByLayer | None) -> dict[str, Tensor]:
    """Return masks that remove the `count` lowest of all these scores."""
    ranking = torch.cat([layer_scores.detach().flatten().float() for layer_scores in scores.values()])
    sizes = [layer_scores.numel() for layer_scores in scores.values()]
    for name, part in zip(scores, ranking.split(sizes), strict=True):
        if not part.isfinite().all():
            raise CourseError(f"Some scores of {name} are NaN or infinite.\nCheck its weights, and the criterion.")
        if previous is not None:
            part.masked_fill_(~previous[name].flatten().to(part.device), -math.inf)
        part[part.argmax()] = math.inf  # so that no layer is emptied
    removed = int(ranking.isneginf().sum())
    if removed > count:
        raise CourseError(
            f"The previous masks remove {removed:,} already, and this sparsity only {count:,}.\n"
            "Raise the sparsity, or leave `previous` out."
        )
    keep = torch.ones_like(ranking, dtype=torch.bool)
    if count:
        threshold = ranking.kthvalue(count).values
        keep = ranking >= threshold
        tied = (ranking == threshold).nonzero().flatten()
        missing = count - int((~keep).sum())
        evenly_spaced = torch.arange(missing, device=tied.device) * len(tied) // missing
        keep[tied[evenly_spaced]] = False
    return {name: part.view(scores[name].shape) for name, part in zip(scores, keep.split(sizes), strict=True)}


def sparsity_of(masks: ByLayer) -> float:
    """Return the fraction that `masks` remove."""
    return 1 - sum(int(mask.count_nonzero()) for mask in masks.values()) / sum(mask.numel() for mask in masks.values())


def keep_pruned(model: nn.Module, masks: ByLayer) -> AfterStep:
    """Return an `after_step` for `train`, which sets the pruned weights back to zero after every update."""
    layers = weighted_layers(model)
    groups = channel_groups(model) if any(mask.ndim == 1 for mask in masks.values()) else {}
    pruned: list[tuple[str, Tensor]] = []  # a parameter's name, and where it must be zero
    for name, mask in masks.items():
        removed = mask.logical_not()
        if name in layers and mask.shape == layers[name].weight.shape:
            key, removed = _stored_weight(name, layers[name], removed)
            pruned.append((f"{name}.{key}".lstrip("."), removed))
        elif name in groups and mask.shape == layers[name].weight.shape[:1]:
            for key, tensor, axis in groups[name].tensors(model):
                if isinstance(tensor, nn.Parameter):
                    pruned.append((key, removed.view(-1, *[1] * (tensor.ndim - 1 - axis))))
        else:
            raise CourseError(
                f"The mask for {name!r}, of shape {tuple(mask.shape)}, fits no layer of this model.\n"
                "Make the masks from this model's own scores."
            )

    @torch.no_grad()
    def after_step(model: nn.Module, _step: int) -> None:
        for index, (key, removed) in enumerate(pruned):
            parameter = model.get_parameter(key)
            on_device = removed.to(parameter.device)
            pruned[index] = key, on_device  # a copy at every step would stall a GPU
            parameter.masked_fill_(on_device, 0)

    return after_step


def _stored_weight(name: str, layer: nn.Module, mask: Tensor) -> tuple[str, Tensor]:
    """Return the name of the parameter that holds the layer's weight, and `mask` in its shape."""
    if not isinstance(layer, LowBit):
        return "weight", mask
    if not isinstance(layer.stored, Rounded):
        raise CourseError(f"The weights of {name} are packed into bytes already.\nApply masks before fp4.pack.")
    return "stored.rows", as_rows(mask)


def apply_masks(model: nn.Module, masks: ByLayer) -> nn.Module:
    """Return a plain copy of `model`, with zeros where the masks say so."""
    model = copy.deepcopy(model)
    keep_pruned(model, masks)(model, 0)
    return model
