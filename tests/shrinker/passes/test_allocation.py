import itertools
import random

import pytest

from shrinker.passes.allocation import Budget, allocate, allocate_within_cost, total


def problem(seed):
    """Return costs, two budgets and every allocation, for five items with three choices each."""
    generator = random.Random(seed)

    def table(**typical):
        return {item: {choice: generator.uniform(1, 9) * typical[choice] for choice in typical} for item in "abcde"}

    costs = table(low=1, middle=0.25, high=0.01)
    sizes = table(low=4.5, middle=5.5, high=8.5)
    times = table(low=1, middle=2, high=1.5)
    combinations = itertools.product(*costs.values())
    allocations = [dict(zip(costs, choices, strict=True)) for choices in combinations]
    return costs, [Budget(sizes, 150, fixed=10), Budget(times, 40)], allocations


def fullest(budgets, allocation):
    return max((total(budget.usage, allocation) + budget.fixed) / budget.limit for budget in budgets)


@pytest.mark.parametrize("seed", range(4))
def test_the_solver_agrees_with_trying_every_allocation(seed):
    costs, budgets, allocations = problem(seed)
    least_cost = min(total(costs, allocation) for allocation in allocations if fullest(budgets, allocation) <= 1)
    best = allocate(costs, budgets)
    assert fullest(budgets, best) <= 1 and total(costs, best) == pytest.approx(least_cost, rel=2e-3)

    least_full = min(fullest(budgets, allocation) for allocation in allocations if total(costs, allocation) <= 5)
    nearest = allocate_within_cost(costs, 5, budgets)
    assert total(costs, nearest) <= 5 and fullest(budgets, nearest) == pytest.approx(least_full, rel=3e-3)


def test_items_may_have_different_choices_and_a_budget_may_be_used_exactly():
    costs = {"fixed": {"only": 1}, "small": {"off": 2, "on": 0}, "large": {"none": 9, "half": 5, "all": 0}}
    sizes = {"fixed": {"only": 1}, "small": {"off": 0, "on": 1}, "large": {"none": 0, "half": 4, "all": 8}}
    assert allocate(costs, [Budget(sizes, 9)]) == {"fixed": "only", "small": "off", "large": "all"}
    assert allocate(costs, [Budget(sizes, 8)]) == {"fixed": "only", "small": "on", "large": "half"}


def test_nothing_is_returned_where_nothing_fits():
    costs, (sizes, _), _ = problem(0)
    assert allocate(costs, [Budget(sizes.usage, 10)]) is None
    assert allocate_within_cost(costs, 1e-3, [sizes]) is None
