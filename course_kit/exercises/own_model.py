"""Lesson 08's exercises."""

import math

import torch
from torch import Tensor

from course_kit.exercises.checking import Exercise


def weights_allowed(kib: float, overhead_kib: float, bits: int) -> int:
    return int((kib - overhead_kib) * 1024 * 8 // bits)


def channel_statistics(images: Tensor) -> tuple[Tensor, Tensor]:
    pixels = images / 255
    return pixels.mean(dim=(0, 2, 3)), pixels.std(dim=(0, 2, 3))


def reordered_logits(logits: Tensor, trained_order: list[str], wanted_order: list[str]) -> Tensor:
    return logits[:, [trained_order.index(name) for name in wanted_order]]


def _images() -> Tensor:
    draws = torch.rand(4, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    return (draws * torch.tensor([60, 120, 180, 250]).view(4, 1, 1, 1)).byte()


def plan_cuts(added: dict[str, float], saved: dict[str, float], wanted: float) -> list[str]:
    useful = [name for name in saved if saved[name] > 0]
    plan: list[str] = []
    for name in sorted(useful, key=lambda name: added[name] / saved[name]):
        if sum(saved[cut] for cut in plan) >= wanted:
            break
        plan.append(name)
    return plan


def _offers(wanted: float) -> tuple[dict[str, float], dict[str, float], float]:
    added = {"a": 0.2, "b": 0.9, "c": 0.1, "d": 0.5, "e": 0.1}
    return added, {"a": 0.5, "b": 3.0, "c": -0.1, "d": 2.0, "e": 0.0}, wanted


def _with_slower_cuts(added: dict[str, float], saved: dict[str, float], wanted: float) -> list[str]:
    order = sorted(filter(saved.get, saved), key=lambda name: added[name] / saved[name])
    return [name for place, name in enumerate(order) if sum(saved[cut] for cut in order[:place]) < wanted]


EXERCISES = (
    Exercise(
        plan_cuts,
        cases=lambda: [_offers(wanted) for wanted in (4, 2, 10, 0)],
        hint="Drop the cuts that save nothing, sort the rest by added / saved, and take them until you have enough.",
        mistakes={
            "A cut that makes the model slower has a negative price, which would rank it first. Leave it out.": (
                _with_slower_cuts
            ),
            "Rank by the divergence for each millisecond, not by the divergence.": (
                lambda added, saved, ms: plan_cuts({n: added[n] * saved[n] for n in added}, saved, ms)
            ),
            "Stop once the savings reach `wanted`.": lambda added, saved, _: plan_cuts(added, saved, torch.inf),
            "Saving exactly `wanted` is enough.": lambda added, saved, ms: plan_cuts(added, saved, ms + 1e-6),
        },
        is_strict=True,
    ),
    Exercise(
        weights_allowed,
        cases=lambda: [(200, 20, 8), (100, 12, 4), (100, 12, 3), (10.5, 2, 5)],
        hint="Take the overhead off, turn KiB into bits, and divide by the bits of one weight.",
        mistakes={
            "A KiB is 1,024 bytes.": lambda kib, overhead, bits: (kib - overhead) * 8000 // bits,
            "A byte is eight bits.": lambda kib, overhead, bits: (kib - overhead) * 1024 // bits,
            "The graph and the scales need room too.": lambda kib, _, bits: weights_allowed(kib, 0, bits),
            "Round down to a whole number of weights.": lambda kib, overhead, bits: (kib - overhead) * 8192 / bits,
            "`round` may round up, and then the last weight does not fit. Divide with `//`.": (
                lambda kib, overhead, bits: round((kib - overhead) * 8192 / bits)
            ),
            "Round down: the last weight must fit too.": (
                lambda kib, overhead, bits: math.ceil((kib - overhead) * 8192 / bits)
            ),
        },
    ),
    Exercise(
        channel_statistics,
        cases=lambda: [(_images(),)],
        hint="Divide by 255, then reduce over every axis but the channels: dim=(0, 2, 3).",
        mistakes={
            "Those are for pixels up to 255. Networks here take pixels in [0, 1].": (
                lambda images: channel_statistics(255.0 * images)
            ),
            "Averaging each image's deviation misses how the images differ from each other.": (
                lambda images: (channel_statistics(images)[0], (images / 255).std(dim=(2, 3)).mean(dim=0))
            ),
            "That is the variance. Take its square root.": (
                lambda images: (channel_statistics(images)[0], channel_statistics(images)[1] ** 2)
            ),
        },
        also_right=[lambda images: (channel_statistics(images)[0], (images / 255).std(dim=(0, 2, 3), correction=0))],
    ),
    Exercise(
        reordered_logits,
        cases=lambda: [(torch.arange(6.0).view(2, 3), ["dog", "bird", "cat"], ["bird", "cat", "dog"])],
        hint="For each wanted name, look up its place in the trained order, and take that column.",
        mistakes={
            "That is the opposite permutation. Look each wanted name up in the trained order.": (
                lambda logits, trained, wanted: reordered_logits(logits, wanted, trained)
            ),
            "The columns have not moved.": lambda logits, _trained, _wanted: logits,
        },
    ),
)
