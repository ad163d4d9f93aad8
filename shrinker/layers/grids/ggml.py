"""llama.cpp's formats in which each 32 weights of a row share a float16 scale."""

from dataclasses import dataclass

import gguf
import torch
from torch import Tensor

from shrinker.layers.grids.base import (
    Grid,
    Rounded,
    as_float16,
    bytes_of,
    evenly_spaced,
    interleave,
    nearest_integer_level,
    signed_absmax,
)

GROUP_SIZE = 32
NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
NONLINEAR_CLIP_RATIOS = evenly_spaced(0.82, 1.12, 8) + evenly_spaced(-0.74, -0.98, 8)
_LARGEST_INT8 = 127
_SMALLEST_RANGE = 1e-30
_TIE_BREAK = 2**-16  # of a step


def dequantize(data: Tensor, format: str) -> Tensor:
    """Return the float32 values of rows in any format that the gguf package knows."""
    return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[format]))


def round_inputs(inputs: Tensor, format: str) -> Tensor:
    """Return a layer's input as llama.cpp multiplies it with a quantized weight on a CPU.

    It is rounded to int8, with one scale for each 32 values, or for each 256 if the weight has super-blocks.
    """
    group_size, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    groups = inputs.unflatten(-1, (-1, group_size))
    scales = groups.abs().amax(dim=-1, keepdim=True).clamp(min=_SMALLEST_RANGE) / _LARGEST_INT8
    return (groups / scales).round_().mul_(scales).flatten(-2)


@dataclass(frozen=True)
class GgmlGrid(Grid):
    """A format of llama.cpp. Its levels are integers, and the gguf package decodes it."""

    name: str
    levels: tuple[int, ...]
    """Ascending."""

    def nearest(self, values: Tensor) -> Tensor:
        return nearest_integer_level(values, self.levels)

    def decode(self, data: Tensor) -> Tensor:
        return dequantize(data, self.name)

    def codes(self, levels: Tensor) -> Tensor:
        """Return each level's place in the list, as rows x blocks x weights. A block is stored in one piece."""
        code_by_level = torch.zeros(self.levels[-1] - self.levels[0] + 1, dtype=torch.uint8)
        code_by_level[torch.tensor(self.levels) - self.levels[0]] = torch.arange(len(self.levels), dtype=torch.uint8)
        codes = code_by_level.index_select(0, (levels - self.levels[0]).int().flatten())
        return codes.view(len(levels), -1, self.row_multiple)


@dataclass(frozen=True)
class Float16Scales(GgmlGrid):
    """The first level is the furthest from zero, so a scale takes the sign that puts the largest weight there."""

    clip_ratios: tuple[float, ...]
    """Where GPTQ tries to put a group's largest weight, as multiples of the first level. Above 1 it is clipped, and
    below 0 it goes to the other end."""

    group_size = GROUP_SIZE
    row_multiple = GROUP_SIZE

    def candidates(self, groups: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        return self._scales(groups, self.clip_ratios)

    def plain_candidates(self, groups: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        return self._scales(groups, (1,))

    def plain_nearest(self, values: Tensor) -> Tensor:
        # Weights in bfloat16 often lie exactly between two levels. For Q4_0 and Q5_0, llama.cpp takes the upper one.
        return self.nearest(values + _TIE_BREAK)

    def _scales(self, groups: Tensor, clip_ratios: tuple[float, ...]) -> tuple[Tensor, Tensor]:
        ratios = groups.new_tensor(clip_ratios)[:, None]
        scales = as_float16(signed_absmax(groups, dim=0) / (self.levels[0] * ratios))
        return scales, torch.zeros_like(scales)

    def pack(self, rounded: Rounded) -> Tensor:
        fields = [bytes_of(rounded.scales, torch.float16)]
        if self.name == "Q8_0":
            fields.append(bytes_of(rounded.levels, torch.int8).view(len(rounded.levels), -1, GROUP_SIZE))
        else:
            codes = self.codes(rounded.levels)
            if self.name == "Q5_0":
                fields.append(interleave(codes >> 4, bits=1, stride=1))
            fields.append(interleave(codes, bits=4, stride=16))
        return torch.cat(fields, dim=-1).flatten(1)


FLOAT16_SCALES = (
    Float16Scales("Q4_0", tuple(range(-8, 8)), evenly_spaced(0.88, 1.14, 12)),
    Float16Scales("IQ4_NL", NONLINEAR_LEVELS, NONLINEAR_CLIP_RATIOS),
    Float16Scales("Q5_0", tuple(range(-16, 16)), evenly_spaced(0.9, 1.08, 12)),
    Float16Scales("Q8_0", tuple(range(-127, 128)), (1,)),
)
