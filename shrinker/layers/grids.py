"""llama.cpp's block formats. Each 32 weights of a row share a float16 scale, and a weight is that times a level."""

import math
from dataclasses import dataclass
from functools import cached_property

import gguf
import numpy as np
import torch
from torch import Tensor

GROUP_SIZE = 32
CHUNK_ROWS = 4096
"""Large matrices are processed so many rows at a time, so that no float32 copy of a whole embedding is made."""

_FIVE_BIT_LEVELS = 2**5


@dataclass(frozen=True)
class Grid:
    """The levels of one quantized format."""

    levels: tuple[int, ...]
    """Ascending. The first is the furthest from zero, so a scale takes the sign that puts the largest weight there."""
    clip_ratios: tuple[float, ...]
    """Where GPTQ tries to put a group's largest weight, as multiples of the first level. Above 1 it is clipped."""

    @cached_property
    def _level_by_half_step(self) -> Tensor:
        """A look-up table. The levels are integers, so the nearest one changes only at multiples of a half."""
        levels = torch.tensor(self.levels, dtype=torch.float32)
        interval_starts = torch.arange(2 * self.levels[0], 2 * self.levels[-1] + 1) / 2
        interval_centres = interval_starts + 0.25
        return levels[(interval_centres[:, None] - levels).abs().argmin(dim=1)]

    def nearest(self, values: Tensor) -> Tensor:
        """Return the level that is nearest to each value."""
        table = self._level_by_half_step
        half_steps = values.sub(self.levels[0]).mul_(2).clamp_(0, len(table) - 1).int()
        return table.index_select(0, half_steps.flatten()).view_as(values)

    def pack(self, levels: Tensor, scales: Tensor) -> Tensor:
        """Return the bytes of each row, from levels (rows x columns) and scales (rows x groups)."""
        groups = levels.reshape(len(levels), -1, GROUP_SIZE).float().contiguous()
        fields = [scales.half().contiguous()[..., None].view(torch.uint8)]
        if len(self.levels) > _FIVE_BIT_LEVELS:  # eight bits: the levels themselves
            fields.append(groups.to(torch.int8).view(torch.uint8))
        else:
            codes = torch.bucketize(groups, torch.tensor(self.levels).float(), out_int32=True).to(torch.uint8)
            if len(self.levels) == _FIVE_BIT_LEVELS:
                fifth_bits = np.packbits((codes >> 4).numpy(), axis=-1, bitorder="little")
                fields.append(torch.from_numpy(fifth_bits))
            low_nibbles, high_nibbles = (codes & 0x0F).chunk(2, dim=-1)
            fields.append(low_nibbles | high_nibbles << 4)
        return torch.cat(fields, dim=-1).flatten(1)


def _linspace(first: float, last: float, count: int) -> tuple[float, ...]:
    return tuple(np.linspace(first, last, count).tolist())


GRIDS = {
    "Q4_0": Grid(tuple(range(-8, 8)), _linspace(0.88, 1.14, 12)),
    "IQ4_NL": Grid(
        (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
        _linspace(0.82, 1.12, 8) + _linspace(-0.74, -0.98, 8),  # the grid is asymmetric, so both signs are tried
    ),
    "Q5_0": Grid(tuple(range(-16, 16)), _linspace(0.9, 1.08, 12)),
    "Q8_0": Grid(tuple(range(-127, 128)), (1,)),
}


@dataclass(frozen=True)
class EncodedTensor:
    """A tensor as a GGUF file holds it: the packed bytes of a grid, or floats in the formats F16 and F32."""

    format: str
    data: Tensor

    def decode(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Return the values of these rows in float32."""
        if self.format in ("F16", "F32"):
            return self.data[rows].float()
        return torch.from_numpy(gguf.dequantize(self.data[rows].numpy(), gguf.GGMLQuantizationType[self.format]))

    def linear(self, inputs: Tensor) -> Tensor:
        """Return the output of a linear layer with this weight, decoding a few rows at a time."""
        outputs = []
        for start in range(0, len(self.data), CHUNK_ROWS):
            outputs.append(inputs @ self.decode(slice(start, start + CHUNK_ROWS)).T)
        return torch.cat(outputs, dim=-1)


def stored_bytes(shape: tuple[int, ...], format: str) -> int:
    """Return the size of a tensor in a GGUF file, with the padding that follows it."""
    group_size, group_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    unpadded = math.prod(shape) // group_size * group_bytes
    return int(gguf.GGUFWriter.ggml_pad(unpadded, gguf.GGUF_DEFAULT_ALIGNMENT))
