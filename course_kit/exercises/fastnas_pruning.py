"""Lesson 02's exercises."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from course_kit.exercises.checking import Exercise


def allowed_widths(width: int, divisor: int) -> list[int]:
    return [*range(divisor, width, divisor), width]


def channel_flops(in_width: int, out_width: int, output_side: int) -> int:
    return 2 * 3 * 3 * (in_width + out_width) * output_side**2


def scaled_importance(bn_scale: Tensor, conv2_weight: Tensor) -> Tensor:
    return bn_scale.abs() * conv2_weight.transpose(0, 1).flatten(1).norm(dim=1)


def smallest_tolerance(flops_at: Callable[[float], float], budget: float) -> float:
    low, high = 0.0, 100.0
    for _ in range(20):
        middle = (low + high) / 2
        if flops_at(middle) <= budget:
            high = middle
        else:
            low = middle
    return high


def _observe_tolerance(found: Any, flops_at: Callable[[float], float], budget: float) -> Any:
    """Return the tolerance with whether its subnet fits, which a value that is only close may not."""
    return {"fits": flops_at(found) <= budget, "tolerance": found} if isinstance(found, float) else found


def _staircase(tolerance: float) -> float:
    """Return made-up FLOPs that fall in steps as the tolerance grows."""
    return 80 - 10 * sum(tolerance >= step for step in (0.07, 0.23, 0.9, 14.4, 21.6, 47.2, 83.3))


def _after(halvings: int, flops_at: Callable[[float], float], budget: float) -> float:
    """Return the smallest tolerance that is known to fit after so many bisection steps."""
    fits = 100.0
    for done in range(1, halvings + 1):
        if flops_at(fits - 100 / 2**done) <= budget:
            fits -= 100 / 2**done
    return fits


EXERCISES = (
    Exercise(
        smallest_tolerance,
        cases=lambda: [(_staircase, budget) for budget in (65, 70, 55, 45, 35, 25, 15)],
        hint="Keep `low` at a tolerance whose subnet is too large, and `high` at one that fits. Try the middle.",
        mistakes={
            "That tolerance is just too small. Return the end of the range that is known to fit.": (
                lambda flops, limit: smallest_tolerance(flops, limit) - 100 / 2**20
            ),
            "A subnet with exactly the budget's FLOPs fits.": lambda flops, limit: smallest_tolerance(flops, limit - 1),
            "That is 19 halvings of the range from 0 to 100. Make 20.": partial(_after, 19),
            "That is 21 halvings of the range from 0 to 100. Make 20.": partial(_after, 21),
            "When the middle fits, the answer is there or below: move `high` down.": lambda flops, limit: 100.0,
        },
        is_strict=True,
        observe=_observe_tolerance,
    ),
    Exercise(
        allowed_widths,
        cases=lambda: [(64, 16), (16, 16), (40, 16), (32, 8)],
        hint="range(divisor, width, divisor) gives the narrower choices. One choice is still missing.",
        mistakes={
            "Leaving the layer as it is must be a choice too.": lambda width, by: list(range(by, width, by)),
            "Keep the full width as a choice even when it is no multiple of the divisor.": (
                lambda width, by: list(range(by, width + 1, by))
            ),
            "A width of 0 would remove the layer, which FastNAS cannot do.": (
                lambda width, by: [0, *allowed_widths(width, by)]
            ),
        },
    ),
    Exercise(
        channel_flops,
        cases=lambda: [(16, 16, 32), (32, 64, 8)],
        hint="conv1 loses a filter of in_width x 3 x 3 weights, and conv2 loses out_width x 3 x 3. "
        "Each weight is used once at every output position.",
        mistakes={
            "Those are MACs. A MAC is two FLOPs.": lambda i, o, side: channel_flops(i, o, side) // 2,
            "That is conv1's saving alone. conv2 no longer reads the channel either.": (
                lambda in_width, _out, side: channel_flops(in_width, 0, side)
            ),
            "That is conv2's saving alone. conv1 no longer makes the channel either.": (
                lambda _in, out_width, side: channel_flops(0, out_width, side)
            ),
            "It is 9 times too small: the kernels are 3 × 3.": lambda i, o, side: channel_flops(i, o, side) // 9,
        },
    ),
    Exercise(
        scaled_importance,
        cases=lambda: [
            (torch.tensor([0.5, -2.0, 1.0]), torch.arange(9.0).view(3, 3, 1, 1) - 3),
            (torch.tensor([-0.25, 3.0]), torch.arange(36.0).view(2, 2, 3, 3) % 7 - 2),
        ],
        hint="Start from the lesson's `importance`, and multiply each channel's norm by the size of its scale.",
        mistakes={
            "A large negative scale matters as much as a large positive one: take its absolute value.": (
                lambda scale, weight: scale.sign() * scaled_importance(scale, weight)
            ),
            "You took the norm of conv2's filters, weight[c]. The weights that read channel c are weight[:, c].": (
                lambda scale, weight: scaled_importance(scale, weight.transpose(0, 1))
            ),
            "That is the lesson's importance. Multiply it by the size of BatchNorm's scale.": (
                lambda scale, weight: scaled_importance(torch.ones_like(scale), weight)
            ),
        },
    ),
)
