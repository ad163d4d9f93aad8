import itertools
import random

import pytest

from shrinker.passes.allocation import Budget, least_costly, nearest, total
from shrinker.passes.rounding.store import FORMATS


def problem(seed):
    draw = random.Random(seed).uniform
    costs, sizes, times = (
        {name: dict(zip(FORMATS, (draw(1, 9) * each for each in shares), strict=True)) for name in "abcde"}
        for shares in ((1, 0.25, 0.01), (4.5, 5.5, 8.5), (1, 2, 1.5))
    )
    mixes = [dict(zip(costs, each, strict=True)) for each in itertools.product(FORMATS, repeat=len(costs))]
    return costs, [Budget(sizes, 150, 10), Budget(times, 40)], mixes


def stretch(budgets, mix):
    return max((total(each.prices, mix) + each.fixed) / each.most for each in budgets)


@pytest.mark.parametrize("seed", range(4))
def test_the_solver_agrees_with_trying_every_mix(seed):
    costs, budgets, mixes = problem(seed)
    least = min(total(costs, each) for each in mixes if stretch(budgets, each) <= 1)
    best = least_costly(costs, budgets)
    assert stretch(budgets, best) <= 1 and total(costs, best) == pytest.approx(least, rel=2e-3)
    near = nearest(costs, 5, budgets)
    expected = min(stretch(budgets, each) for each in mixes if total(costs, each) <= 5)
    assert total(costs, near) <= 5 and stretch(budgets, near) == pytest.approx(expected, rel=3e-3)


def test_nothing_is_returned_where_nothing_fits():
    costs, (sizes, _), _ = problem(0)
    assert least_costly(costs, [Budget(sizes.prices, 10)]) is None and nearest(costs, 1e-3, [sizes]) is None
