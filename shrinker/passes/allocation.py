"""One format for each matrix: a knapsack problem with several choices for each item, solved exactly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from shrinker.passes.rounding.store import FORMATS

Prices = Mapping[str, Mapping[str, float]]
"""By matrix and by format."""


@dataclass(frozen=True)
class Budget:
    prices: Prices
    most: float
    fixed: float = 0
    """What is paid whatever the formats are."""


def total(prices: Prices, formats: Mapping[str, str]) -> float:
    return sum(prices[name][format] for name, format in formats.items())


def least_costly(costs: Prices, budgets: Sequence[Budget]) -> dict[str, str] | None:
    """The least divergence within every budget, or None if nothing fits."""
    return _solve(costs, budgets, stretch=(1, 1), weight=0)


def nearest(costs: Prices, most_cost: float, budgets: Sequence[Budget]) -> dict[str, str] | None:
    """Within `most_cost`, the mix for which the budgets would have to stretch least, or could shrink most."""
    return _solve(costs, budgets, stretch=(0, np.inf), weight=1e3, most_cost=most_cost)


def _solve(
    costs: Prices, budgets: Sequence[Budget], stretch: tuple[float, float], weight: float, most_cost: float = np.inf
) -> dict[str, str] | None:
    """The unknowns are a 0 or 1 for each matrix and format, and last the factor by which the budgets stretch."""
    names, choices = list(costs), len(costs) * len(FORMATS)

    def row(prices: Prices) -> np.ndarray:
        return np.array([prices[name][format] for name in names for format in FORMATS], dtype=float)

    scale = row(costs).sum() or 1
    one_each = np.kron(np.eye(len(names)), np.ones(len(FORMATS)))
    rules = [
        LinearConstraint(np.c_[one_each, np.zeros(len(names))], 1, 1),
        LinearConstraint(np.r_[row(costs) / scale, 0], ub=most_cost / scale),
        # A hair is kept back for the solver's tolerance.
        *(LinearConstraint(np.r_[row(b.prices) / b.most, -1], ub=-b.fixed / b.most - 2e-6) for b in budgets),
    ]
    limits = Bounds(np.r_[np.zeros(choices), stretch[0]], np.r_[np.ones(choices), stretch[1]])
    solved = milp(
        np.r_[row(costs) / scale, weight],
        constraints=rules,
        integrality=np.r_[np.ones(choices), 0],
        bounds=limits,
        options={"mip_rel_gap": 1e-3, "time_limit": 10},
    )
    if solved.x is None:
        return None
    return {
        name: FORMATS[each.argmax()] for name, each in zip(names, solved.x[:-1].reshape(len(names), -1), strict=True)
    }
