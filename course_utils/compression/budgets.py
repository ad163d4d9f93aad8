"""FLOPs budgets, as people write them."""

import math

from shrinker.core import CourseError

_UNITS = {"k": 1e3, "m": 1e6, "g": 1e9}
_SMALLEST_BUDGET = 100  # a number such as 0.5, 60 or 74 has lost its unit


def flops_budget(budget: float | str, dense_flops: int) -> float:
    """Return the FLOPs that a number (60e6, "60M") or a percentage of the dense model's ("74%") stands for."""
    text = str(budget).strip().lower()
    unit = {**_UNITS, "%": dense_flops / 100}.get(text[-1:])
    try:
        flops = float(text[:-1]) * unit if unit else float(text)
    except ValueError:
        flops = math.nan
    if not _SMALLEST_BUDGET < flops < math.inf:
        raise CourseError(
            f"{budget!r} is not a FLOPs budget.\nGive a positive count such as 60e6 or 60M, or a fraction such as 74%."
        )
    if flops >= dense_flops:
        raise CourseError(
            f"There is nothing to prune: the model has {in_millions(dense_flops)} FLOPs, "
            f"which already fits a budget of {in_millions(flops)}.\nLower the budget, for example to 74%."
        )
    return flops


def in_millions(flops: float) -> str:
    """Format a count of FLOPs, such as 40.0M. A small one is written out."""
    return f"{flops / 1e6:.1f}M" if flops >= 1e5 else f"{flops:,.0f}"
