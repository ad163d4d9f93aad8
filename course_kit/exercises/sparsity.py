"""Lesson 09's exercises."""

from collections.abc import Callable

import torch
from torch import Tensor

from course_kit.exercises.checking import Exercise


def n_of_m_mask(weight: Tensor, n: int, m: int) -> Tensor:
    groups = weight.abs().reshape(-1, m)
    largest = groups.topk(n, dim=1).indices
    return torch.zeros_like(groups, dtype=torch.bool).scatter(1, largest, True).reshape(weight.shape)


def csr_bytes(rows: int, nonzeros: int) -> int:
    return 4 * nonzeros + 4 * nonzeros + 4 * (rows + 1)


def lamp_scores(weights: Tensor) -> Tensor:
    squares, order = weights.square().sort(descending=True)
    return torch.empty_like(squares).scatter(0, order, squares / squares.cumsum(dim=0))


def _matrix() -> Tensor:
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(0))


def to_csr(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    values, columns, pointers = [], [], [0]
    for row in matrix:
        places = row.nonzero().flatten()
        values.append(row[places])
        columns.append(places)
        pointers.append(pointers[-1] + len(places))
    return torch.cat(values), torch.cat(columns), torch.tensor(pointers)


def _with_pointers(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """Return `to_csr` with a change to its row pointers."""
    return lambda matrix: (*to_csr(matrix)[:2], change(to_csr(matrix)[2]))


EXERCISES = (
    Exercise(
        to_csr,
        cases=lambda: [(torch.tensor([[0, 2.5, 0, -1], [0, 0, 0, 0], [4, 0, 3, 7]]),), (torch.eye(3, 2).flip(1),)],
        hint="Go row by row. row.nonzero() gives its columns, and the next pointer is the last one plus their number.",
        mistakes={
            "The pointers start with a 0.": _with_pointers(lambda pointers: pointers[1:]),
            "One more pointer marks the end of the last row.": _with_pointers(lambda pointers: pointers[:-1]),
            "Those are the rows' lengths. A pointer is the sum of the lengths before it.": _with_pointers(torch.diff),
            "An empty row needs a pointer too.": _with_pointers(torch.unique),
            "Negative values are not zero.": lambda matrix: to_csr(matrix.relu()),
        },
        is_strict=True,
    ),
    Exercise(
        csr_bytes,
        cases=lambda: [(64, 1000), (10, 0)],
        hint="Each non-zero needs its value and its column. The row pointers mark where each row starts, and the end.",
        mistakes={
            "Each value also needs its column.": lambda rows, nonzeros: 4 * nonzeros + 4 * (rows + 1),
            "The row pointers are missing.": lambda _, nonzeros: 8 * nonzeros,
            "One more pointer marks the end of the last row.": lambda rows, nonzeros: 8 * nonzeros + 4 * rows,
            "That counts numbers. Each takes four bytes.": lambda rows, nonzeros: 2 * nonzeros + rows + 1,
        },
    ),
    Exercise(
        n_of_m_mask,
        cases=lambda: [(_matrix(), 2, 4), (_matrix(), 1, 4), (_matrix(), 3, 8), (_matrix().view(4, 16), 2, 4)],
        hint="Reshape to (-1, m), find each row's n largest sizes with topk, and scatter True to those places.",
        mistakes={
            "Rank by size: a large negative weight matters too.": lambda w, n, m: n_of_m_mask(w - w.min(), n, m),
            "True marks what stays.": lambda w, n, m: ~n_of_m_mask(w, n, m),
            "n is how many stay, not how many go.": lambda w, n, m: n_of_m_mask(w, m - n, m),
            "The groups run along each row, not down the columns.": lambda w, n, m: n_of_m_mask(w.T, n, m).T,
        },
    ),
    Exercise(
        lamp_scores,
        cases=lambda: [(torch.tensor([1.0, -3, 2]),), (_matrix()[0],)],
        hint="Sort the squares from the largest down, divide by their cumsum, and put them back in the first order.",
        mistakes={
            "The scores are sorted. Put each back in its weight's place.": (
                lambda weights: lamp_scores(weights).sort(descending=True).values
            ),
            "Divide by the sum over this weight and the larger ones, not over all.": (
                lambda weights: weights.square() / weights.square().sum()
            ),
            "Square the weights.": lambda weights: lamp_scores(weights.abs().sqrt()),
        },
    ),
)
