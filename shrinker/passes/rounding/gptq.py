"""Rounding one matrix onto a grid: to the nearest level, or by GPTQ (Frantar et al., 2023)."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shrinker.layers.grids import CHUNK_ROWS, FLOAT_FORMATS, GRIDS, EncodedTensor
from shrinker.layers.grids.base import Grid, Rounded
from shrinker.passes.linear_algebra import cholesky

DAMPING = 0.03
_DIAGONAL_FLOOR = 1e-3  # of the median of the diagonal. It keeps columns whose input is always zero invertible
_PLAIN_CHUNK_WEIGHTS = 2**17  # are rounded at a time, so that trying each scale reads them from the cache
_LAZY_COLUMNS = 128  # receive the errors of all earlier columns in one product


def round_to_nearest(weight: Tensor, format: str) -> EncodedTensor:
    """Round each weight on its own. If the format offers several scales, a group gets the one of the least error."""
    if format in FLOAT_FORMATS:
        return EncodedTensor(format, weight.detach().to("cpu", FLOAT_FORMATS[format]))
    grid = GRIDS[format]
    chunk_rows = max(1, _PLAIN_CHUNK_WEIGHTS // weight.shape[1])
    return _encode(weight.detach().cpu(), grid, chunk_rows, lambda rows, units: _round_plainly(rows, units, grid))


def _encode(
    weight: Tensor, grid: Grid, chunk_rows: int, round_rows: Callable[[Tensor, Tensor], Rounded]
) -> EncodedTensor:
    """Round and pack a matrix, a few rows at a time."""
    packed = []
    for rows, units in zip(weight.split(chunk_rows), grid.units(weight).cpu().split(chunk_rows), strict=True):
        packed.append(grid.pack(round_rows(rows.float(), units)))
    return EncodedTensor(grid.name, torch.cat(packed))


def _round_plainly(rows: Tensor, units: Tensor, grid: Grid) -> Rounded:
    groups = rows.reshape(-1, grid.group_size).T.contiguous()
    scales, offsets = _least_plain_error(groups, *grid.plain_candidates(groups, units.flatten(0, 1).T), grid)
    levels = grid.plain_nearest((groups + offsets) / scales)
    return Rounded(levels.T.reshape(rows.shape), scales.view(len(rows), -1), offsets.view(len(rows), -1), units)


def _least_plain_error(
    groups: Tensor, scales: Tensor, offsets: Tensor, grid: Grid, importance: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each group's candidate with which rounding to the nearest level errs least. Groups are columns."""
    if len(scales) == 1:
        return scales, offsets
    errors = torch.empty_like(scales)
    for index in range(len(scales)):
        unrounded = (groups + offsets[index]).div_(scales[index])
        squares = grid.nearest(unrounded).sub_(unrounded).square_()
        errors[index] = (squares if importance is None else squares.mul_(importance[:, None])).sum(dim=0)
    best = (errors * scales.square()).min(dim=0, keepdim=True).indices
    return scales.gather(0, best), offsets.gather(0, best)


@dataclass(frozen=True)
class HessianFactor:
    """The Cholesky factor of a layer's Hessian, by which GPTQ passes a column's error on to the later columns.

    The Hessian, in `order`, is `upper @ upper.T`. That gives the same updates as the paper's Cholesky factor of the
    inverse (Chee et al., 2023), and needs no inverse.
    """

    order: Tensor
    """The columns, in the order in which they are rounded."""
    upper: Tensor

    @classmethod
    def of(cls, hessian: Tensor, formats: Collection[str], damping: float = DAMPING) -> "HessianFactor":
        """Order, damp and factor a Hessian, for rounding to any of `formats`."""
        group_sizes = {GRIDS[format].group_size for format in formats if format in GRIDS}
        order = _activation_order(hessian.diagonal().cpu(), group_sizes).to(hessian.device)
        # The lower Cholesky factor of the reversed matrix, reversed again, is the upper factor that is needed.
        backwards = order.flip(0)
        damped = hessian[backwards[:, None], backwards]
        # Each column is damped by its own size. With the paper's fraction of the mean, one outlier would damp all.
        damped.diagonal().mul_(1 + damping).add_(_DIAGONAL_FLOOR * hessian.diagonal().median() + 1e-12)
        return cls(order, cholesky(damped).flip(0, 1))

    def solve(self, rows: Tensor) -> Tensor:
        """Return `rows` times the inverse of the damped Hessian."""
        halfway = torch.linalg.solve_triangular(self.upper, rows.T[self.order], upper=True)
        solution = torch.linalg.solve_triangular(self.upper.T, halfway, upper=False)
        return solution[self.order.argsort()].T


def _activation_order(diagonal: Tensor, group_sizes: Collection[int]) -> Tensor:
    """Return the columns with the largest inputs first, while most others can still compensate for them.

    The columns of a group stay together, because they share a scale.
    """
    order = torch.arange(len(diagonal))
    outer_size = len(diagonal)
    for size in sorted({*group_sizes, 1}, reverse=True):
        groups = order.view(-1, outer_size // size, size)
        ranking = diagonal[groups].sum(dim=2).argsort(dim=1, descending=True)
        order = groups.take_along_dim(ranking[..., None], dim=1).flatten()
        outer_size = size
    return order


def round_by_gptq(weight: Tensor, factor: HessianFactor, format: str, is_quick: bool = False) -> EncodedTensor:
    """Round the columns one after another, each compensating for the errors of those before it.

    Each group is rounded with every scale that the grid offers. With `is_quick`, only with the best for plain rounding.
    """
    grid = GRIDS[format]
    return _encode(weight.detach(), grid, CHUNK_ROWS, partial(_round_rows, factor=factor, grid=grid, is_quick=is_quick))


def _round_rows(weight: Tensor, units: Tensor, factor: HessianFactor, grid: Grid, is_quick: bool) -> Rounded:
    """Round some rows on the factor's device. All tensors here are transposed, and in the factor's order."""
    upper = factor.upper
    size = grid.group_size
    group_order = factor.order[::size] // size
    columns = weight.to(upper.device).T[factor.order].contiguous()
    group_units = units.to(upper.device).permute(1, 2, 0)[group_order]
    errors = torch.empty_like(columns)
    levels = torch.empty_like(columns)
    scales = columns.new_empty(len(group_order), len(weight))
    offsets = torch.empty_like(scales)
    identity = torch.eye(size, device=upper.device)
    for first in range(0, len(columns), _LAZY_COLUMNS):
        distant_errors = upper[:first, first : first + _LAZY_COLUMNS].T @ errors[:first]
        for start, from_afar in zip(range(first, len(columns), size), distant_errors.split(size), strict=False):
            index = start // size
            group = slice(start, start + size)
            earlier_errors = torch.addmm(from_afar, upper[first:start, group].T, errors[first:start])
            group_upper = upper[group, group].contiguous()
            inverse = torch.linalg.solve_triangular(group_upper.T, identity, upper=False)
            compensated = torch.addmm(columns[group], inverse, earlier_errors)
            candidates = grid.candidates(compensated, group_units[index])  # candidates x rows
            if is_quick:
                candidates = _least_plain_error(compensated, *candidates, grid, group_upper.diagonal().square())
            levels[group], scales[index], offsets[index] = _round_group(compensated, *candidates, group_upper, grid)
            errors[group] = columns[group] - (levels[group] * scales[index] - offsets[index])
    by_group = group_order.argsort()
    return Rounded(levels[factor.order.argsort()].T.cpu(), scales[by_group].T.cpu(), offsets[by_group].T.cpu(), units)


def _round_group(
    weights: Tensor, scales: Tensor, offsets: Tensor, upper: Tensor, grid: Grid
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the levels, scale and offset of one group in each row. It gets the candidate of the least output error."""
    unrounded = (weights[:, None] + offsets).div_(scales).flatten(1)  # weights x (candidates * rows), in levels
    errors = torch.empty_like(unrounded)
    compensation = (upper / upper.diagonal()).T.contiguous()
    for column in range(len(weights)):
        compensated = torch.addmv(unrounded[column], errors[:column].T, compensation[column, :column])
        torch.sub(unrounded[column], grid.nearest(compensated), out=errors[column])
    output_errors = (upper.T @ errors).square_().sum(dim=0).view_as(scales) * scales.square()
    rows = weights.shape[1]
    best = output_errors.min(dim=0).indices * rows + torch.arange(rows, device=weights.device)
    levels = grid.nearest(unrounded[:, best] - errors[:, best])
    return levels, scales.flatten()[best], offsets.flatten()[best]
