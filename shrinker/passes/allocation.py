"""Making one choice for each item within budgets: the multiple-choice knapsack problem, as an integer program.

An item may be a layer, and its choices its number formats. A greedy search would take the best value for its price
first, which can leave no room for one large, sensitive layer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

CostTable = Mapping[str, Mapping[str, float]]
"""A number for each item and each of its choices. Items may have different choices."""
Allocation = dict[str, str]
"""The choice for each item."""

_MOST_SOLVER_SECONDS = 10  # after which the best allocation so far is taken
_OVERRUN_WEIGHT = 1e3  # against costs that add up to less than 1, which then only break ties
_OVERRUN_PRECISION = 1e-3


@dataclass(frozen=True)
class Budget:
    """A limit on one resource, such as bytes or milliseconds."""

    usage: CostTable
    limit: float
    fixed: float = 0
    """What is used whatever the choices are."""

    def fraction_used(self, allocation: Mapping[str, str]) -> float:
        """Return how much of the limit an allocation uses. Above 1 it does not fit."""
        return (total(self.usage, allocation) + self.fixed) / self.limit


def total(table: CostTable, allocation: Mapping[str, str]) -> float:
    """Return the sum of the table's entries for the chosen options."""
    return sum(table[item][choice] for item, choice in allocation.items())


def allocate(costs: CostTable, budgets: Sequence[Budget]) -> Allocation | None:
    """Return the allocation of the least total cost within every budget, or None if none fits."""
    variables = _Variables(costs)
    constraints = []
    for budget in budgets:
        available = budget.limit - budget.fixed - total(budget.usage, variables.defaults)
        constraints.append(LinearConstraint(variables.changes(budget.usage), ub=available))
    constraints.append(LinearConstraint(variables.alternatives_by_item(), ub=1))
    cost_changes = variables.changes(costs)
    solution = milp(
        cost_changes / (np.abs(cost_changes).max() or 1),  # the solver's tolerances are absolute
        constraints=constraints,
        integrality=1,
        bounds=Bounds(0, 1),
        options={"time_limit": _MOST_SOLVER_SECONDS},
    )
    return None if solution.x is None else variables.allocation(solution.x)


def allocate_within_cost(costs: CostTable, most_cost: float, budgets: Sequence[Budget]) -> Allocation | None:
    """Return the allocation within `most_cost` whose fullest budget is least full, or None if all cost more.

    It may exceed the budgets. The program has one further variable, the largest fraction of a budget that is used.
    """
    variables = _Variables(costs)
    scale = sum(sum(choices.values()) for choices in costs.values()) or 1
    cost_changes = variables.changes(costs) / scale
    available = (most_cost - total(costs, variables.defaults)) / scale
    constraints = [
        LinearConstraint(np.pad(variables.alternatives_by_item(), [(0, 0), (0, 1)]), ub=1),
        LinearConstraint(np.append(cost_changes, 0), ub=available),
    ]
    for budget in budgets:
        fraction_changes = variables.changes(budget.usage) / budget.limit
        default_fraction = budget.fraction_used(variables.defaults)
        constraints.append(LinearConstraint(np.append(fraction_changes, -1), ub=-default_fraction))
    ones = np.ones(len(cost_changes))
    solution = milp(
        np.append(cost_changes, _OVERRUN_WEIGHT),
        constraints=constraints,
        integrality=np.append(ones, 0),
        bounds=Bounds(0, np.append(ones, np.inf)),
        options={"mip_rel_gap": _OVERRUN_PRECISION, "time_limit": _MOST_SOLVER_SECONDS},
    )
    return None if solution.x is None else variables.allocation(solution.x[:-1])


class _Variables:
    """An item's first choice is its default. Each other choice has a variable, which is 1 if it is taken instead."""

    def __init__(self, costs: CostTable) -> None:
        self.defaults: Allocation = {}
        self._alternatives: list[tuple[str, str]] = []
        for item, choices in costs.items():
            default, *others = choices
            self.defaults[item] = default
            self._alternatives += [(item, choice) for choice in others]

    def changes(self, table: CostTable) -> np.ndarray:
        """Return what each variable adds to the table's total when it is 1."""
        changes = [table[item][choice] - table[item][self.defaults[item]] for item, choice in self._alternatives]
        return np.array(changes, dtype=float)

    def alternatives_by_item(self) -> np.ndarray:
        """Return a matrix, items x variables, that counts how many of each item's alternatives are taken."""
        owners = np.array([item for item, _ in self._alternatives])
        return np.array([owners == item for item in self.defaults], dtype=float)

    def allocation(self, values: np.ndarray) -> Allocation:
        """Return the choices that the solver's values stand for."""
        taken = [alternative for alternative, value in zip(self._alternatives, values, strict=True) if value > 0.5]
        return self.defaults | dict(taken)
