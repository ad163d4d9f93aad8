"""A layer replaced by two or three thinner ones."""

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
        else:
            names = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
            spatial = {name: getattr(layer, name) for name in names}
            rank_out, rank_in = (rank, inputs) if isinstance(rank, int) else rank
            squeeze = [] if isinstance(rank, int) else [nn.Conv2d(inputs, rank_in, 1, bias=False)]
            core = nn.Conv2d(rank_in, rank_out, **spatial, bias=False)
            super().__init__(*squeeze, core, nn.Conv2d(rank_out, outputs, 1, **last))
        self.rank = rank
        self.to(layer.weight.device, layer.weight.dtype).train(layer.training)

    def __getattr__(self, name: str) -> Any:
        if name in ("in_channels", "in_features", "out_channels", "out_features"):  # pruning may change them
            return getattr(self[0 if name.startswith("in") else -1], name)
        return super().__getattr__(name)


def convert(model: nn.Module, ranks: Mapping[str, Rank]) -> None:
    """Give `model`, in place, the shape that `describe` gave."""
    for name, rank in ranks.items():
        layer: Any = model.get_submodule(name)
        if not isinstance(layer, Factored):  # a user's factory may build it so
            model.set_submodule(name, Factored(layer, rank))


def describe(model: nn.Module) -> dict[str, Rank]:
    return {name: layer.rank for name, layer in model.named_modules() if isinstance(layer, Factored)}
