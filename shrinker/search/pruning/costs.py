"""What a layer costs, in the terms of the user's targets."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

from shrinker.layers.calls import Call
from shrinker.passes.ranking import Cost
from shrinker.search.results import Result


def layer_cost(result: Result, calls: Mapping[str, Sequence[Call]], layer_latency: Cost) -> Cost:
    """Return the function that gives the cost of one call of a layer.

    That is its milliseconds. While the file is too large, it weighs time and bytes by how far each is off its target.
    The file takes longer than its layers do alone. That time goes on fetching weights and on passing values between
    layers, so it is divided among the layers by both.
    """
    all_calls = list(chain.from_iterable(calls.values()))
    weights = sum(call.weights for call in all_calls)
    values = sum(call.values for call in all_calls)
    overhead_ms = max(0, result.latency_ms - sum(map(layer_latency, all_calls)))
    time_weight = math.log(max(1, result.latency_ratio))
    size_weight = math.log(max(1, result.size_ratio))

    def cost(call: Call) -> float:
        ms = layer_latency(call) + overhead_ms * (call.weights / weights + call.values / values) / 2
        if not size_weight:
            return ms
        return time_weight * ms / result.latency_ms + size_weight * call.weights / weights

    return cost
