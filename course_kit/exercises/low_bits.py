"""Lesson 05's exercises."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from course_kit.exercises.checking import Exercise


def straight_through_gradient(
    x: torch.Tensor, upstream: torch.Tensor, scale: float, low: int, high: int
) -> torch.Tensor:
    return upstream * ((low <= x / scale) & (x / scale <= high))


def steps_until_flip(weight: float, scale: float, update: float) -> int:
    threshold = (round(weight / scale) + math.copysign(0.5, update)) * scale
    return math.ceil((threshold - weight) / update)


def scale_gradient(x: torch.Tensor, scale: float, low: int, high: int) -> torch.Tensor:
    steps = x / scale
    return torch.where((low <= steps) & (steps <= high), steps.round() - steps, steps.clamp(low, high))


def _ignores_clipped(x: torch.Tensor, scale: float, low: int, high: int) -> torch.Tensor:
    return straight_through_gradient(x, scale_gradient(x, scale, low, high), scale, low, high)


def _only_the_integers(x: torch.Tensor, scale: float, low: int, high: int) -> torch.Tensor:
    return (x / scale).round().clamp(low, high)


def _values() -> torch.Tensor:
    """Return inputs that, at a scale of 0.5, lie just inside and beyond the levels -4 and 3.

    None lies exactly on them: there is no derivative there, and versions of PyTorch choose differently.
    """
    return torch.tensor([-4.5, -2.1, -1.9, -0.8, 0.1, 0.9, 1.4, 1.6, 2.6])


def convolve_in_bits(
    x: torch.Tensor, conv: nn.Conv2d, input_amax: torch.Tensor, weight_amax: torch.Tensor, bits: int
) -> torch.Tensor:
    def rounded(values: torch.Tensor, amax: torch.Tensor, low: int, high: int) -> torch.Tensor:
        steps = (values / (amax / high)).clamp(low, high)
        return amax / high * (steps + (steps.round() - steps).detach())

    half = 2 ** (bits - 1)
    weight = rounded(conv.weight, weight_amax, -half, half - 1)
    return F.conv2d(rounded(x, input_amax, 0, 2 * half - 1), weight, None, conv.stride, conv.padding)


def _convolution(stride: int, padding: int, bits: int) -> tuple[Any, ...]:
    """Return the arguments of `convolve_in_bits`, in float64, where no order of operations flips a rounding."""
    conv = nn.Conv2d(1, 2, 2, stride, padding, bias=False)
    draws = torch.Generator().manual_seed(bits)
    conv.weight.data = torch.randn(2, 1, 2, 2, generator=draws).double()
    x = torch.rand(1, 1, 3, 3, generator=draws).double()
    conv.weight.data[0, 0, 0, 0] = -1.9  # below its grid
    x[0, 0, 1, 1] = -0.3  # below its grid
    return (
        x.requires_grad_(),
        conv,
        torch.tensor(0.8).double(),
        torch.tensor([0.7, 1.1]).double().view(2, 1, 1, 1),
        bits,
    )


def _observe_gradients(output: Any, x: torch.Tensor, conv: nn.Conv2d, *_: Any) -> Any:
    """Return the output with its gradients, so that a wrong backward pass is noticed."""
    if not isinstance(output, torch.Tensor):
        return output
    zero = 0 * x.sum() + 0 * conv.weight.sum()  # so that a detached tensor gets zeros, and no error
    of_input, of_weight = torch.autograd.grad(output.sum() + zero, (x, conv.weight))
    return {"output": output.detach(), "gradient of x": of_input, "gradient of the weight": of_weight}


def _passes_clipped_values(x: torch.Tensor, conv: nn.Conv2d, *rest: Any) -> torch.Tensor:
    """Compute `convolve_in_bits`, but let gradients through to clipped values too."""
    input_amax, weight_amax, bits = rest
    half = 2 ** (bits - 1)
    inside = conv.weight.clamp(-half * weight_amax / (half - 1) + 1e-9, weight_amax - 1e-9)
    weight = conv.weight + (inside - conv.weight).detach()
    x = x + (x.clamp(min=1e-9).clamp(max=input_amax - 1e-9) - x).detach()
    return convolve_in_bits(x, _changed(conv, weight=weight), *rest)


def _changed(conv: nn.Conv2d, **attributes: Any) -> Any:
    """Return a stand-in for `conv` with some attributes replaced."""
    return SimpleNamespace(**{"weight": conv.weight, "stride": conv.stride, "padding": conv.padding} | attributes)


EXERCISES = (
    Exercise(
        convolve_in_bits,
        cases=lambda: [_convolution(1, 2, 2), _convolution(2, 1, 4)],
        hint="Call fake_quantize twice, with the scale amax / high. Then F.conv2d, with conv.stride and conv.padding.",
        mistakes={
            "The values are right, but no gradient gets through. Round with the straight-through estimator.": (
                lambda *given: convolve_in_bits(*given).detach()
            ),
            "The weight gets no gradient. Use conv.weight, and not its `.data`.": (
                lambda x, conv, *rest: convolve_in_bits(x, _changed(conv, weight=conv.weight.data), *rest)
            ),
            "The values are right, but clipped ones get a gradient. Clamp first, then round straight through.": (
                _passes_clipped_values
            ),
            "The stride was lost.": lambda x, conv, *rest: convolve_in_bits(x, _changed(conv, stride=1), *rest),
            "The padding was lost.": lambda x, conv, *rest: convolve_in_bits(x, _changed(conv, padding=0), *rest),
        },
        is_strict=True,
        observe=_observe_gradients,
    ),
    Exercise(
        straight_through_gradient,
        cases=lambda: [(_values(), torch.arange(1.0, 10.0), 0.5, -4, 3)],
        hint="Make a mask of where x / scale lies from low to high, and multiply the upstream gradient by it.",
        mistakes={
            "Clipped values should get no gradient.": lambda _, upstream, *__: upstream,
            "low and high count steps: compare them with x / scale.": (
                lambda x, upstream, _, low, high: upstream * ((low <= x) & (x <= high))
            ),
            "`fake_quantize` clamps before it rounds. Compare x / scale, without rounding it.": (
                lambda x, upstream, scale, *grid: straight_through_gradient((x / scale).round(), upstream, 1, *grid)
            ),
            "That is only the mask. Multiply it by the upstream gradient.": (
                lambda x, _, *rest: straight_through_gradient(x, torch.ones_like(x), *rest)
            ),
            "Dividing by the scale and multiplying by it again cancel out.": (
                lambda x, upstream, scale, *grid: straight_through_gradient(x, upstream, scale, *grid) / scale
            ),
        },
    ),
    Exercise(
        steps_until_flip,
        cases=lambda: [(0.21, 0.1, 0.003), (0.21, 0.1, -0.007), (-0.4, 0.5, 0.04), (0.27, 0.1, 0.006)],
        hint="The thresholds lie halfway between levels. Find the next one in the update's direction.",
        mistakes={
            "It has not crossed yet after that many: round up.": lambda w, s, u: steps_until_flip(w, s, u) - 1,
            "`round` may stop a step short of the threshold. Use `math.ceil`.": (
                lambda w, s, u: round(((round(w / s) + math.copysign(0.5, u)) * s - w) / u)
            ),
            "A negative update heads for the threshold below.": lambda w, s, u: steps_until_flip(w, s, abs(u)),
            "That reaches the next level. The integer changes halfway there.": (
                lambda w, s, u: math.ceil(((round(w / s) + math.copysign(1, u)) * s - w) / u)
            ),
        },
    ),
    Exercise(
        scale_gradient,
        cases=lambda: [(_values(), 0.5, -4, 3)],
        hint="Use the product rule on scale * round(x / scale), with 1 as the derivative of round.",
        mistakes={
            "A clipped value is scale * low or scale * high, so its derivative is low or high.": _ignores_clipped,
            "Inside the range, x / scale depends on the scale too. That adds -x / scale.": _only_the_integers,
            "That formula holds only inside the range.": lambda x, s, *_: (x / s).round() - x / s,
        },
    ),
)
