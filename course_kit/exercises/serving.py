"""Lesson 17's exercises."""

from collections.abc import Iterable

import torch
from torch import Tensor

from course_kit.exercises.checking import Exercise


def prompt_lookup(tokens: list[int], count: int, longest: int) -> list[int]:
    for size in range(longest, 0, -1):
        ending = tokens[-size:]
        for start in range(len(tokens) - size):  # which stops short of the ending itself
            if tokens[start : start + size] == ending:
                return tokens[start + size : start + size + count]
    return []


def users_that_fit(free_bytes: float, blocks: int, kv_heads: int, head_width: int, context: int, bits: float) -> int:
    bytes_per_token = 2 * blocks * kv_heads * head_width * bits / 8
    return int(free_bytes // (context * bytes_per_token))


def best_draft_length(acceptance: float, draft_cost: float, longest: int) -> int:
    def speedup(length: int) -> float:
        return sum(acceptance**power for power in range(length + 1)) / (1 + length * draft_cost)

    return max(range(longest + 1), key=speedup)


def pack_q4_0(weights: Tensor) -> tuple[Tensor, Tensor]:
    scale = weights[weights.abs().argmax()] / -8
    codes = ((weights / scale).round() + 8).clamp(0, 15).to(torch.uint8)
    return scale, codes[:16] | (codes[16:] << 4)


def _lookup(tokens: list[int], count: int, sizes: Iterable[int], which: int = 0, skip: bool = True) -> list[int]:
    """Compute `prompt_lookup` with other ending sizes, another of the matches, or without skipping the match."""
    for size in sizes:
        ending = tokens[-size:]
        starts = [start for start in range(len(tokens) - size) if tokens[start : start + size] == ending]
        if starts:
            first = starts[which] + size if skip else starts[which]
            return tokens[first : first + count]
    return []


def _best(acceptance: float, cost: float, lengths: range, own_token: bool = True) -> int:
    """Compute `best_draft_length` over other lengths, or without the target model's own token."""
    first_power = 0 if own_token else 1

    def speedup(length: int) -> float:
        return sum(acceptance**power for power in range(first_power, length + 1)) / (1 + length * cost)

    return max(lengths, key=speedup)


def _packed(weights: Tensor, order: Tensor, highest: int = 15) -> tuple[Tensor, Tensor]:
    """Compute `pack_q4_0` with the codes in another order, or with another highest code."""
    scale, _ = pack_q4_0(weights)
    codes = ((weights / scale).round() + 8).clamp(0, highest).to(torch.uint8)[order]
    return scale, codes[:16] | (codes[16:] << 4)


def _block(seed: int, extreme: float) -> tuple[Tensor]:
    """Return 32 weights. One is nearly the opposite of `extreme`, so that its code must be clamped."""
    weights = torch.rand(32, generator=torch.Generator().manual_seed(seed)) - 0.5
    weights[20], weights[3] = extreme, -0.98 * extreme
    return (weights,)


EXERCISES = (
    Exercise(
        prompt_lookup,
        is_strict=True,
        cases=lambda: [
            ([2, 9, 1, 2, 3, 4, 5, 1, 2], 3, 2),
            ([1, 2, 3, 1, 2, 4, 1, 2], 2, 2),
            ([5, 6, 7, 8, 6], 8, 2),
            ([5, 6, 7, 8, 9, 6], 2, 3),
            ([2, 3, 7, 1, 2, 3, 8, 1, 2, 3], 1, 3),
            ([1, 2, 3], 4, 2),
            ([4, 4], 4, 3),
        ],
        hint="Two loops: over the ending's size, from `longest` down to 1, and over where a match may start.",
        mistakes={
            "Try the longest ending first.": lambda t, c, n: _lookup(t, c, range(1, n + 1)),
            "Take the first match, not the latest.": lambda t, c, n: _lookup(t, c, range(n, 0, -1), which=-1),
            "Return what follows the match, without the match.": (
                lambda t, c, n: _lookup(t, c, range(n, 0, -1), skip=False)
            ),
            "If the longest ending matches nothing but itself, try a shorter one.": lambda t, c, n: _lookup(t, c, [n]),
        },
    ),
    Exercise(
        users_that_fit,
        cases=lambda: [(64e9, 32, 8, 128, 8192, 16), (2e9, 30, 3, 64, 2048, 4.5), (1020, 1, 1, 3, 10, 4.5)],
        hint="A token has a key and a value, in every block and for every KV head. Round the number of users down.",
        mistakes={
            "Each token has a key and also a value.": lambda free, *rest: users_that_fit(2 * free, *rest),
            "A byte has eight bits.": lambda free, *rest: users_that_fit(free / 8, *rest),
            "Every block has a cache of its own.": lambda free, _, *rest: users_that_fit(free, 1, *rest),
            "`round` may round up, and then the last user does not fit. Divide with `//`.": (
                lambda free, *rest: (users_that_fit(2 * free, *rest) + 1) // 2
            ),
            "Round down: the last user must fit too.": lambda *arguments: users_that_fit(*arguments) + 1,
        },
    ),
    Exercise(
        best_draft_length,
        cases=lambda: [(0.8, 0.05, 16), (0.6, 0.1, 16), (0.3, 0.5, 16), (0.95, 0.01, 6)],
        hint="Write the speed-up as a function of the length, and take `max(range(...), key=...)`.",
        mistakes={
            "A poor draft is worse than none. Allow a length of 0.": lambda a, c, n: _best(a, c, range(1, n + 1)),
            "`longest` itself is allowed.": lambda a, c, n: _best(a, c, range(n)),
            "Every pass also gives one token of the target's own.": lambda a, c, n: _best(a, c, range(n + 1), False),
        },
    ),
    Exercise(
        pack_q4_0,
        cases=lambda: [_block(0, 0.9), _block(1, -0.7)],
        hint="Divide the weight of largest magnitude, with its sign, by -8. Round, add 8, clamp, and use << and |.",
        mistakes={
            "Byte i holds weights i and i + 16, not two neighbours.": (
                lambda w: _packed(w, torch.arange(32).view(16, 2).T.flatten())
            ),
            "The first 16 weights go into the low four bits.": lambda w: _packed(w, torch.arange(32).roll(16)),
            "There is no level +8. Clamp the codes to 15.": lambda w: _packed(w, torch.arange(32), highest=16),
        },
    ),
)
