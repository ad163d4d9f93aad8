"""Reading a study's rows: selecting a method's runs, and telling a real gap from the spread between seeds."""

import math
import statistics
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scipy import stats

from shrinker.core import CourseError
from shrinker.core.tables import Table


class _SeededResults(list[Any]):
    """Results that remember their seeds, so that `gap` can pair them."""

    seeds: Sequence[int] = ()


def per_seed(rows: Iterable[Mapping[str, Any]], figure: str = "test_accuracy", **settings: Any) -> list[Any]:
    """Return the result named `figure` of the runs that have these `settings`, in the order of their seeds."""
    chosen = [row for row in rows if all(row["settings"].get(name) == value for name, value in settings.items())]
    seeds = [row["settings"]["seed"] for row in chosen]
    if not chosen or len(set(seeds)) < len(seeds):
        cause = "Several runs with one seed have" if chosen else "No run has"
        raise CourseError(f'{cause} the settings {settings}.\nLook at a row\'s "settings", and select one method.')
    chosen.sort(key=lambda row: row["settings"]["seed"])
    results = _SeededResults(row[figure] for row in chosen)
    results.seeds = sorted(seeds)
    return results


@dataclass(frozen=True)
class Gap:
    """A difference of means, and the half-width of its 95% interval. One seed gives an infinite margin."""

    mean: float
    margin: float

    def verdict(self, within: float | None = None) -> str:
        """Say whether the gap is above zero or, with `within`, whether it is no further than that from zero."""
        low, high = self.mean - self.margin, self.mean + self.margin
        if within is None:
            held, failed = low > 0, high < 0
        else:
            held, failed = -within < low and high < within, low > within or high < -within
        if held:
            return "held here"
        return "did not hold" if failed else "too close to call"

    def __str__(self) -> str:
        return f"{self.mean:+.2f} ± {self.margin:.2f}" if math.isfinite(self.margin) else f"{self.mean:+.2f} (one seed)"


def gap(first: Sequence[float], second: Sequence[float]) -> Gap:
    """Return how far the mean of `first` lies above that of `second`.

    Two lists from `per_seed` that have the same seeds get the paired t-test's interval. Any others get Welch's.
    """
    difference = statistics.fmean(first) - statistics.fmean(second)
    if min(len(first), len(second)) < 2:
        return Gap(difference, math.inf)
    if len(set(first)) == len(set(second)) == 1:
        return Gap(difference, 0.0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss occurred")  # one method's seeds all agree
        if isinstance(first, _SeededResults) and isinstance(second, _SeededResults) and first.seeds == second.seeds:
            interval = stats.ttest_rel(first, second).confidence_interval()
        else:
            interval = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    margin = float(interval.high - interval.low) / 2
    return Gap(difference, margin if math.isfinite(margin) else 0.0)  # every seed gave the same difference


def summary(
    caption: str, arms: Mapping[str, Sequence[float]], more: Mapping[str, Sequence[object]] | None = None
) -> Table:
    """Return a table of each method's mean test accuracy and range. `more` adds columns, with a cell per method."""
    more = more or {}
    rows = []
    for (name, results), *more_cells in zip(arms.items(), *more.values(), strict=True):
        spread = f"{min(results):.2f} to {max(results):.2f}"
        rows.append((name, len(results), f"{statistics.fmean(results):.2f}%", spread, *more_cells))
    return Table(caption, ["arm", "seeds", "mean test accuracy", "range over seeds", *more], rows)
