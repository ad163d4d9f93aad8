"""Ordering cuts by the divergence that they add for the cost that they save."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shrinker.layers.calls import Call
from shrinker.passes.base import Cut

Cost = Callable[[Call], float]
"""What one call of a layer costs, usually in milliseconds."""

_NEGLIGIBLE_SAVING = 1e-9  # of the goal: a rounding error


class ScoredCut(NamedTuple):
    cut: Cut
    divergence: float
    """What the cut adds when it is the only one."""


class Selection(NamedTuple):
    """At most one cut for each site, with the network's cost after them and the sum of their divergences."""

    cuts: list[Cut]
    cost: float
    divergence: float


class _Option(NamedTuple):
    """A cut, with the fraction of each of its layers' cost that it leaves."""

    cuts: list[Cut]
    divergence: float
    kept: dict[str, float]


_UNCUT = _Option([], 0.0, {})


def total_cost(calls: Mapping[str, Sequence[Call]], cost: Cost) -> float:
    """Return the cost of all calls of all layers."""
    return sum(cost(call) for layer_calls in calls.values() for call in layer_calls)


def deepening_selections(
    calls: Mapping[str, Sequence[Call]], sites: Sequence[Sequence[ScoredCut]], cost: Cost, goal: float
) -> Iterator[Selection]:
    """Yield ever cheaper selections, until the cost is at most `goal` or nothing more can be saved.

    Each step makes or deepens the one cut that adds the least divergence for its saving. Savings multiply: two cuts
    that each halve a layer's cost leave a quarter of it.
    """
    costs = {name: sum(map(cost, layer_calls)) for name, layer_calls in calls.items()}
    options = [[_option(scored, costs, cost) for scored in site if scored.divergence < math.inf] for site in sites]
    taken: dict[int, _Option] = {}
    while (excess := sum(costs.values()) - goal) > 0:
        best = None
        lowest_ratio = math.inf
        for site, site_options in enumerate(options):
            current = taken.get(site, _UNCUT)
            for option in site_options:
                new_costs = _costs_after(costs, current, option)
                saving = sum(costs[name] - new_cost for name, new_cost in new_costs.items())
                if saving <= _NEGLIGIBLE_SAVING * goal:
                    continue
                ratio = (option.divergence - current.divergence) / min(saving, excess)
                if ratio < lowest_ratio:
                    lowest_ratio = ratio
                    best = (site, option, new_costs)
        if best is None:
            return
        site, option, new_costs = best
        taken[site] = option
        costs |= new_costs
        cuts = [cut for chosen in taken.values() for cut in chosen.cuts]
        yield Selection(cuts, sum(costs.values()), sum(chosen.divergence for chosen in taken.values()))


def _option(scored: ScoredCut, costs: Mapping[str, float], cost: Cost) -> _Option:
    kept = {name: sum(map(cost, layer_calls)) / costs[name] for name, layer_calls in scored.cut.calls.items()}
    return _Option([scored.cut], scored.divergence, kept)


def _costs_after(costs: Mapping[str, float], current: _Option, new: _Option) -> dict[str, float]:
    """Return the costs of a site's layers if `new` replaces `current`. A layer that was removed stays at zero."""
    return {
        name: costs[name] * kept / current.kept.get(name, 1) if costs[name] else 0.0 for name, kept in new.kept.items()
    }
