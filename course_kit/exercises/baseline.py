"""Lesson 01's exercises."""

from collections.abc import Callable

import torch
from torch import Tensor

from course_kit.exercises.checking import Exercise


def linear_decay(step: int, total_steps: int) -> float:
    return 1 - step / total_steps


def per_class_accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    correct = (logits.argmax(dim=1) == labels).float()
    return torch.stack([100 * correct[labels == label].mean() for label in range(logits.shape[1])])


def nesterov_step(
    weight: Tensor, gradient: Tensor, velocity: Tensor, rate: float, momentum: float
) -> tuple[Tensor, Tensor]:
    velocity = momentum * velocity + gradient
    return weight - rate * (gradient + momentum * velocity), velocity


def _precision(logits: Tensor, labels: Tensor) -> Tensor:
    return per_class_accuracy(torch.eye(logits.shape[1])[labels], logits.argmax(dim=1))


def newton_schulz(matrix: Tensor, steps: int) -> Tensor:
    x = matrix / matrix.norm()
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x - 4.7750 * gram @ x + 2.0315 * gram @ gram @ x
    return x


def _iterated(x: Tensor, steps: int, squared: Callable[[Tensor], Tensor] = lambda gram: gram @ gram) -> Tensor:
    """Run the Newton-Schulz steps without normalising first, and with any way of squaring the Gram matrix."""
    for _ in range(steps):
        x = 3.4445 * x - 4.7750 * x @ x.T @ x + 2.0315 * squared(x @ x.T) @ x
    return x


EXERCISES = (
    Exercise(
        newton_schulz,
        cases=lambda: [(torch.tensor([[0.3, 0.1, -0.2], [0.1, 0.2, 0.05]]), n) for n in (1, 2, 0)],
        hint="Divide by matrix.norm() once. In the loop, compute gram = x @ x.T afresh, and then the new x from it.",
        mistakes={
            "Divide the matrix by its norm first.": _iterated,
            "A² is the matrix product A @ A. `A ** 2` squares each entry.": (
                lambda matrix, steps: _iterated(matrix / matrix.norm(), steps, torch.square)
            ),
            "That is a single step. Repeat it, with a new A each time.": lambda x, n: newton_schulz(x, min(n, 1)),
        },
        is_strict=True,
    ),
    Exercise(
        linear_decay,
        cases=lambda: [(0, 100), (25, 100), (7, 8)],
        hint="step / total_steps is the fraction of training that is over. You want the fraction that is left.",
        mistakes={
            "It climbs, and it should fall.": lambda step, total: step / total,
            "It is one step ahead: step 0 gets the full rate.": lambda step, total: linear_decay(step + 1, total),
            "It reaches 0 a step early, which wastes the last step.": lambda step, total: linear_decay(step, total - 1),
        },
    ),
    Exercise(
        per_class_accuracy,
        cases=lambda: [(torch.eye(3)[[0, 0, 1, 1, 1, 2, 0, 1]], torch.tensor([0, 0, 0, 0, 1, 2, 2, 2]))],
        hint="`labels == 3` picks the images of class 3. Among those, how often is `logits.argmax(dim=1)` right?",
        mistakes={
            "Those are fractions from 0 to 1. Give percentages.": lambda x, y: per_class_accuracy(x, y) / 100,
            "You grouped by the predicted class, which gives precision. Group by the true label.": _precision,
            "You divided by all the images. Divide by the images of each class.": (
                lambda x, y: per_class_accuracy(x, y) * y.bincount() / len(y)
            ),
        },
    ),
    Exercise(
        nesterov_step,
        cases=lambda: [(torch.tensor([1.0, -2.0]), torch.tensor([0.5, 0.25]), torch.tensor([-1.0, 3.0]), 0.1, 0.9)],
        hint="Update the velocity as before. Then step along gradient + momentum * (the new velocity).",
        mistakes={
            "That is plain momentum. Nesterov steps along the gradient plus momentum times the new velocity.": (
                lambda w, g, v, rate, m: (w - rate * (m * v + g), m * v + g)
            ),
            "The weight is right, but you returned the old velocity.": (
                lambda w, g, v, rate, m: (nesterov_step(w, g, v, rate, m)[0], v)
            ),
            "You stepped uphill: subtract the step.": lambda w, g, v, rate, m: nesterov_step(w, g, v, -rate, m),
            "Return both: (weight, velocity).": lambda *arguments: nesterov_step(*arguments)[0],
        },
    ),
)
