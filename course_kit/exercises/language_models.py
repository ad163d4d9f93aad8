"""Lesson 14's exercises."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from course_kit.exercises.checking import Exercise


def sequence_perplexity(logits: Tensor, tokens: Tensor) -> float:
    return F.cross_entropy(logits[:-1], tokens[1:]).exp().item()


def shrinkage(shares: list[float], bits: list[float]) -> float:
    return 16 / sum(share * width for share, width in zip(shares, bits, strict=True))


def tokens_per_second(weight_bytes: float, cache_bytes: float, users: int, bandwidth: float) -> float:
    return users * bandwidth / (weight_bytes + users * cache_bytes)


def round_with_zero_point(weight: Tensor, group_size: int, bits: int) -> Tensor:
    top, rounded = 2**bits - 1, []
    for group in weight.split(group_size, dim=1):
        low = group.amin(dim=1, keepdim=True).clamp(max=0)
        high = group.amax(dim=1, keepdim=True).clamp(min=0)
        scale = (high - low).clamp(min=1e-12) / top
        zero_point = (-low / scale).round()
        codes = ((group / scale).round() + zero_point).clamp(0, top)
        rounded.append(scale * (codes - zero_point))
    return torch.cat(rounded, dim=1)


def _with_mistake(mistake: str, weight: Tensor, group_size: int, bits: int) -> Tensor:
    """Compute `round_with_zero_point`, with the named step done wrongly."""
    top = 2**bits if mistake == "steps" else 2**bits - 1
    rounded = []
    for group in weight.split(group_size, dim=1):
        low, high = group.aminmax(dim=1, keepdim=True)
        if mistake != "range":
            low, high = low.clamp(max=0), high.clamp(min=0)
        scale = (high - low) / top
        zero_point = -low / scale if mistake == "fraction" else (-low / scale).round()
        codes = (group / scale + zero_point).round().clamp(0, torch.inf if mistake == "clamp" else top)
        rounded.append(codes if mistake == "codes" else scale * (codes - zero_point))
    return torch.cat(rounded, dim=1)


def _rows() -> Tensor:
    """Return weights whose groups of four include an all-positive, an all-negative and a short one."""
    return torch.tensor([[0.31, -0.12, 0.83, 0.07, 1.9, 0.61, 1.17], [-0.9, -0.23, -0.52, -0.71, 0.44, -1.3, 0.19]])


def _between_levels() -> Tensor:
    """Return groups whose ends lie exactly between two levels at two bits. Only then does the clamp matter."""
    return torch.tensor([[-1.5, 0.2, 1.5, -0.7], [0.375, -0.375, 0.3, -0.1]])


def _sequence(seed: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(6, 9, generator=generator), torch.randint(9, (6,), generator=generator)


EXERCISES = (
    Exercise(
        sequence_perplexity,
        cases=lambda: [_sequence(0), _sequence(1)],
        hint="The logits at position i predict the token at i + 1. So drop the last logits and the first token.",
        mistakes={
            "Each position predicts the next token, not its own.": lambda z, t: F.cross_entropy(z, t).exp(),
            "That is the mean loss. Take its exponential.": lambda z, t: F.cross_entropy(z[:-1], t[1:]),
            "Average the losses first, and then take the exponential.": (
                lambda z, t: F.cross_entropy(z[:-1], t[1:], reduction="none").exp().mean()
            ),
        },
    ),
    Exercise(
        shrinkage,
        cases=lambda: [([0.79, 0.21], [4.5, 8]), ([0.9, 0.05, 0.05], [4.5, 8, 16])],
        hint="Find the mean bits for a weight, with the shares as its weights. bfloat16 has 16.",
        mistakes={
            "Average the bits, not the ratios.": lambda s, b: sum(16 * x / y for x, y in zip(s, b, strict=True)),
            "The original is in bfloat16, not in float32.": lambda shares, bits: 2 * shrinkage(shares, bits),
            "That is the fraction that is left. Take its reciprocal.": lambda shares, bits: 1 / shrinkage(shares, bits),
        },
    ),
    Exercise(
        tokens_per_second,
        cases=lambda: [(66e9, 0.5e9, 8, 3e12), (22e9, 0.5e9, 64, 3e12)],
        hint="One step reads the weights once and every user's cache once, and gives each user a token.",
        mistakes={
            "That is the rate for each user. Add them up.": lambda w, c, n, b: tokens_per_second(w, c, n, b) / n,
            "All users share one reading of the weights.": lambda w, c, n, b: b / (w + c),
            "Every user has a cache of their own.": lambda w, c, n, b: n * b / (w + c),
        },
    ),
    Exercise(
        round_with_zero_point,
        is_strict=True,
        cases=lambda: [(_rows(), 4, 4), (_rows(), 4, 2), (_rows(), 7, 3), (_between_levels(), 4, 2)],
        hint="Start from `round_in_groups`. Each group needs its `amin` and `amax`, clamped so that they enclose zero.",
        mistakes={
            "That is one grid for each row. Give every group its own.": (
                lambda weight, _, bits: round_with_zero_point(weight, weight.shape[1], bits)
            ),
            "The groups run along a row, which is `dim=1`.": (
                lambda weight, size, bits: round_with_zero_point(weight.T, size, bits).T
            ),
            "Between 2**bits levels there are only 2**bits - 1 steps.": partial(_with_mistake, "steps"),
            "Stretch the range to include zero, for a group that has only one sign.": partial(_with_mistake, "range"),
            "Round the zero point too: it is one of the codes.": partial(_with_mistake, "fraction"),
            "Clamp the codes: if both ends of a group round up, one is 2**bits.": partial(_with_mistake, "clamp"),
            "Those are the codes. Turn them back into weights.": partial(_with_mistake, "codes"),
        },
    ),
)
