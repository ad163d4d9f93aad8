"""A search's candidates, as their metric against their latency."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from shrinker.core.targets import Targets
from shrinker.report.style import COLORS, as_png, styled
from shrinker.tasks.base import Wording


def candidates_png(report: Mapping[str, Any], wording: Wording, latency_unit: str) -> tuple[bytes, str]:
    """Return the picture of a report, and its alt text."""
    targets = report["targets"]
    original = report["original"]
    best = report["chosen"]
    key = f"validation_{wording.metric}"
    others = [entry for entry in report["candidates"] if entry["number"] != best["number"]]
    accepted = [entry for entry in others if entry["within_max_drop"]]
    rejected = [entry for entry in others if not entry["within_max_drop"]]
    with styled(f"Every candidate ({report['dataset']})", (8.5, 4)) as canvas:
        axes = canvas.subplots()
        _scatter(axes, [original], key, label="original", color=COLORS["baseline"], marker="s")
        _scatter(axes, accepted, key, label="within the limit", color=COLORS["fine-tuning"])
        _scatter(axes, rejected, key, label="not surely within it", color=COLORS["control"], marker="x")
        _scatter(axes, [best], key, label="chosen, with its 95% interval", color=COLORS["pruning"], marker="*", s=160)
        low, high = (wording.value_after(original[key], drop) for drop in best["drop_interval"])
        axes.vlines(best["latency_ms"], low, high, color=COLORS["pruning"], linewidth=1)
        limit = wording.value_after(original[key], targets["max_drop"])
        axes.axhline(limit, color="black", linestyle="--", linewidth=1, label="the limit")
        most_ms = Targets(**targets).most_ms(original["latency_ms"])
        if math.isfinite(most_ms):
            axes.axvline(most_ms, color="black", linestyle=":", linewidth=1.5, label="the latency target")
        axes.set_xlabel(f"latency at batch {targets['batch']} ({latency_unit})")
        axes.set_ylabel(f"validation {wording.metric} {wording.metric_unit}")
        _use_log_scale(axes)
        canvas.legend(loc="outside right center")
        alt = f"Validation {wording.metric} against latency, for the original and each candidate. {report['answer']}"
        return as_png(canvas), alt


def _scatter(axes: Axes, entries: Sequence[Mapping[str, Any]], key: str, **look: Any) -> None:
    """Draw each entry as a point with its number."""
    if entries:
        axes.scatter([entry["latency_ms"] for entry in entries], [entry[key] for entry in entries], zorder=3, **look)
    for entry in entries:
        point = (entry["latency_ms"], entry[key])
        axes.annotate(entry["number"], point, xytext=(7, 4), textcoords="offset points", fontsize=8)


def _use_log_scale(axes: Axes) -> None:
    """Make the x axis logarithmic, with plain numbers as its labels."""
    axes.set_xscale("log")
    left, right = axes.get_xlim()
    axes.set_xlim(left / 1.2, right * 1.2)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if right < 30 * left else (1, 3)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
