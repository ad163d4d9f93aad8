"""Lesson 13's exercises."""

import math

import torch
from torch import Tensor

from course_kit.exercises.checking import Exercise
from shrinker.layers.number_formats import E2M1


def bits_per_value(row_length: int, block: int, scale_bits: int) -> float:
    blocks = math.ceil(row_length / block)
    return blocks * (4 * block + scale_bits) / row_length


def unpack_e2m1(packed: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten().long()
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7]
    return torch.where(codes >= 8, -sizes, sizes)


def four_or_six(block: Tensor) -> int:
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def error(top: int) -> float:
        scale = block.abs().max() / top
        return (block.abs()[:, None] - scale * grid).square().amin(dim=1).sum().item()

    return min((6, 4), key=error)


def _error_in_steps(block: Tensor) -> int:
    """Compute `four_or_six` with errors in units of the grid, and not of the block."""

    def error(top: int) -> float:
        return (top * block.abs()[:, None] / block.abs().max() - torch.tensor(E2M1)).square().amin(dim=1).sum().item()

    return min((6, 4), key=error)


def searched_blocks(blocks: Tensor, grid: Tensor, shares: list[float]) -> Tensor:
    best, least = blocks, torch.full((len(blocks), 1), torch.inf)
    for share in shares:
        scale = (share * blocks.abs().amax(dim=1, keepdim=True) / grid[-1]).clamp(min=1e-12)
        nearest = torch.bucketize(blocks.abs() / scale, (grid[:-1] + grid[1:]) / 2)
        rounded = blocks.sign() * grid[nearest] * scale
        error = (rounded - blocks).square().sum(dim=1, keepdim=True)
        best, least = torch.where(error < least, rounded, best), least.minimum(error)
    return best


def _blocks() -> Tensor:
    return torch.randn(24, 8, generator=torch.Generator().manual_seed(1)) * torch.arange(24.0)[:, None] / 4


def _one_share_for_all(blocks: Tensor, grid: Tensor, shares: list[float]) -> Tensor:
    return min((searched_blocks(blocks, grid, [share]) for share in shares), key=lambda x: float((x - blocks).norm()))


EXERCISES = (
    Exercise(
        searched_blocks,
        cases=lambda: [
            (_blocks(), torch.tensor(E2M1), [1.0, 0.9, 0.8]),
            (_blocks(), torch.arange(4.0), [0.7, 1.0, 0.85]),
        ],
        hint="Loop over `shares`, and round all blocks with `snap`. torch.where keeps the best rows so far.",
        mistakes={
            "The first block is all zeros, and dividing by its scale gives NaN. Keep a floor under the scales.": (
                lambda blocks, *rest: searched_blocks(blocks, *rest) * blocks.any(dim=1, keepdim=True).pow(-1.0)
            ),
            "Each block chooses its own value of `shares`.": _one_share_for_all,
            "That is the last of `shares`. Keep the best.": lambda x, grid, shares: searched_blocks(
                x, grid, shares[-1:]
            ),
            "The signs were lost.": lambda *given: searched_blocks(*given).abs(),
        },
        is_strict=True,
        observe=lambda rounded, *_: rounded.nan_to_num(1e6) if isinstance(rounded, Tensor) else rounded,
    ),
    Exercise(
        bits_per_value,
        cases=lambda: [(576, 16, 8), (27, 16, 8), (144, 32, 8), (64, 32, 16)],
        hint="Count whole blocks with math.ceil. Each stores a scale and 4 * block bits, padding included.",
        mistakes={
            "A last, partly filled block is stored whole.": lambda n, block, bits: 4 + bits / block,
            "The padding's elements are stored too.": lambda n, block, bits: 4 + math.ceil(n / block) * bits / n,
            "Each block also stores its scale.": lambda n, block, bits: bits_per_value(n, block, 0),
        },
    ),
    Exercise(
        unpack_e2m1,
        cases=lambda: [(torch.tensor(values, dtype=torch.uint8),) for values in ([0x21, 0xF7], [0x9C, 0x05, 0x6B])],
        hint="`packed & 15` is the first code and `packed >> 4` the second. In a code, 8 is the sign and & 7 the size.",
        mistakes={
            "The first value is in the low half of the byte.": lambda packed: unpack_e2m1(packed >> 4 | packed << 4),
            "A code of 8 or more is negative.": lambda packed: unpack_e2m1(packed).abs(),
            "The two halves of each byte are neighbours: stack them, then flatten.": (
                lambda packed: unpack_e2m1(packed).view(-1, 2).T.flatten()
            ),
        },
    ),
    Exercise(
        four_or_six,
        cases=lambda: [(block,) for block in torch.randn(24, 16, generator=torch.Generator().manual_seed(0))],
        hint="For top = 6 and 4: scale = largest size / top. Round each size to the nearest of scale * grid. Compare.",
        mistakes={
            "Compare the errors in the block's own units: multiply by the scale again.": _error_in_steps,
            "That is the one with the larger error.": lambda block: 10 - four_or_six(block),
        },
    ),
)
