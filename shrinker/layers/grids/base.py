"""What rounding needs to know of a format, and the tools for packing its bits."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

CHUNK_ROWS = 4096
"""Large matrices are processed so many rows at a time, so that no float32 copy of a whole embedding is made."""

_SMALLEST_FLOAT16 = 2**-24
_LARGEST_FLOAT16 = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Rounded:
    """Some rows on a grid. A weight is its group's scale times its level, less the group's offset."""

    levels: Tensor
    """Rows x columns."""
    scales: Tensor
    """Rows x groups, like the offsets."""
    offsets: Tensor
    units: Tensor
    """These rows of `Grid.units`."""


class Grid(ABC):
    """A quantized format. Each `group_size` weights of a row share a scale."""

    name: str
    group_size: int
    row_multiple: int
    """A row's length must be a multiple of this."""

    def units(self, weight: Tensor) -> Tensor:
        """Return the numbers that are fixed before any group is rounded, as rows x groups x numbers.

        A format with two levels of scales stores a group's scale as a multiple of such a unit. Others have none.
        """
        return torch.empty(len(weight), weight.shape[1] // self.group_size, 0)

    @abstractmethod
    def candidates(self, groups: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scales and offsets worth trying, as candidates x groups, exactly as a file can hold them.

        `groups` is weights x groups, and `units` is numbers x groups. No scale is zero.
        """

    def plain_candidates(self, groups: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """Return the candidates for rounding without calibration."""
        return self.candidates(groups, units)

    @abstractmethod
    def nearest(self, values: Tensor) -> Tensor:
        """Return the level that is nearest to each value."""

    def plain_nearest(self, values: Tensor) -> Tensor:
        """Return the levels for rounding without calibration, where a value can lie exactly between two."""
        return self.nearest(values)

    @abstractmethod
    def pack(self, rounded: Rounded) -> Tensor:
        """Return the bytes of each row. All tensors are on the CPU."""

    @abstractmethod
    def decode(self, data: Tensor) -> Tensor:
        """Return the float32 values of rows that `pack` has made."""


def nearest_integer_level(values: Tensor, levels: tuple[int, ...]) -> Tensor:
    """Return the nearest of the ascending `levels` for each value."""
    if len(levels) == levels[-1] - levels[0] + 1:
        return values.round().clamp_(levels[0], levels[-1])
    table = _level_by_half_step(levels, values.device)
    half_steps = values.sub(levels[0]).mul_(2).clamp_(0, len(table) - 1).int()
    return table.index_select(0, half_steps.flatten()).view_as(values)


@cache
def _level_by_half_step(levels: tuple[int, ...], device: torch.device) -> Tensor:
    """Return a look-up table. The levels are integers, so the nearest one changes only at multiples of a half."""
    values = torch.tensor(levels, dtype=torch.float32)
    interval_centres = torch.arange(2 * levels[0], 2 * levels[-1] + 1) / 2 + 0.25
    return values[(interval_centres[:, None] - values).abs().argmin(dim=1)].to(device)


def signed_absmax(values: Tensor, dim: int) -> Tensor:
    """Return the value that is furthest from zero along `dim`, with its sign."""
    low = values.amin(dim)
    high = values.amax(dim)
    return torch.where(high > -low, high, low)


def as_float16(scales: Tensor) -> Tensor:
    """Return the scales as a file will hold them: rounded to float16, and never zero."""
    return scales.abs().clamp(_SMALLEST_FLOAT16, _LARGEST_FLOAT16).copysign(scales).half().float()


def bytes_of(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the bytes of each value in `dtype`, along a new last axis."""
    return values.to(dtype).unsqueeze(-1).view(torch.uint8)


def interleave(codes: Tensor, bits: int, stride: int) -> Tensor:
    """Pack the lowest `bits` of each code. A byte holds codes that are `stride` apart on the last axis."""
    fields = (codes & (2**bits - 1)).unflatten(-1, (-1, 8 // bits, stride))
    packed = fields[..., 0, :].clone()
    for place in range(1, 8 // bits):
        packed |= fields[..., place, :] << (place * bits)
    return packed.flatten(-2)


def evenly_spaced(first: float, last: float, count: int) -> tuple[float, ...]:
    return tuple(np.linspace(first, last, count).tolist())
