"""Lab G, solved.

The notebook compiles the kernels with Numba's decorators, and `compiling.decorate` does the same for a solved
namespace. Here they are plain Python, so that the lab can be loaded without Numba.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

if TYPE_CHECKING:
    import triton.language as tl

prange = range


def quantize_weights(weight: Tensor, group_size: int = 32) -> tuple[Tensor, Tensor]:
    groups = weight.unflatten(1, (-1, group_size))
    scales = groups.abs().amax(dim=2).clamp(min=1e-4) / 7
    levels = (groups / scales[:, :, None]).round()
    return levels.to(torch.int8), scales


def pack(levels: Tensor) -> Tensor:
    codes = (levels + 8).to(torch.uint8)
    return codes[:, :, 0::2] | (codes[:, :, 1::2] << 4)


def unpack(packed: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], dim=3).flatten(2)
    return codes.to(torch.int8) - 8


def unfused_matvec(packed: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    weight = unpack(packed) * scales[:, :, None]
    return weight.flatten(1) @ x


def float_matvec(weight: ndarray, x: ndarray) -> ndarray:
    rows, columns = weight.shape
    y = np.zeros(rows, np.float32)
    for row in range(rows):
        total = np.float32(0)
        for column in range(columns):
            total += weight[row, column] * x[column]
        y[row] = total
    return y


def fused_matvec(packed: ndarray, scales: ndarray, x: ndarray) -> ndarray:
    rows, groups, pairs = packed.shape
    y = np.zeros(rows, np.float32)
    for row in range(rows):
        for group in range(groups):
            total = np.float32(0)
            for pair in range(pairs):
                byte = np.int16(packed[row, group, pair])
                low = np.float32((byte & 15) - 8)
                high = np.float32((byte >> 4) - 8)
                total += low * x[group, 2 * pair] + high * x[group, 2 * pair + 1]
            y[row] += total * scales[row, group]
    return y


def quantize_input(x: ndarray) -> tuple[ndarray, ndarray]:
    groups, group_size = x.shape
    levels = np.zeros((groups, group_size), np.int8)
    scales = np.zeros(groups, np.float32)
    for group in range(groups):
        largest = 1e-4
        for index in range(group_size):
            largest = max(largest, abs(x[group, index]))
        scales[group] = largest / 127
        for index in range(group_size):
            levels[group, index] = round(x[group, index] / scales[group])
    return levels, scales


def integer_matvec(packed: ndarray, scales: ndarray, x_levels: ndarray, x_scales: ndarray) -> ndarray:
    rows, groups, pairs = packed.shape
    y = np.zeros(rows, np.float32)
    for row in range(rows):
        for group in range(groups):
            total = 0
            for pair in range(pairs):
                byte = np.int16(packed[row, group, pair])
                low = (byte & 15) - 8
                high = (byte >> 4) - 8
                total += low * x_levels[group, 2 * pair] + high * x_levels[group, 2 * pair + 1]
            y[row] += np.float32(total) * scales[row, group] * x_scales[group]
    return y


def to_tiles(tensor: Tensor, tile_size: int) -> Tensor:
    tiles = tensor.unflatten(0, (-1, tile_size))
    return tiles.movedim(1, -1).contiguous()


def tiled_matvec(packed: ndarray, scales: ndarray, x_levels: ndarray, x_scales: ndarray) -> ndarray:
    tiles, groups, pairs, tile_size = packed.shape
    y = np.zeros((tiles, tile_size), np.float32)
    for tile in range(tiles):
        sums = np.zeros(tile_size, np.int16)
        for group in range(groups):
            sums[:] = 0
            for pair in range(pairs):
                even = x_levels[group, 2 * pair]
                odd = x_levels[group, 2 * pair + 1]
                for row in range(tile_size):
                    byte = np.int16(packed[tile, group, pair, row])
                    sums[row] += ((byte & 15) - 8) * even + ((byte >> 4) - 8) * odd
            for row in range(tile_size):
                y[tile, row] += np.float32(sums[row]) * scales[tile, group, row] * x_scales[group]
    return y.ravel()


def threaded_matvec(packed: ndarray, scales: ndarray, x_levels: ndarray, x_scales: ndarray) -> ndarray:
    tiles, groups, pairs, tile_size = packed.shape
    y = np.zeros((tiles, tile_size), np.float32)
    for tile in prange(tiles):
        sums = np.zeros(tile_size, np.int16)
        for group in range(groups):
            sums[:] = 0
            for pair in range(pairs):
                even = x_levels[group, 2 * pair]
                odd = x_levels[group, 2 * pair + 1]
                for row in range(tile_size):
                    byte = np.int16(packed[tile, group, pair, row])
                    sums[row] += ((byte & 15) - 8) * even + ((byte >> 4) - 8) * odd
            for row in range(tile_size):
                y[tile, row] += np.float32(sums[row]) * scales[tile, group, row] * x_scales[group]
    return y.ravel()


def fast_matvec(packed: ndarray, scales: ndarray, x: ndarray) -> ndarray:
    x_levels, x_scales = quantize_input(x.reshape(-1, 32))
    return threaded_matvec(packed, scales, x_levels, x_scales)


def triton_matvec(packed: Any, scales: Any, x: Any, y: Any, GROUPS: "tl.constexpr", TILE: "tl.constexpr") -> None:
    tile = tl.program_id(0)
    rows = tl.arange(0, TILE)
    pairs = tl.arange(0, 16)
    totals = tl.zeros((16, TILE), tl.float32)
    for group in tl.range(GROUPS, loop_unroll_factor=8):
        number = tile * GROUPS + group
        byte = tl.load(packed + (number * 16 + pairs[:, None]) * TILE + rows[None, :]).to(tl.int32)
        even = tl.load(x + group * 32 + 2 * pairs)
        odd = tl.load(x + group * 32 + 2 * pairs + 1)
        products = ((byte & 15) - 8) * even[:, None] + ((byte >> 4) - 8) * odd[:, None]
        totals += products * tl.load(scales + number * TILE + rows)[None, :]
    tl.store(y + tile * TILE + rows, tl.sum(totals, axis=0))
