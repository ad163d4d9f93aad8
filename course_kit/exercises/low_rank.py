"""Lesson 12's exercises."""

import math
from typing import Any

import torch
from torch import Tensor

from course_kit.exercises.checking import Exercise


def largest_useful_rank(rows: int, columns: int) -> int:
    return math.ceil(rows * columns / (rows + columns)) - 1


def rank_for_energy(singular_values: Tensor, share: float) -> int:
    energy = singular_values.square().cumsum(0)
    return int((energy / energy[-1] < share).sum()) + 1


def data_aware_approximation(weight: Tensor, inputs: Tensor, rank: int) -> Tensor:
    directions = torch.linalg.svd(weight @ inputs.T, full_matrices=False).U[:, :rank]
    return directions @ directions.T @ weight


def _layer(rank: int) -> tuple[Tensor, Tensor, int]:
    generator = torch.Generator().manual_seed(rank)
    weight, inputs = (torch.randn(rows, 5, generator=generator, dtype=torch.float64) for rows in (4, 20))
    return weight, inputs * torch.arange(1, 6), rank


_SPECTRUM = (5.0, 4.0, 3.0, 2.0, 2.0, 1.0, 1.0, 0.5)


def greedy_ranks(
    energies: dict[str, list[float]], piece_flops: dict[str, int], whole_flops: dict[str, int], budget: float
) -> dict[str, int]:
    ranks = {name: len(shares) for name, shares in energies.items()}
    pieces = [(share / piece_flops[name], name) for name, shares in energies.items() for share in shares[1:]]
    for _, cheapest in sorted(pieces):
        if sum(min(whole_flops[name], ranks[name] * piece_flops[name]) for name in ranks) <= budget:
            break
        ranks[cheapest] -= 1
    return {name: rank for name, rank in ranks.items() if rank * piece_flops[name] < whole_flops[name]}


def _three_layers(budget: int) -> tuple[dict[str, list[float]], dict[str, int], dict[str, int], int]:
    energies = {"a": [0.6, 0.25, 0.1, 0.05], "b": [0.3, 0.27, 0.23, 0.2], "c": [0.5, 0.41, 0.09]}
    return energies, {"a": 10, "b": 50, "c": 8}, {"a": 30, "b": 160, "c": 100}, budget


def _priced_by_energy(energies: dict[str, list[float]], piece_flops: dict[str, int], *rest: Any) -> dict[str, int]:
    """Compute `greedy_ranks` without dividing each piece's energy by its FLOPs."""
    scaled = {name: [energy * piece_flops[name] for energy in pieces] for name, pieces in energies.items()}
    return greedy_ranks(scaled, piece_flops, *rest)


EXERCISES = (
    Exercise(
        greedy_ranks,
        cases=lambda: [_three_layers(budget) for budget in (214, 204, 154, 104, 100, 86, 10)],
        hint="Make a list of (price, name), and sort it. Dropping a piece is `ranks[name] -= 1`.",
        mistakes={
            "Divide each piece's energy by its FLOPs.": _priced_by_energy,
            "Stop as soon as the total is at most the budget.": (
                lambda energies, piece, whole, budget: greedy_ranks(energies, piece, whole, budget - 1)
            ),
            "Leave out the layers that stay whole.": (
                lambda energies, *rest: {n: len(energies[n]) for n in energies} | greedy_ranks(energies, *rest)
            ),
            "A layer whose pieces cost exactly as much as the whole stays whole. Leave it out.": (
                lambda energies, piece, whole, budget: greedy_ranks(
                    energies, piece, {name: flops + 0.1 for name, flops in whole.items()}, budget + 0.5
                )
            ),
            "Each layer keeps its strongest piece.": (
                lambda *given: greedy_ranks(*given) if given[3] > 68 else dict.fromkeys(given[0], 0) | {"c": 1}
            ),
        },
        is_strict=True,
    ),
    Exercise(
        largest_useful_rank,
        cases=lambda: [(64, 576), (64, 64), (10, 64), (48, 10)],
        hint="The factors hold rank * (rows + columns) weights. That must be strictly less than rows * columns.",
        mistakes={
            "At the break-even rank itself nothing is saved. Try 64 by 64.": lambda m, n: m * n // (m + n),
            "`round` may round down, and then the rank is one too low. Use `math.ceil`.": (
                lambda m, n: round(m * n / (m + n)) - 1
            ),
            "That is the full rank, whose factors are larger than the matrix.": min,
            "Round down to a whole rank that still saves something.": lambda m, n: m * n / (m + n),
        },
    ),
    Exercise(
        rank_for_energy,
        cases=lambda: [
            *((torch.tensor(_SPECTRUM), share) for share in (0.3, 0.8, 0.95)),
            # The squares add up to 16, so that floats hold every fraction of the energy exactly.
            *((torch.tensor([2.0, 2, 2, 1, 1, 1, 1]), share) for share in (0.5, 0.78)),
        ],
        hint="Square the values, take their cumsum, and divide by the total. Count the entries still below `share`.",
        mistakes={
            "Energy is the sum of the squares of the singular values.": lambda s, p: rank_for_energy(s.sqrt(), p),
            "A rank that holds exactly `share` is enough.": lambda s, share: rank_for_energy(s, share + 1e-6),
            "That is an index. A rank counts from 1.": lambda s, share: rank_for_energy(s, share) - 1,
        },
    ),
    Exercise(
        data_aware_approximation,
        cases=lambda: [_layer(1), _layer(2)],
        hint="The outputs are weight @ inputs.T. With P their first `rank` left singular vectors, return P Pᵀ W.",
        mistakes={
            "That is the plain truncated SVD. Take the directions from the outputs, not from the weight.": (
                lambda weight, inputs, rank: data_aware_approximation(weight, torch.eye(5).double(), rank)
            ),
            "Those are the approximate outputs. Return the weight that gives them.": (
                lambda weight, inputs, rank: data_aware_approximation(weight, inputs, rank) @ inputs.T
            ),
        },
    ),
)
