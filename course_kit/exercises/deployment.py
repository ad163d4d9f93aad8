"""Lesson 07's exercises."""

import math
from itertools import pairwise

from course_kit.exercises.checking import Exercise


def overall_speed_up(share: float, factor: float) -> float:
    return 1 / (1 - share + share / factor)


def tail_latency(readings: list[float], percent: float) -> float:
    return sorted(readings)[math.ceil(percent * len(readings) / 100) - 1]


def best_within(accuracies: list[float], latencies: list[float], budget: float) -> int:
    allowed = [index for index, latency in enumerate(latencies) if latency <= budget]
    return max(allowed, key=lambda index: (accuracies[index], -latencies[index]), default=-1)


def _first_best(accuracies: list[float], latencies: list[float], budget: float) -> int:
    return max((i for i, ms in enumerate(latencies) if ms <= budget), key=accuracies.__getitem__, default=-1)


def pareto_front(points: dict[str, tuple[float, float]]) -> list[str]:
    front: list[str] = []
    for name in sorted(points, key=lambda name: (points[name][0], -points[name][1])):
        if not front or points[name][1] > points[front[-1]][1]:
            front.append(name)
    return front


_POINTS = {"a": (30, 91), "b": (10, 85), "c": (50, 91), "d": (10, 88), "e": (20, 86), "f": (25, 87), "g": (70, 93)}


def _beats_its_neighbour(points: dict[str, tuple[float, float]]) -> list[str]:
    order = sorted(points, key=lambda name: (points[name][0], -points[name][1]))
    return [order[0], *(name for before, name in pairwise(order) if points[name][1] > points[before][1])]


EXERCISES = (
    Exercise(
        pareto_front,
        cases=lambda: [(dict(_POINTS),), ({"x": (5, 70), "y": (2, 80)},)],
        hint="Sort the names by (cost, -accuracy). Walk up that list, and keep each one that sets a new best accuracy.",
        mistakes={
            "List them from the lowest cost to the highest.": lambda points: pareto_front(points)[::-1],
            "Compare with the best accuracy so far, not with the model just before.": _beats_its_neighbour,
            "A model that costs more and is no more accurate is dominated.": (
                lambda points: pareto_front({n: (cost, score + cost / 1e6) for n, (cost, score) in points.items()})
            ),
            "Of two that cost the same, only the more accurate belongs.": (
                lambda points: pareto_front({n: (cost + score / 1e6, score) for n, (cost, score) in points.items()})
            ),
        },
        is_strict=True,
    ),
    Exercise(
        overall_speed_up,
        cases=lambda: [(0.8, 4.0), (0.5, 100.0)],
        hint="Call the old time 1. The new time is the untouched part, plus the other part divided by the factor.",
        mistakes={
            "That is the new time. The speed-up is the old time divided by it.": lambda s, f: 1 - s + s / f,
            "Times add up, and speeds do not. Work out the new time first.": lambda s, f: 1 - s + s * f,
            "The untouched part still takes its time.": lambda s, f: f / s,
        },
    ),
    Exercise(
        tail_latency,
        cases=lambda: [([5, 1, 40, 2, 4, 3, 9, 6, 8, 7], percent) for percent in (50, 85, 87, 90, 90.5)],
        hint="Sort the readings. Counted from 1, the position is their number * percent / 100, rounded up.",
        mistakes={
            "Sort the readings first.": lambda readings, p: readings[math.ceil(p * len(readings) / 100) - 1],
            "One too far where the position is a whole number: positions count from 1, and indices from 0.": (
                lambda readings, p: sorted(readings)[int(p * len(readings) / 100)]
            ),
            "`round` may round the position down, and then too few readings are covered. Use `math.ceil`.": (
                lambda readings, p: sorted(readings)[round(p * len(readings) / 100) - 1]
            ),
            "Round the position up, or too few readings are covered.": (
                lambda readings, p: sorted(readings)[int(p * len(readings) / 100) - 1]
            ),
        },
    ),
    Exercise(
        best_within,
        cases=lambda: [([92.7, 91.5, 91.5, 88.0], [50, 30, 20, 10], budget) for budget in (50, 35, 15, 5)],
        hint="Keep the indices that meet the budget, and take the maximum with the key (accuracy, -latency).",
        mistakes={
            "A model that takes exactly the budget meets it.": lambda a, ms, budget: best_within(a, ms, budget - 1e-9),
            "Of two equally accurate models, take the faster.": _first_best,
            "That is the fastest. Speed beyond the budget buys nothing: take the most accurate.": (
                lambda _, ms, budget: ms.index(min(ms)) if min(ms) <= budget else -1
            ),
        },
    ),
)
