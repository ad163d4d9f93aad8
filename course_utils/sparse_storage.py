"""Tensors stored as one bit for each position, and the values that are not zero."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor


def pack(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Where the non-zero values are, eight positions to a byte, and the values."""
    flat = tensor.detach().cpu().flatten()
    return torch.from_numpy(np.packbits((flat != 0).numpy())), flat[flat != 0]


def unpack(bits: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the tensor of this `shape` that `pack` was given."""
    kept = torch.from_numpy(np.unpackbits(bits.numpy(), count=math.prod(shape))).bool()
    return torch.zeros(len(kept), dtype=values.dtype).masked_scatter(kept, values).view(*shape)


def pack_all(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
    """Pack each weight tensor that becomes smaller by it. Return all tensors, and the packed ones' shapes."""
    stored = dict(tensors)
    shapes = {}
    for name, tensor in tensors.items():
        bits, values = pack(tensor)
        if tensor.ndim > 1 and bits.nbytes + values.nbytes < tensor.nbytes:
            shapes[name] = list(stored.pop(name).shape)
            stored |= {f"{name}/bits": bits, f"{name}/values": values}
    return stored, shapes


def unpack_all(stored: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    """Return the tensors that `pack_all` was given."""
    tensors = dict(stored)
    for name, shape in shapes.items():
        tensors[name] = unpack(tensors.pop(f"{name}/bits"), tensors.pop(f"{name}/values"), shape)
    return tensors
