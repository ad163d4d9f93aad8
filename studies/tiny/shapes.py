"""Ways to cut `baseline` to 22.5M FLOPs and an int8 file of 110 KiB."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from course_utils.compression.low_rank import factor
from course_utils.models import ResNet
from shrinker.layers.factored import Rank


@dataclass(frozen=True)
class Shape:
    """The widths of a student, and the ranks of its factored convolutions."""

    widths: tuple[int, int, int]
    inner_widths: tuple[int, ...]
    ranks: Mapping[str, Rank] = field(default_factory=dict)
    """By the start of a convolution's name. The longest match counts."""


# None has a block in the first stage, where even one of 8 channels takes 2 of the 8 ms that a batch of 64 may take.
_WIDTHS = (16, 32, 64)
SHAPES = {
    "pruned": Shape((16, 32, 48), (0, 0, 0, 32, 16, 0, 40, 32, 16)),
    "SVD": Shape(
        _WIDTHS, (0, 0, 0, 32, 32, 32, 64, 64, 64), {"layer2": 12, "layer2.0": 16, "layer3": 16, "layer3.0.conv1": 32}
    ),
    "Tucker-2": Shape(
        _WIDTHS,
        (0, 0, 0, 32, 32, 32, 64, 64, 64),
        dict.fromkeys(["layer2.0.conv2", "layer2.1", "layer2.2"], (20, 16))
        | {"layer3": (28, 24), "layer3.0.conv1": 24},
    ),
    "Tucker-2, a block fewer": Shape(
        _WIDTHS,
        (0, 0, 0, 32, 32, 0, 64, 64, 64),
        {"layer2.0.conv2": (24, 24), "layer2.1": (24, 24), "layer3": (28, 24), "layer3.0.conv1": 32},
    ),
    "pruned, then Tucker-2": Shape(
        _WIDTHS, (0, 0, 0, 32, 16, 0, 64, 64, 64), {"layer3": (28, 28), "layer3.0.conv1": 32}
    ),
}


def cut(baseline: ResNet, shape: Shape) -> nn.Module:
    """Return `baseline`, narrowed and factored to `shape`."""
    model = narrowed(baseline, shape.widths, shape.inner_widths, projection=True)
    ranks = {}
    for name in (f"{block}.{layer}" for block in model.blocks() for layer in ("conv1", "conv2")):
        if starts := [start for start in shape.ranks if name.startswith(start)]:
            ranks[name] = shape.ranks[max(starts, key=len)]
    return factor(model, ranks) if ranks else model


@torch.no_grad()
def narrowed(baseline: Any, widths: tuple[int, ...], inner_widths: tuple[int, ...], projection: bool) -> ResNet:
    """Return a narrower ResNet with the channels that have the largest BatchNorm scales.

    Inside a block they are sorted, largest first. A projection starts as a copy of the channels that the padding
    shortcut carried on.
    """
    model: Any = ResNet(widths=widths, inner_widths=inner_widths, projection=projection, seed=0)
    model.to(baseline.conv1.weight.device)
    stages = (baseline.layer1, baseline.layer2, baseline.layer3)
    scales = [torch.stack([block.bn2.weight.abs() for block in stage]).sum(dim=0) for stage in stages]
    streams = [scale.topk(width).indices.sort().values for scale, width in zip(scales, widths, strict=True)]
    _take(model.conv1, baseline.conv1, streams[0], slice(None))
    _take(model.bn1, baseline.bn1, streams[0])
    _take(model.linear, baseline.linear, slice(None), streams[2])
    for name, block in model.blocks().items():
        whole = baseline.get_submodule(name)
        stage = int(name[len("layer")]) - 1
        is_halving = not isinstance(block.shortcut, nn.Identity)
        inputs, outputs = streams[stage - is_halving], streams[stage]
        inner = whole.bn1.weight.abs().topk(block.conv1.out_channels).indices
        _take(block.conv1, whole.conv1, inner, inputs)
        _take(block.bn1, whole.bn1, inner)
        _take(block.conv2, whole.conv2, outputs, inner)
        _take(block.bn2, whole.bn2, outputs)
        if is_halving and projection:
            # A little of the random start stays, since BatchNorm would blow up the gradient of a row of zeros.
            carried = outputs[:, None] == inputs + whole.shortcut.before
            block.shortcut[0].weight.mul_(0.3).add_(carried[:, :, None, None])
    return model


def _take(narrow: nn.Module, whole: nn.Module, rows: Tensor | slice, columns: Tensor | slice = slice(None)) -> None:
    """Copy some rows and columns of a layer's tensors into a narrower layer."""
    for name, tensor in whole.state_dict().items():
        if tensor.ndim:
            narrow.state_dict()[name].copy_(tensor[rows][:, columns] if tensor.ndim > 1 else tensor[rows])
