"""Low rank that keeps a layer's outputs rather than its weights: the SVD and Tucker-2 of whitened weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shrinker.core.devices import seeded
from shrinker.core.modules import sharing_tensors
from shrinker.layers.changes import recorded
from shrinker.layers.factored import Factored, Rank
from shrinker.passes.statistics import Statistics


class Decomposition:
    """A layer's weights in coordinates where squared error is KL divergence, with both axes sorted by importance."""

    def __init__(self, layer: nn.Conv2d | nn.Linear, statistics: Statistics) -> None:
        self.layer, self.statistics = layer, statistics
        whitened = statistics.weighted(layer.weight) @ torch.linalg.cholesky(statistics.moments)
        whitened /= (scale := whitened.norm().clamp(min=1e-30))  # gradients can be too small for float32 to square
        if whitened.shape[1] == 1:
            self.outputs, values, rows = torch.linalg.svd(whitened[:, 0], full_matrices=False)
            self.inputs, core = rows.T, values.diag()[:, None]
        else:
            self.outputs, self.inputs = _principal(whitened.flatten(1)), _principal(whitened.flatten(0, 1).T)
            core = torch.einsum("oti,or->rti", whitened, self.outputs) @ self.inputs
        self.core = scale * core

    def error(self, rank: Rank) -> float:
        outputs, inputs = _pair(rank)
        return float(self.core[outputs:].square().sum() + self.core[:outputs, :, inputs:].square().sum())

    @torch.no_grad()
    def at(self, rank: Rank) -> Factored:
        """One rank is for a layer with one tap, and a pair (outputs, inputs) for any other."""
        outputs, inputs = map(min, _pair(rank), self.core.shape[::2])
        rank = outputs if isinstance(rank, int) else (outputs, inputs)
        root = torch.linalg.cholesky(self.statistics.moments)
        first = torch.linalg.solve_triangular(root, self.inputs[:, :inputs].T, upper=False, left=False)
        core = self.core[:outputs, :, :inputs].transpose(1, 2)
        last = self.outputs[:, :outputs] / self.statistics.sensitivity.sqrt()[:, None]
        parts = [torch.einsum("rqt,qi->rit", core, first), last] if isinstance(rank, int) else [first, core, last]
        with seeded():
            factored: Any = Factored(self.layer, rank)
        for piece, part in zip(factored, _balanced(parts), strict=True):
            piece.weight.copy_(part.reshape(piece.weight.shape))
        if self.layer.bias is not None:
            factored[-1].bias.copy_(self.layer.bias)
        return factored


def _pair(rank: Rank) -> tuple[int, int]:
    return (rank, rank) if isinstance(rank, int) else (rank[0], rank[1])


def _principal(matrix: Tensor) -> Tensor:
    return torch.linalg.eigh(matrix @ matrix.T).eigenvectors.flip(1)


def _balanced(parts: Sequence[Tensor]) -> list[Tensor]:
    """The same product, from factors whose weights are equally large, so that one learning rate suits them all."""
    sizes = torch.stack([part.double().square().mean().sqrt() for part in parts]).clamp(min=1e-30)
    return [part * float(sizes.log().mean().exp() / size) for part, size in zip(parts, sizes, strict=True)]


def factor(model: nn.Module, factors: Mapping[str, Factored]) -> nn.Module:
    """A model with these in the places of the named layers. It shares its other tensors."""
    factored = sharing_tensors(model)
    for name, layers in factors.items():
        factored.set_submodule(name, layers)
    return recorded("factor", model, factored)
