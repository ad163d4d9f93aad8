"""Low-bit number formats. A value is a small element times a scale, which a block of neighbours shares.

int8   integers to ±127, and a float32 scale for each row
int4   integers to ±7, and a float16 scale for every 32
mxfp4  E2M1 floats, and a power of two for every 32
nvfp4  E2M1 floats, an E4M3 float for every 16, and one float32 for the tensor

Blocks run along the last axis, which is padded with zeros to a whole number of them.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shrinker.core import CourseError

FORMATS = ("int8", "int4", "mxfp4", "nvfp4")
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by code. Adding 8 to a code makes it negative
E4M3_SMALLEST, E4M3_LARGEST = 2.0**-9, 448.0
_BLOCK = {"int4": 32, "mxfp4": 32, "nvfp4": 16}
_LARGEST = {"int8": 127.0, "int4": 7.0, "mxfp4": 6.0, "nvfp4": 6.0}
_SCALE_BYTES = {"int8": 4, "int4": 2, "mxfp4": 1, "nvfp4": 1}
_FLOAT32_EXPONENT = 0x7F800000
_FLOAT16_LARGEST = 65504
_TINY = torch.finfo(torch.float32).tiny


def checked_format(format: str) -> str:
    if format not in FORMATS:
        raise CourseError(f"There is no number format {format!r}.\nChoose one of: {', '.join(FORMATS)}.")
    return format


def stored_bytes(shape: Sequence[int], format: str) -> int:
    """Of a tensor in this format: elements, padding and scales."""
    block = _BLOCK.get(checked_format(format), shape[-1])
    blocks = math.prod(shape[:-1]) * math.ceil(shape[-1] / block)
    elements = block if format == "int8" else block // 2
    return blocks * (elements + _SCALE_BYTES[format]) + (4 if format == "nvfp4" else 0)


def round_to(x: Tensor, format: str, amax: Tensor | None = None) -> Tensor:
    """`x` as the format would hold it, still in floats. Gradients pass straight through.

    `amax` fixes NVFP4's tensor scale beforehand, as activations need.
    """
    with torch.no_grad():
        blocks = _blocks(x, checked_format(format))
        scales = _as_floats(*_scales(blocks, format, amax), format)
        rounded = _nearest(blocks / scales, format).mul_(scales).flatten(-2)[..., : x.shape[-1]]
    return rounded + (x - x.detach()) if x.requires_grad else rounded


class Packed(nn.Module):
    """A tensor's real bytes. Four-bit `codes` go two to a byte, the first in the low half. Calling it decodes them."""

    codes: Tensor
    scales: Tensor
    tensor_scale: Tensor | None

    def __init__(self, x: Tensor, format: str) -> None:
        super().__init__()
        self.format, self.shape = checked_format(format), x.shape
        if not x.numel() or not x.ndim:
            raise CourseError(f"A tensor of shape {tuple(x.shape)} has no row to pack.\nPass at least one value.")
        if not x.isfinite().all():
            raise CourseError(f"{format} cannot hold NaN or infinite values.\nFind out where they came from first.")
        if format == "int4" and x.abs().max() > 7 * _FLOAT16_LARGEST:
            raise CourseError(f"{x.abs().max():g} is too large for int4's float16 scales.\nChoose another format.")
        blocks = _blocks(x.detach(), format)
        scales, tensor_scale = _scales(blocks, format)
        elements = (blocks / _as_floats(scales, tensor_scale, format)).flatten(-2)
        self.register_buffer("codes", _encode(elements, format).contiguous())
        self.register_buffer("scales", scales.squeeze(-1).contiguous())
        self.register_buffer("tensor_scale", tensor_scale)

    def forward(self) -> Tensor:
        blocks = _decode(self.codes, self.format).view(*self.scales.shape, -1)
        return blocks.mul_(self.block_scales()[..., None]).flatten(-2)[..., : self.shape[-1]]

    def block_scales(self) -> Tensor:
        """What each block's elements are multiplied by, in float32."""
        return _as_floats(self.scales, self.tensor_scale, self.format)

    def extra_repr(self) -> str:
        return f"{self.format}, shape {tuple(self.shape)}, {stored_bytes(self.shape, self.format):,} bytes"


def _blocks(x: Tensor, format: str) -> Tensor:
    size = _BLOCK.get(format, x.shape[-1])
    padding = -x.shape[-1] % size
    return (F.pad(x, (0, padding)) if padding else x).float().unflatten(-1, (-1, size))


def _scales(blocks: Tensor, format: str, amax: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The block scales as they are stored, and the tensor's scale. Eight-bit floats are stored as their bytes."""
    largest = blocks.abs().amax(dim=-1, keepdim=True)
    if format == "nvfp4":
        tensor_scale = (largest.max() if amax is None else amax) / (6 * E4M3_LARGEST)
        tensor_scale = tensor_scale.clamp(min=_TINY / E4M3_SMALLEST)
        wanted = largest / (6 * tensor_scale)
        wanted = wanted.masked_fill(wanted == 0, 1).clamp(E4M3_SMALLEST, E4M3_LARGEST)
        return wanted.to(torch.float8_e4m3fn).view(torch.uint8), tensor_scale
    wanted = largest / _LARGEST[format]
    if format == "mxfp4":
        return (wanted.log2().ceil().clamp(min=-127) + 127).to(torch.uint8), None
    return (wanted.clamp(2**-24, _FLOAT16_LARGEST).half() if format == "int4" else wanted.clamp(min=_TINY)), None


def _as_floats(scales: Tensor, tensor_scale: Tensor | None, format: str) -> Tensor:
    if tensor_scale is not None:
        return scales.view(torch.float8_e4m3fn).float() * tensor_scale
    return (scales.float() - 127).exp2() if format == "mxfp4" else scales.float()


def _nearest(elements: Tensor, format: str) -> Tensor:
    """Ties go to the even code."""
    elements = elements.clamp(-_LARGEST[format], _LARGEST[format])
    if format.startswith("int"):
        return elements.round_()
    # E2M1 steps by 0.5 up to 2, by 1 up to 4, and then by 2: half of the power of two that float32 has there.
    step = elements.view(torch.int32).bitwise_and(_FLOAT32_EXPONENT).view(torch.float32).clamp_(min=1).mul_(0.5)
    return elements.div_(step).round_().mul_(step)


def _encode(elements: Tensor, format: str) -> Tensor:
    nearest = _nearest(elements, format)
    if format == "int8":
        return nearest.to(torch.int8)
    if format == "int4":
        codes = (nearest + 8).to(torch.uint8)
    else:
        size = nearest.abs_()
        code_of_double = torch.tensor([0, 1, 2, 3, 4, 0, 5, 0, 6, 0, 0, 0, 7], dtype=torch.uint8, device=size.device)
        codes = code_of_double[size.mul_(2).int()] + 8 * (elements < 0).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _decode(codes: Tensor, format: str) -> Tensor:
    if format == "int8":
        return codes.float()
    values = torch.arange(16.0) - 8 if format == "int4" else torch.tensor([*E2M1, *(-each for each in E2M1)])
    # Both floats of a byte, fused into one int64, take a single look-up.
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1).view(torch.int64).flatten()
    return pairs.to(codes.device).index_select(0, codes.flatten().int()).view(torch.float32)
