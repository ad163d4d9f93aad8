"""The quantized formats that a language model's matrices are rounded to, and a tensor in one of them."""

import math
from dataclasses import dataclass

import gguf
import torch
from torch import Tensor

from shrinker.layers.grids.base import CHUNK_ROWS, Grid
from shrinker.layers.grids.compressed import COMPRESSED_GRIDS
from shrinker.layers.grids.ggml import FLOAT16_SCALES, dequantize, round_inputs
from shrinker.layers.grids.k_types import K_TYPES

GGUF_GRIDS: dict[str, Grid] = {grid.name: grid for grid in (*FLOAT16_SCALES, *K_TYPES)}
GRIDS: dict[str, Grid] = {**GGUF_GRIDS, **COMPRESSED_GRIDS}
FLOAT_FORMATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
_MOST_LOGITS = 2**24


@dataclass(frozen=True)
class EncodedTensor:
    """A tensor on the CPU, as a file holds it: each row's packed bytes on a grid, or floats."""

    format: str
    data: Tensor

    def decode(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Return the values of these rows in float32."""
        if self.format in FLOAT_FORMATS:
            return self.data[rows].float()
        if self.format in GRIDS:
            return GRIDS[self.format].decode(self.data[rows])
        return dequantize(self.data[rows], self.format)  # of a file that another program has written

    def linear(self, inputs: Tensor) -> Tensor:
        """Return the output of a linear layer with this weight, decoding a few rows at a time.

        A quantized format of llama.cpp rounds the inputs too, as it does there.
        """
        if self.format not in FLOAT_FORMATS and self.format not in COMPRESSED_GRIDS:
            inputs = round_inputs(inputs, self.format)
        outputs = []
        for start in range(0, len(self.data), CHUNK_ROWS):
            outputs.append(inputs @ self.decode(slice(start, start + CHUNK_ROWS)).to(inputs.device).T)
        return torch.cat(outputs, dim=-1)


def stored_bytes(shape: tuple[int, ...], format: str) -> int:
    """Return the size of a tensor in a GGUF file, with the padding that follows it."""
    group_size, group_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    unpadded = math.prod(shape) // group_size * group_bytes
    return int(gguf.GGUFWriter.ggml_pad(unpadded, gguf.GGUF_DEFAULT_ALIGNMENT))


def positions_at_once(vocabulary_size: int) -> int:
    """Return for how many positions to hold logits. Fewer take less memory, but decode the head more often."""
    return max(1, _MOST_LOGITS // vocabulary_size)
