"""Lesson 15's exercises."""

import torch
from torch import Tensor

from course_kit.exercises.checking import Exercise


def fast_hadamard(x: Tensor) -> Tensor:
    size, half = x.shape[-1], 1
    while half < size:
        first, second = x.unflatten(-1, (-1, 2, half)).unbind(dim=-2)
        x = torch.stack([first + second, first - second], dim=-2).flatten(-3)
        half *= 2
    return x / size**0.5


def fold_scales(up: Tensor, down: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return up / scales[:, None], down * scales


def best_correction(hessian: Tensor, error: float) -> Tensor:
    return -error * torch.linalg.inv(hessian[1:, 1:]) @ hessian[1:, 0]


def _signals() -> list[tuple[Tensor]]:
    """Return inputs whose transforms have no value near zero, where the order of the additions would show."""
    return [(torch.tensor([1.0, 2, 4, 8]),), (2.0 ** torch.arange(16.0).view(2, 8),), (torch.eye(16).view(2, 8, 16),)]


def _one_round(x: Tensor) -> Tensor:
    first, second = x.unflatten(-1, (-1, 2)).unbind(dim=-1)
    return torch.stack([first + second, first - second], dim=-1).flatten(-2) / x.shape[-1] ** 0.5


def _mlp(seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return two weights and their scales. They are square, so that a wrong axis gets advice and no shape error."""
    up, down = torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(seed))
    return up, down, torch.tensor([2.0, 0.5, 8])


EXERCISES = (
    Exercise(
        fast_hadamard,
        is_strict=True,
        cases=_signals,
        hint="For half = 1, 2, 4, ..., view the last axis as (-1, 2, half). Along the axis of length 2, replace the "
        "two entries by their sum and their difference.",
        mistakes={
            "Divide by the root of the size, to keep the length.": lambda x: fast_hadamard(x) * x.shape[-1] ** 0.5,
            "Divide by the root of the size, not by the size.": lambda x: fast_hadamard(x) / x.shape[-1] ** 0.5,
            "That is the first round only. Go on with partners 2, 4, ... apart.": _one_round,
        },
    ),
    Exercise(
        fold_scales,
        cases=lambda: [_mlp(0), _mlp(1)],
        hint="A weight is outputs x inputs. A hidden channel is a row of `up`, and a column of `down`.",
        mistakes={
            "The activations shrink, and the weights that read them grow.": lambda u, d, s: fold_scales(u, d, 1 / s),
            "A hidden channel is a row of `up`, not a column.": lambda u, d, s: (u / s, d * s),
            "A hidden channel is a column of `down`, not a row.": lambda u, d, s: (u / s[:, None], d * s[:, None]),
            "`up` must make up for it, or the MLP's output changes.": lambda u, d, s: (u, d * s),
        },
    ),
    Exercise(
        best_correction,
        cases=lambda: [
            (torch.tensor([[4.0, 2, 1], [2, 3, 1], [1, 1, 2]]), 0.5),
            (torch.tensor([[9.0, -2, 3], [-2, 2, 1], [3, 1, 5]]), -0.25),
        ],
        hint="With e = (error, d), the gradient of e H eᵀ in d is zero where H[1:, 1:] d = -error H[1:, 0].",
        mistakes={
            "That increases the error. The correction has the other sign.": lambda h, e: -best_correction(h, e),
            "The other inputs are correlated with each other too. Use all of H[1:, 1:], not only its diagonal.": (
                lambda h, e: -e * h[1:, 0] / h.diagonal()[1:]
            ),
            "The formula with the first row is for the inverse of the Hessian.": lambda h, e: e * h[0, 1:] / h[0, 0],
        },
    ),
)
