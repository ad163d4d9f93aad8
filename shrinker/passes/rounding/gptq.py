"""Rounding one matrix onto a grid: to the nearest level, or by GPTQ (Frantar et al., 2023)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shrinker.layers.grids import CHUNK_ROWS, GRIDS, GROUP_SIZE, EncodedTensor, Grid

DAMPING = 0.03
_DIAGONAL_FLOOR = 1e-3  # of the median of the diagonal. It keeps columns whose input is always zero invertible
_SMALLEST_FLOAT16 = 2**-24
_LARGEST_FLOAT16 = torch.finfo(torch.float16).max


def round_to_nearest(weight: Tensor, format: str) -> EncodedTensor:
    """Round each weight on its own. A group's scale puts its largest weight on the grid's first level."""
    if format not in GRIDS:
        dtype = torch.float16 if format == "F16" else torch.float32
        return EncodedTensor(format, weight.detach().to("cpu", dtype))
    grid = GRIDS[format]
    packed = []
    for rows in weight.detach().cpu().split(CHUNK_ROWS):
        groups = rows.float().reshape(len(rows), -1, GROUP_SIZE)
        scales = _as_float16_scales(_signed_absmax(groups, dim=2) / grid.levels[0])
        packed.append(grid.pack(grid.nearest(groups / scales), scales[..., 0]))
    return EncodedTensor(format, torch.cat(packed))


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
    def of(cls, hessian: Tensor, damping: float = DAMPING) -> "HessianFactor":
        """Order, damp and factor a Hessian.

        The columns with the largest inputs go first (activation order), while most others can still compensate.
        The columns of a group stay together, because they share a scale.
        """
        diagonal = hessian.diagonal().view(-1, GROUP_SIZE)
        group_order = diagonal.sum(dim=1).argsort(descending=True)
        order_in_groups = diagonal[group_order].argsort(dim=1, descending=True)
        order = (GROUP_SIZE * group_order[:, None] + order_in_groups).flatten()
        # The lower Cholesky factor of the reversed matrix, reversed again, is the upper factor that is needed.
        backwards = order.flip(0)
        damped = hessian[backwards[:, None], backwards]
        # Each column is damped by its own size. With the paper's fraction of the mean, one outlier would damp all.
        damped.diagonal().mul_(1 + damping).add_(_DIAGONAL_FLOOR * diagonal.median() + 1e-12)
        return cls(order, torch.linalg.cholesky(damped).flip(0, 1))


def round_by_gptq(weight: Tensor, factor: HessianFactor, format: str) -> EncodedTensor:
    """Round the columns one after another, each compensating for the errors of those before it."""
    packed = [_round_rows(rows.float(), factor, GRIDS[format]) for rows in weight.split(CHUNK_ROWS)]
    return EncodedTensor(format, torch.cat(packed))


def _round_rows(weight: Tensor, factor: HessianFactor, grid: Grid) -> Tensor:
    """Return the packed bytes of some rows. All tensors here are transposed: columns x rows."""
    columns = weight.T[factor.order].contiguous()
    errors = torch.empty_like(columns)
    levels = torch.empty_like(columns)  # unlike the two above, in the matrix's own order
    scales = torch.empty(len(columns) // GROUP_SIZE, len(weight))
    for start in range(0, len(columns), GROUP_SIZE):
        group = slice(start, start + GROUP_SIZE)
        group_factor = factor.upper[group, group]
        earlier_errors = factor.upper[:start, group].T @ errors[:start]
        compensated = columns[group] + torch.linalg.solve_triangular(group_factor.T, earlier_errors, upper=False)
        group_levels, group_scales = _round_group(compensated, group_factor, grid)
        levels[factor.order[group]] = group_levels
        scales[factor.order[start] // GROUP_SIZE] = group_scales
        errors[group] = columns[group] - group_levels * group_scales
    return grid.pack(levels.T, scales.T)


def _round_group(weights: Tensor, upper: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Return the levels and scales of one group, 32 x rows. Each row gets the clip ratio of the least output error."""
    clip_ratios = torch.tensor(grid.clip_ratios)[:, None]
    scales = _as_float16_scales(_signed_absmax(weights, dim=0) / (grid.levels[0] * clip_ratios))  # ratios x rows
    unrounded = (weights[:, None] / scales).flatten(1)  # 32 x (ratios * rows), in levels
    errors = torch.empty_like(unrounded)
    compensation = (upper / upper.diagonal()).T.contiguous()
    for column in range(GROUP_SIZE):
        compensated = torch.addmv(unrounded[column], errors[:column].T, compensation[column, :column])
        torch.sub(unrounded[column], grid.nearest(compensated), out=errors[column])
    output_errors = (upper.T @ errors).square_().sum(dim=0).view_as(scales) * scales.square()
    rows = weights.shape[1]
    best = output_errors.argmin(dim=0) * rows + torch.arange(rows)
    levels = (unrounded[:, best] - errors[:, best]).round_()
    return levels, scales.flatten()[best]


def _signed_absmax(values: Tensor, dim: int) -> Tensor:
    """Return the value that is furthest from zero along `dim`, with its sign."""
    low = values.amin(dim, keepdim=True)
    high = values.amax(dim, keepdim=True)
    return torch.where(high > -low, high, low)


def _as_float16_scales(scales: Tensor) -> Tensor:
    """Return the scales as the file will hold them: rounded to float16, and never zero."""
    return scales.abs().clamp(_SMALLEST_FLOAT16, _LARGEST_FLOAT16).copysign(scales).half().float()
