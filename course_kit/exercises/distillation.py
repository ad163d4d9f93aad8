"""Lesson 06's exercises."""

from typing import Any

import torch
from torch.nn import functional as F

from course_kit.exercises.checking import Exercise


def entropy_bits(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    probabilities = (logits / temperature).softmax(dim=1)
    return -(probabilities * probabilities.log2()).sum(dim=1)


def soft_gradient(student_logits: torch.Tensor, teacher_logits: torch.Tensor, temperature: float) -> torch.Tensor:
    student, teacher = ((logits / temperature).softmax(dim=1) for logits in (student_logits, teacher_logits))
    return temperature * (student - teacher) / len(student_logits)


def epochs_for_labels(distilled_epochs: float, student_flops: float, teacher_flops: float) -> float:
    return distilled_epochs * (3 * student_flops + teacher_flops) / (3 * student_flops)


def _logits() -> torch.Tensor:
    return torch.tensor([[4.0, 1.0, -2.0], [0.5, 0.0, 3.0]])


def whole_loss(
    student: list[torch.Tensor], teacher: list[torch.Tensor], labels: torch.Tensor, temperature: float, alpha: float
) -> torch.Tensor:
    log_p = F.log_softmax(teacher[-1] / temperature, dim=1)
    log_q = F.log_softmax(student[-1] / temperature, dim=1)
    soft = temperature**2 * (log_p.exp() * (log_p - log_q)).sum(dim=1).mean()
    features = sum(F.mse_loss(ours, theirs) for ours, theirs in zip(student[:-1], teacher[:-1], strict=True))
    return alpha * F.cross_entropy(student[-1], labels) + (1 - alpha) * soft + features


def _outputs(seed: int) -> list[torch.Tensor]:
    """Return two feature maps and the logits, for two images."""
    draws = torch.Generator().manual_seed(seed)
    return [torch.randn(*shape, generator=draws).requires_grad_() for shape in [(2, 1, 1, 2), (2, 3, 1, 1), (2, 3)]]


def _observe_gradients(loss: Any, student: list[torch.Tensor], *_: Any) -> Any:
    """Return the loss with its gradients, so that a detached term is noticed."""
    if not isinstance(loss, torch.Tensor):
        return loss
    zero = sum(0 * output.sum() for output in student)  # so that a detached output gets zeros, and no error
    gradients = torch.autograd.grad(loss.sum() + zero, student)
    return {"loss": loss.detach(), "gradients of the student's outputs": gradients}


EXERCISES = (
    Exercise(
        whole_loss,
        cases=lambda: [
            (_outputs(0), _outputs(1), torch.tensor([2, 0]), t, alpha) for t, alpha in [(4, 0.25), (3, 0.9)]
        ],
        hint="student[-1] are the logits, for F.cross_entropy and soft_loss. Add F.mse_loss for each earlier pair.",
        mistakes={
            "The features are missing.": lambda student, teacher, *rest: whole_loss(student[-1:], teacher[-1:], *rest),
            "alpha is the labels' weight.": lambda s, t, labels, temp, alpha: whole_loss(s, t, labels, temp, 1 - alpha),
            "The logits are no feature map. Leave them out of the squared errors.": (
                lambda s, t, *rest: whole_loss([*s, s[-1]], [*t, t[-1]], *rest)
            ),
            "The features get no gradient. Add their losses up as tensors, with `sum`.": (
                lambda s, *rest: whole_loss([*(feature.detach() for feature in s[:-1]), s[-1]], *rest)
            ),
            "Return the tensor, and not its `.item()`: training needs its gradient.": lambda *a: whole_loss(*a).item(),
        },
        is_strict=True,
        observe=_observe_gradients,
    ),
    Exercise(
        entropy_bits,
        cases=lambda: [(_logits(), 1.0), (_logits(), 4.0)],
        hint="Divide the logits by the temperature, take the softmax along dim 1, and add up -p * log2(p) in each row.",
        mistakes={
            "That is in nats. Use log2.": lambda logits, t: entropy_bits(logits, t) * 0.69314718,
            "The temperature divides the logits.": lambda logits, t: entropy_bits(logits, 1 / t),
            "The temperature has no effect. Divide the logits by it.": lambda logits, _: entropy_bits(logits, 1),
            "The minus sign is missing.": lambda logits, t: -entropy_bits(logits, t),
        },
    ),
    Exercise(
        soft_gradient,
        cases=lambda: [(_logits().flip(0), _logits(), 4.0), (_logits().T, _logits().flip(1).T, 1.5)],
        hint="For one image at T = 1 it is student minus teacher, as probabilities. Then add T, T² and the mean.",
        mistakes={
            "It is 16 times too small at T = 4: did you multiply by T²?": lambda s, t, T: soft_gradient(s, t, T) / T**2,
            "It is T times too small. The T² meets only one 1 / T.": lambda s, t, T: soft_gradient(s, t, T) / T,
            "It is T times too large. Dividing the logits by T brings a factor of 1 / T.": (
                lambda s, t, T: soft_gradient(s, t, T) * T
            ),
            "The loss is a mean over the images: divide by their number.": (
                lambda s, t, T: soft_gradient(s, t, T) * len(s)
            ),
            "The sign is wrong: it is student minus teacher.": lambda s, t, T: soft_gradient(t, s, T),
        },
    ),
    Exercise(
        epochs_for_labels,
        cases=lambda: [(10, 40e6, 80e6), (2, 12e6, 81e6)],
        hint="With labels, an image costs 3 * student_flops. With a teacher it costs teacher_flops more.",
        mistakes={
            "The teacher has no backward pass, so it costs its FLOPs once, against the student's three times.": (
                lambda epochs, student, teacher: epochs * (student + teacher) / student
            ),
            "Those are only the extra epochs. Add the ones that both runs have.": (
                lambda epochs, student, teacher: epochs * teacher / (3 * student)
            ),
            "Labels are cheaper, so they get more epochs, not fewer.": (
                lambda epochs, student, teacher: epochs * 3 * student / (3 * student + teacher)
            ),
        },
    ),
)
