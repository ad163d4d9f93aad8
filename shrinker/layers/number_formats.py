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
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The value of each code from 0 to 7. Adding 8 to a code sets its sign bit."""
E4M3_SMALLEST = 2.0**-9
E4M3_LARGEST = 448.0

_BLOCK_SIZE = {"int4": 32, "mxfp4": 32, "nvfp4": 16}  # in int8, a block is a whole row
_LARGEST_ELEMENT = {"int8": 127.0, "int4": 7.0, "mxfp4": 6.0, "nvfp4": 6.0}
_SCALE_BYTES = {"int8": 4, "int4": 2, "mxfp4": 1, "nvfp4": 1}
_TENSOR_SCALE_BYTES = 4

_FOUR_BIT_CODES = 16
_INT4_ZERO_POINT = 8
_E2M1_SIGN_BIT = 8
_E2M1_CODE_BY_HALVES = (0, 1, 2, 3, 4, 0, 5, 0, 6, 0, 0, 0, 7)  # indexed by twice the value. No value is 2.5, 3.5...
_E8M0_BIAS = 127  # MXFP4 stores a scale as its exponent plus this
_FLOAT16_SMALLEST = 2**-24
_FLOAT16_LARGEST = 65504
_FLOAT32_SMALLEST = torch.finfo(torch.float32).tiny
_FLOAT32_EXPONENT_BITS = 0x7F800000


def checked_format(format: str) -> str:
    """Return `format`, or raise a CourseError if there is no such format."""
    if format not in FORMATS:
        raise CourseError(f"There is no number format {format!r}.\nChoose one of: {', '.join(FORMATS)}.")
    return format


def stored_bytes(shape: Sequence[int], format: str) -> int:
    """Return the bytes that a tensor takes in this format, with its padding and its scales."""
    block_size = _BLOCK_SIZE.get(checked_format(format), shape[-1])
    blocks = math.prod(shape[:-1]) * math.ceil(shape[-1] / block_size)
    element_bytes = block_size if format == "int8" else block_size // 2  # of one block
    tensor_scale_bytes = _TENSOR_SCALE_BYTES if format == "nvfp4" else 0
    return blocks * (element_bytes + _SCALE_BYTES[format]) + tensor_scale_bytes


def round_to(x: Tensor, format: str, amax: Tensor | None = None) -> Tensor:
    """Return `x` as the format would hold it, still in floats. Gradients pass straight through.

    `amax` fixes NVFP4's tensor scale beforehand, as activations need.
    """
    with torch.no_grad():
        blocks = _split_into_blocks(x, checked_format(format))
        stored_scales, tensor_scale = _encode_scales(blocks, format, amax)
        scales = _decode_scales(stored_scales, tensor_scale, format)
        rounded_blocks = _round_elements(blocks / scales, format).mul_(scales)
        rounded = _join_blocks(rounded_blocks, x.shape[-1])
    return rounded + (x - x.detach()) if x.requires_grad else rounded


class Packed(nn.Module):
    """A tensor's real bytes. Four-bit `codes` go two to a byte, the first in the low half. Calling it decodes them."""

    codes: Tensor
    scales: Tensor
    tensor_scale: Tensor | None

    def __init__(self, x: Tensor, format: str) -> None:
        super().__init__()
        self.format = checked_format(format)
        self.shape = x.shape
        _require_packable(x, format)
        blocks = _split_into_blocks(x.detach(), format)
        scales, tensor_scale = _encode_scales(blocks, format)
        elements = blocks / _decode_scales(scales, tensor_scale, format)
        self.register_buffer("codes", _encode_elements(elements.flatten(-2), format).contiguous())
        self.register_buffer("scales", scales.squeeze(-1).contiguous())
        self.register_buffer("tensor_scale", tensor_scale)

    def forward(self) -> Tensor:
        blocks = _decode_elements(self.codes, self.format).view(*self.scales.shape, -1)
        blocks.mul_(self.block_scales()[..., None])
        return _join_blocks(blocks, self.shape[-1])

    def block_scales(self) -> Tensor:
        """Return what each block's elements are multiplied by, in float32."""
        return _decode_scales(self.scales, self.tensor_scale, self.format)

    def extra_repr(self) -> str:
        return f"{self.format}, shape {tuple(self.shape)}, {stored_bytes(self.shape, self.format):,} bytes"


def _require_packable(x: Tensor, format: str) -> None:
    if not x.numel() or not x.ndim:
        raise CourseError(f"A tensor of shape {tuple(x.shape)} has no row to pack.\nPass at least one value.")
    if not x.isfinite().all():
        raise CourseError(f"{format} cannot hold NaN or infinite values.\nFind out where they came from first.")
    if format == "int4" and x.abs().max() > _LARGEST_ELEMENT["int4"] * _FLOAT16_LARGEST:
        raise CourseError(f"{x.abs().max():g} is too large for int4's float16 scales.\nChoose another format.")


def _split_into_blocks(x: Tensor, format: str) -> Tensor:
    """Return `x` in float32 as (..., blocks, block size), padded with zeros."""
    block_size = _BLOCK_SIZE.get(format, x.shape[-1])
    if padding := -x.shape[-1] % block_size:
        x = F.pad(x, (0, padding))
    return x.float().unflatten(-1, (-1, block_size))


def _join_blocks(blocks: Tensor, length: int) -> Tensor:
    """Return the blocks as rows of `length` values, without their padding."""
    return blocks.flatten(-2)[..., :length]


def _encode_scales(blocks: Tensor, format: str, amax: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Return the block scales as they are stored, and NVFP4's tensor scale. Eight-bit floats are stored as uint8."""
    block_amax = blocks.abs().amax(dim=-1, keepdim=True)
    if format == "nvfp4":
        return _encode_nvfp4_scales(block_amax, block_amax.max() if amax is None else amax)
    scales = block_amax / _LARGEST_ELEMENT[format]
    if format == "mxfp4":
        exponents = scales.log2().ceil().clamp(min=-_E8M0_BIAS)
        return (exponents + _E8M0_BIAS).to(torch.uint8), None
    if format == "int4":
        return scales.clamp(_FLOAT16_SMALLEST, _FLOAT16_LARGEST).half(), None
    return scales.clamp(min=_FLOAT32_SMALLEST), None


def _encode_nvfp4_scales(block_amax: Tensor, amax: Tensor) -> tuple[Tensor, Tensor]:
    """Return the E4M3 block scales, and the tensor scale at which `amax` takes the largest of them."""
    largest_element = _LARGEST_ELEMENT["nvfp4"]
    tensor_scale = amax / (largest_element * E4M3_LARGEST)
    tensor_scale = tensor_scale.clamp(min=_FLOAT32_SMALLEST / E4M3_SMALLEST)
    scales = block_amax / (largest_element * tensor_scale)
    scales = scales.masked_fill(scales == 0, 1)  # a block of zeros, as Model Optimizer stores it
    scales = scales.clamp(E4M3_SMALLEST, E4M3_LARGEST)
    return scales.to(torch.float8_e4m3fn).view(torch.uint8), tensor_scale


def _decode_scales(scales: Tensor, tensor_scale: Tensor | None, format: str) -> Tensor:
    """Return stored block scales in float32, times the tensor scale if the format has one."""
    if tensor_scale is not None:
        return scales.view(torch.float8_e4m3fn).float() * tensor_scale
    if format == "mxfp4":
        return (scales.float() - _E8M0_BIAS).exp2()
    return scales.float()


def _round_elements(elements: Tensor, format: str) -> Tensor:
    """Return the nearest values that the format's elements can have. Ties go to the even code."""
    elements = elements.clamp(-_LARGEST_ELEMENT[format], _LARGEST_ELEMENT[format])
    if format.startswith("int"):
        return elements.round_()
    # E2M1 steps by 0.5 up to 2, by 1 up to 4, and then by 2. That is half of the power of two below the value,
    # which is what remains of a float32 without its sign and its mantissa.
    power_of_two = elements.view(torch.int32).bitwise_and(_FLOAT32_EXPONENT_BITS).view(torch.float32)
    step = power_of_two.clamp_(min=1).mul_(0.5)
    return elements.div_(step).round_().mul_(step)


def _encode_elements(elements: Tensor, format: str) -> Tensor:
    """Round the elements, and return their bytes."""
    rounded = _round_elements(elements, format)
    if format == "int8":
        return rounded.to(torch.int8)
    if format == "int4":
        codes = (rounded + _INT4_ZERO_POINT).to(torch.uint8)
    else:
        code_by_halves = torch.tensor(_E2M1_CODE_BY_HALVES, dtype=torch.uint8, device=rounded.device)
        halves = rounded.abs_().mul_(2).int()
        codes = code_by_halves[halves] + _E2M1_SIGN_BIT * (elements < 0).to(torch.uint8)
    low_halves = codes[..., 0::2]
    high_halves = codes[..., 1::2]
    return low_halves | (high_halves << 4)


def _decode_elements(codes: Tensor, format: str) -> Tensor:
    """Return the elements that the bytes hold, in float32. The caller restores their shape."""
    if format == "int8":
        return codes.float()
    if format == "int4":
        values = torch.arange(_FOUR_BIT_CODES, dtype=torch.float32) - _INT4_ZERO_POINT
    else:
        magnitudes = torch.tensor(E2M1)
        values = torch.cat([magnitudes, -magnitudes])
    # The two values of each possible byte, as (256, 2). Viewed as one int64, a pair takes a single look-up.
    pairs = torch.stack([values.repeat(_FOUR_BIT_CODES), values.repeat_interleave(_FOUR_BIT_CODES)], dim=1)
    table = pairs.view(torch.int64).flatten().to(codes.device)
    return table.index_select(0, codes.flatten().int()).view(torch.float32)
