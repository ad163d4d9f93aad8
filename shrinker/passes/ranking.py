"""Ordering cuts by the divergence that they add for the cost that they save."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from shrinker.layers.calls import Call
from shrinker.passes.base import Cut

Cost = Callable[[Call], float]
"""What one call of a layer costs, usually in milliseconds."""

_NEGLIGIBLE_SAVING = 1e-9  # of the goal: a rounding error


class ScoredCut(NamedTuple):
    """A cut, and the divergence that it adds when it is the only one."""

    cut: Cut
    divergence: float


class Selection(NamedTuple):
    """At most one cut for each site, with the network's cost after them and the sum of their divergences."""

    cuts: list[Cut]
    cost: float
    divergence: float


class _Option(NamedTuple):
    """A scored cut, with the fraction of each of its layers' cost that it leaves."""

    cut: Cut
    divergence: float
    kept: dict[str, float]


class _Step(NamedTuple):
    """Taking `option` at a site, in place of any that was taken there before."""

    site: int
    option: _Option
    new_costs: dict[str, float]
    saving: float
    added_divergence: float


def total_cost(calls: Mapping[str, Sequence[Call]], cost: Cost) -> float:
    """Return the cost of all calls of all layers."""
    return sum(map(cost, chain.from_iterable(calls.values())))


def deepening_selections(
    calls: Mapping[str, Sequence[Call]], sites: Sequence[Sequence[ScoredCut]], cost: Cost, goal: float
) -> Iterator[Selection]:
    """Yield ever cheaper selections, until the cost is at most `goal` or nothing more can be saved.

    Each step makes or deepens the one cut that adds the least divergence for its saving. Savings multiply: two cuts
    that each halve a layer's cost leave a quarter of it.
    """
    costs = {name: sum(map(cost, layer_calls)) for name, layer_calls in calls.items()}
    options = [_options(site, costs, cost) for site in sites]
    taken: dict[int, _Option] = {}
    while (excess := sum(costs.values()) - goal) > 0:
        steps = [step for step in _possible_steps(options, taken, costs) if step.saving > _NEGLIGIBLE_SAVING * goal]
        if not steps:
            return
        # A saving beyond the goal is worth nothing, so that the last cut is no deeper than it must be.
        best = min(steps, key=lambda step: step.added_divergence / min(step.saving, excess))
        taken[best.site] = best.option
        costs |= best.new_costs
        cuts = [option.cut for option in taken.values()]
        divergence = sum(option.divergence for option in taken.values())
        yield Selection(cuts, sum(costs.values()), divergence)


def _options(site: Sequence[ScoredCut], costs: Mapping[str, float], cost: Cost) -> list[_Option]:
    """Return the cuts of one site whose divergence is finite. `costs` are those of the layers before any cut."""
    options = []
    for cut, divergence in site:
        if divergence < math.inf:
            kept = {name: sum(map(cost, layer_calls)) / costs[name] for name, layer_calls in cut.calls.items()}
            options.append(_Option(cut, divergence, kept))
    return options


def _possible_steps(
    options: Sequence[Sequence[_Option]], taken: Mapping[int, _Option], costs: Mapping[str, float]
) -> Iterator[_Step]:
    """Yield a step for every option of every site. `costs` are those of the layers after the `taken` options."""
    for site, site_options in enumerate(options):
        kept_so_far = taken[site].kept if site in taken else {}
        divergence_so_far = taken[site].divergence if site in taken else 0.0
        for option in site_options:
            new_costs = _costs_after(costs, kept_so_far, option.kept)
            saving = sum(costs[name] - new_cost for name, new_cost in new_costs.items())
            yield _Step(site, option, new_costs, saving, option.divergence - divergence_so_far)


def _costs_after(
    costs: Mapping[str, float], kept_so_far: Mapping[str, float], kept: Mapping[str, float]
) -> dict[str, float]:
    """Return the costs of a site's layers if its cut leaves the fractions `kept`, and no longer `kept_so_far`."""
    new_costs = {}
    for name, fraction in kept.items():
        is_removed = not costs[name]
        new_costs[name] = 0.0 if is_removed else costs[name] * fraction / kept_so_far.get(name, 1)
    return new_costs
