"""A layer replaced by two or three thinner ones."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

Rank = int | Sequence[int]


class Factored(nn.Sequential):
    """The shape of `layer` at a low rank, with new weights. It keeps the layer's sizes, under the same names.

    One rank gives the SVD's two layers. A pair (outputs, inputs) gives Tucker-2's three.
    """

    def __init__(self, layer: nn.Conv2d | nn.Linear, rank: Rank) -> None:
        outputs, inputs = layer.weight.shape[:2]
        last: dict[str, Any] = {"bias": layer.bias is not None}
        if isinstance(layer, nn.Linear):
            assert isinstance(rank, int)
            super().__init__(nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, **last))
            self.in_features, self.out_features = inputs, outputs
        else:
            names = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
            spatial = {name: getattr(layer, name) for name in names}
            rank_out, rank_in = (rank, inputs) if isinstance(rank, int) else rank
            squeeze = [] if isinstance(rank, int) else [nn.Conv2d(inputs, rank_in, 1, bias=False)]
            core = nn.Conv2d(rank_in, rank_out, **spatial, bias=False)
            super().__init__(*squeeze, core, nn.Conv2d(rank_out, outputs, 1, **last))
            self.in_channels, self.out_channels = inputs, outputs
        self.rank = rank
        self.whole = (copy.deepcopy(layer).to("meta"),)  # the layer's shape alone. A tuple hides it from modules()
        self.to(layer.weight.device, layer.weight.dtype).train(layer.training)


def convert(model: nn.Module, ranks: Mapping[str, Rank]) -> None:
    """Give `model`, in place, the shape that `describe` gave."""
    for name, rank in ranks.items():
        layer: Any = model.get_submodule(name)
        model.set_submodule(name, Factored(layer, rank))


def describe(model: nn.Module) -> dict[str, Rank]:
    return {name: layer.rank for name, layer in model.named_modules() if isinstance(layer, Factored)}


def revert(model: nn.Module) -> None:
    """Give `model` its unfactored shape again, in place. Those layers' weights are lost."""
    for name in reversed(describe(model)):  # a piece may have been factored in its turn
        layer: Any = model.get_submodule(name)
        model.set_submodule(name, layer.whole[0].to_empty(device="cpu"))
