"""A layer replaced by two or three thinner ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

Rank = int | Sequence[int]

_SPATIAL_SETTINGS = ("kernel_size", "stride", "padding", "dilation", "padding_mode")


class Factored(nn.Sequential):
    """The layers that replace `layer` at a low rank, with random weights.

    One rank gives the SVD's two layers. A pair (outputs, inputs) gives Tucker-2's three.
    """

    def __init__(self, layer: nn.Conv2d | nn.Linear, rank: Rank) -> None:
        factors = _linear_factors(layer, rank) if isinstance(layer, nn.Linear) else _convolution_factors(layer, rank)
        super().__init__(*factors)
        self.rank = rank
        self.to(layer.weight.device, layer.weight.dtype)
        self.train(layer.training)

    def __getattr__(self, name: str) -> Any:
        """Return the sizes under the replaced layer's names too. They are not stored, since pruning changes them."""
        if name in ("in_channels", "in_features"):
            return getattr(self[0], name)
        if name in ("out_channels", "out_features"):
            return getattr(self[-1], name)
        return super().__getattr__(name)


def describe(model: nn.Module) -> dict[str, Rank]:
    """Return the rank of each factored layer."""
    return {name: layer.rank for name, layer in model.named_modules() if isinstance(layer, Factored)}


def convert(model: nn.Module, ranks: Mapping[str, Rank]) -> None:
    """Replace the named layers by factors with random weights, in place. `ranks` is what `describe` returned."""
    for name, rank in ranks.items():
        layer: Any = model.get_submodule(name)
        if not isinstance(layer, Factored):  # a user's factory may have factored it already
            model.set_submodule(name, Factored(layer, rank))


def _linear_factors(layer: nn.Linear, rank: Rank) -> list[nn.Module]:
    assert isinstance(rank, int)
    outputs, inputs = layer.weight.shape
    return [nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=layer.bias is not None)]


def _convolution_factors(layer: nn.Conv2d, rank: Rank) -> list[nn.Module]:
    outputs, inputs = layer.weight.shape[:2]
    spatial = {name: getattr(layer, name) for name in _SPATIAL_SETTINGS}
    factors: list[nn.Module] = []
    if isinstance(rank, int):
        output_rank = rank
        input_rank = inputs
    else:
        output_rank, input_rank = rank
        factors.append(nn.Conv2d(inputs, input_rank, 1, bias=False))
    factors.append(nn.Conv2d(input_rank, output_rank, **spatial, bias=False))
    factors.append(nn.Conv2d(output_rank, outputs, 1, bias=layer.bias is not None))
    return factors
