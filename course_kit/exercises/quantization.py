"""Lesson 04's exercises."""

import math

import torch

from course_kit.exercises.checking import Exercise


def layer_bytes(filters: int, weights_per_filter: int, bits: int) -> int:
    return math.ceil(filters * weights_per_filter * bits / 8) + 4 * filters


def accumulator_bits(weights_per_filter: int, largest_weight: int, largest_input: int) -> int:
    return (weights_per_filter * largest_weight * largest_input).bit_length() + 1


def corrected_bias(
    bias: torch.Tensor, weight: torch.Tensor, rounded_weight: torch.Tensor, mean_input: torch.Tensor
) -> torch.Tensor:
    return bias - (rounded_weight - weight) @ mean_input


def _bias_case() -> list[tuple[torch.Tensor, ...]]:
    weight = torch.tensor([[0.4, 1.3, -0.8], [2.2, -0.4, 0.7]])
    return [(torch.tensor([1.0, -1.0]), weight, weight.round(), torch.tensor([0.5, 2.0, 1.0]))]


def least_error_amax(x: torch.Tensor, low: int, high: int) -> torch.Tensor:
    candidates = torch.linspace(0.02, 1, 50) * x.abs().max()
    errors = []
    for amax in candidates:
        scale = amax / high
        rounded = scale * (x / scale).round().clamp(low, high)
        errors.append((rounded - x).square().sum())
    return candidates[torch.stack(errors).argmin()]


def _long_tail() -> torch.Tensor:
    return torch.randn(300, generator=torch.Generator().manual_seed(3)) ** 3


def _least_absolute_error(x: torch.Tensor, low: int, high: int) -> torch.Tensor:
    candidates = torch.linspace(0.02, 1, 50)[:, None] * x.abs().max()
    rounded = candidates / high * (x * high / candidates).round().clamp(low, high)
    return candidates.flatten()[(rounded - x).abs().sum(dim=1).argmin()]


EXERCISES = (
    Exercise(
        least_error_amax,
        cases=lambda: [(_long_tail().abs(), 0, 7), (_long_tail(), -4, 3), (-_long_tail(), -2, 1)],
        hint="For each amax, the scale is amax / high. Fake-quantize x with it, and add up the squared errors.",
        mistakes={
            "That is the scale. Return the amax.": lambda x, low, high: least_error_amax(x, low, high) / high,
            "That is the fraction. Return the amax.": (
                lambda x, low, high: least_error_amax(x, low, high) / x.abs().max()
            ),
            "Without the clamp, clipping costs nothing, and the finest grid wins.": (
                lambda x, low, high: 0.02 * x.abs().max()
            ),
            "Square the errors.": _least_absolute_error,
        },
        is_strict=True,
    ),
    Exercise(
        layer_bytes,
        cases=lambda: [(64, 576, 8), (16, 27, 4), (3, 27, 3), (5, 9, 3)],
        hint="Count the weights' bits, divide by 8 and round up. Then add 4 bytes for each filter.",
        mistakes={
            "The scales are missing: one float32 for each filter.": lambda f, w, b: layer_bytes(f, w, b) - 4 * f,
            "That is one scale for the whole layer. Each filter has its own.": (
                lambda f, w, b: layer_bytes(f, w, b) - 4 * f + 4
            ),
            "A last byte that is only partly used still counts: round up.": lambda f, w, b: f * w * b // 8 + 4 * f,
            "`round` may drop a last byte that is only partly used. Use `math.ceil`.": (
                lambda f, w, b: round(f * w * b / 8) + 4 * f
            ),
            "The weights are counted in bits. Divide by 8.": lambda f, w, b: f * w * b + 4 * f,
        },
    ),
    Exercise(
        accumulator_bits,
        cases=lambda: [(576, 127, 255), (2, 127, 255), (2, 64, 255), (4, 2, 2)],
        hint="The largest sum is the product of all three. Python's int.bit_length() counts its bits.",
        mistakes={
            "The sum can be negative too: add a bit for the sign.": lambda n, w, x: accumulator_bits(n, w, x) - 1,
            "That holds one product. The accumulator adds up a whole filter of them.": (
                lambda _, w, x: accumulator_bits(1, w, x)
            ),
            "One short for a power of two: b signed bits reach only 2**(b - 1) - 1.": (
                lambda n, w, x: math.ceil(math.log2(n * w * x)) + 1
            ),
        },
    ),
    Exercise(
        corrected_bias,
        cases=_bias_case,
        hint="On average, rounding adds (rounded_weight - weight) @ mean_input to the outputs.",
        mistakes={
            "The sign is wrong, which doubles the shift.": lambda b, w, r, x: b + (r - w) @ x,
            "That is only the correction. Apply it to the bias.": lambda _, w, r, x: (w - r) @ x,
            "Each weight's error counts in proportion to its mean input.": lambda b, w, r, _: b - (r - w).sum(dim=1),
        },
    ),
)
