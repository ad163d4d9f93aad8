"""Rounding one matrix onto a grid: to the nearest level, or by GPTQ (Frantar et al., 2023)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shrinker.layers.grids import GRIDS, GROUP, Grid, Stored

DAMPING = 0.03
_ROWS = 4096  # at a time, which bounds the memory


def to_nearest(weight: Tensor, format: str) -> Stored:
    if format not in GRIDS:
        return Stored(format, weight.detach().to("cpu", torch.float16 if format == "F16" else torch.float32))
    grid, packed = GRIDS[format], []
    for rows in weight.detach().cpu().split(_ROWS):
        groups = rows.float().reshape(len(rows), -1, GROUP)
        scales = _storable(_extreme(groups, dim=2) / grid.levels[0])
        packed.append(grid.pack(grid.nearest(groups / scales), scales[..., 0]))
    return Stored(format, torch.cat(packed))


@dataclass(frozen=True)
class Feedback:
    """How each column's rounding error is passed on to the columns after it.

    The Hessian, in `order`, is `factor @ factor.T`, with an upper triangular factor. That gives the same updates as
    the paper's Cholesky factor of the inverse (Chee et al., 2023), and needs no inverse.
    """

    order: Tensor
    factor: Tensor

    @classmethod
    def of(cls, hessian: Tensor, damping: float = DAMPING) -> "Feedback":
        """The columns with the largest inputs go first, while most others can still help. Groups stay together."""
        energy = hessian.diagonal().view(-1, GROUP)
        groups = energy.sum(dim=1).argsort(descending=True)
        order = (GROUP * groups[:, None] + energy[groups].argsort(dim=1, descending=True)).flatten()
        backwards = hessian[order.flip(0)[:, None], order.flip(0)]
        # By each column's own size: the paper's share of the mean would let one outlier drown all other columns.
        backwards.diagonal().mul_(1 + damping).add_(1e-3 * energy.median() + 1e-12)
        return cls(order, torch.linalg.cholesky(backwards).flip(0, 1))


def by_gptq(weight: Tensor, feedback: Feedback, format: str) -> Stored:
    return Stored(format, torch.cat([_gptq(rows.float(), feedback, GRIDS[format]) for rows in weight.split(_ROWS)]))


def _gptq(weight: Tensor, feedback: Feedback, grid: Grid) -> Tensor:
    order, factor = feedback.order, feedback.factor
    columns = weight.T[order].contiguous()
    errors, levels = torch.empty_like(columns), torch.empty_like(columns)
    scales = torch.empty(len(columns) // GROUP, len(weight))
    for start in range(0, len(columns), GROUP):
        group = slice(start, start + GROUP)
        owed, own = factor[:start, group].T @ errors[:start], factor[group, group]
        wanted = columns[group] + torch.linalg.solve_triangular(own.T, owed, upper=False)
        chosen, scale = _best_scale(wanted, own, grid)
        levels[order[group]], scales[order[start] // GROUP] = chosen, scale
        errors[group] = columns[group] - chosen * scale
    return grid.pack(levels.T, scales.T)


def _best_scale(wanted: Tensor, factor: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Rounds one group, 32 x rows, with each of several scales, and keeps for each row the one that ends best."""
    scales = _storable(_extreme(wanted, dim=0) / (grid.levels[0] * torch.tensor(grid.stretches)[:, None]))
    exact = (wanted[:, None] / scales).flatten(1)
    errors, shares = torch.empty_like(exact), (factor / factor.diagonal()).T.contiguous()
    for column in range(GROUP):
        aim = torch.addmv(exact[column], errors[:column].T, shares[column, :column])
        torch.sub(exact[column], grid.nearest(aim), out=errors[column])
    best = ((factor.T @ errors).square_().sum(dim=0).view_as(scales) * scales.square()).argmin(dim=0)
    places = best * len(best) + torch.arange(len(best))
    return (exact[:, places] - errors[:, places]).round_(), scales.flatten()[places]


def _extreme(values: Tensor, dim: int) -> Tensor:
    low, high = values.amin(dim, keepdim=True), values.amax(dim, keepdim=True)
    return torch.where(high > -low, high, low)


def _storable(scales: Tensor) -> Tensor:
    """As float16 will hold them, and never zero."""
    return scales.abs().clamp(2**-24, 65504).copysign(scales).half().float()
