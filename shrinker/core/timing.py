"""Measuring how long calls take. A call that queues work on a GPU must wait for that work before it returns."""

import statistics
import time
from collections.abc import Callable, Sequence

from shrinker import tuning

SHORTEST_TIME = 1e-9  # the floor for a time that is divided by, since a coarse clock can measure zero

Clock = Callable[[], float]
"""Returns the time in seconds, from any fixed moment."""


def time_call(call: Callable[[], object], clock: Clock = time.perf_counter, least_seconds: float = 0) -> float:
    """Return the seconds that `call` takes: the median of as many calls as fill `least_seconds`, or of one.

    A first call is not counted. It brings the code and the weights into the cache.
    """
    call()
    durations: list[float] = []
    total = 0.0
    while not durations or total < least_seconds:
        started = clock()
        call()
        durations.append(clock() - started)
        total += durations[-1]
    return statistics.median(durations)


def benchmark(calls: Sequence[Callable[[], object]], seconds: float, clock: Clock = time.perf_counter) -> list[float]:
    """Return each call's median time in milliseconds. The calls take turns, so that a busy moment slows all alike."""
    turns: list[list[float]] = [[] for _ in calls]
    deadline = clock() + seconds
    while len(turns[0]) < tuning.FEWEST_TURNS or clock() < deadline:
        for call, durations in zip(calls, turns, strict=True):
            durations.append(time_call(call, clock, tuning.TURN_SECONDS))
    return [1000 * statistics.median(durations) for durations in turns]
