"""llama.cpp's grids. Each 32 weights of a row share a float16 scale, and each weight is that scale times a level."""

from dataclasses import dataclass
from functools import cached_property

import gguf
import numpy as np
import torch
from torch import Tensor

GROUP = 32


@dataclass(frozen=True)
class Grid:
    name: str
    levels: tuple[int, ...]
    """Rising. The first is the furthest from zero, so a scale takes the sign that puts the largest weight there."""
    stretches: tuple[float, ...]
    """Where a search tries that weight, as multiples of the first level. Beyond 1 it is clipped."""

    @cached_property
    def _by_half_step(self) -> Tensor:
        """The levels are whole numbers, so the nearest one changes only at multiples of a half."""
        levels = torch.tensor(self.levels, dtype=torch.float32)
        middles = torch.arange(2 * self.levels[0], 2 * self.levels[-1] + 1) / 2 + 0.25
        return levels[(middles[:, None] - levels).abs().argmin(dim=1)]

    def nearest(self, values: Tensor) -> Tensor:
        table = self._by_half_step
        places = values.sub(self.levels[0]).mul_(2).clamp_(0, len(table) - 1).int()
        return table.index_select(0, places.flatten()).view_as(values)

    def pack(self, levels: Tensor, scales: Tensor) -> Tensor:
        """Levels, rows x columns, and scales, rows x groups, as the bytes of each row."""
        groups = levels.reshape(len(levels), -1, GROUP).float().contiguous()
        parts = [scales.half().contiguous()[..., None].view(torch.uint8)]
        if len(self.levels) > 32:
            parts.append(groups.to(torch.int8).view(torch.uint8))
        else:
            codes = torch.bucketize(groups, torch.tensor(self.levels).float(), out_int32=True).to(torch.uint8)
            if len(self.levels) == 32:
                parts.append(torch.from_numpy(np.packbits((codes >> 4).numpy(), axis=-1, bitorder="little")))
            parts.append(codes[..., :16] & 15 | codes[..., 16:] << 4)
        return torch.cat(parts, dim=-1).flatten(1)


def _spread(low: float, high: float, count: int) -> tuple[float, ...]:
    return tuple(np.linspace(low, high, count).tolist())


GRIDS = {
    grid.name: grid
    for grid in (
        Grid("Q4_0", tuple(range(-8, 8)), _spread(0.88, 1.14, 12)),
        Grid(
            "IQ4_NL",
            (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
            _spread(0.82, 1.12, 8) + _spread(-0.74, -0.98, 8),
        ),
        Grid("Q5_0", tuple(range(-16, 16)), _spread(0.9, 1.08, 12)),
        Grid("Q8_0", tuple(range(-127, 128)), (1,)),
    )
}


@dataclass(frozen=True)
class Stored:
    """A tensor as a file holds it: bytes on a grid, or floats in the formats F16 and F32."""

    format: str
    data: Tensor

    def values(self, rows: slice | Tensor = slice(None)) -> Tensor:
        if self.format in ("F16", "F32"):
            return self.data[rows].float()
        return torch.from_numpy(gguf.dequantize(self.data[rows].numpy(), gguf.GGMLQuantizationType[self.format]))

    def times(self, inputs: Tensor) -> Tensor:
        """`inputs @ values.T`, without a float copy of a whole vocabulary's rows."""
        starts = range(0, len(self.data), 4096)
        return torch.cat([inputs @ self.values(slice(start, start + 4096)).T for start in starts], dim=-1)


def stored_bytes(shape: tuple[int, ...], format: str) -> int:
    """With the padding that follows it in a file."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    return int(gguf.GGUFWriter.ggml_pad(int(np.prod(shape)) // weights * size, gguf.GGUF_DEFAULT_ALIGNMENT))
