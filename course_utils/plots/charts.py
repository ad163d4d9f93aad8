"""Charts that several lessons and the report share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from torch import Tensor

from course_utils._system.settings import BUNDLED
from course_utils.lesson.scoreboard import Scoreboard
from course_utils.plots.style import figure, show
from course_utils.storage.training_state import Check
from shrinker.core import CourseError
from shrinker.loading.images.splits import ImageData
from shrinker.report.style import COLORS, as_png, styled

DIAGRAM_FOLDER = BUNDLED / "data" / "diagrams"
# The first word found in a model's name gives its colour.
_TECHNIQUES = {
    "control": "control",
    "int8": "quantization",
    "fp4": "quantization",
    "svd": "low rank",
    "tucker": "low rank",
    "quantiz": "quantization",
    "compact": "quantization",
    "tiny": "low rank",
    "distil": "distillation",
    "fine": "fine-tuning",
    "prun": "pruning",
    "subnet": "pruning",
    "mask": "pruning",
    "sparse": "pruning",
    "baseline": "baseline",
}
_MARKERS = "os^v"
_IMAGES_PER_ROW = 10


def color_of(name: str) -> str:
    """Return the colour of the technique that a model's name mentions."""
    for word, technique in _TECHNIQUES.items():
        if word in name.lower():
            return COLORS[technique]
    return COLORS["control"]


def diagram(name: str) -> None:
    """Show one of the course's explanatory drawings."""
    files = {path.stem.replace("_", " "): path for path in sorted(DIAGRAM_FOLDER.glob("*.png"))}
    if name not in files:
        raise CourseError(f"There is no diagram {name!r}.\nChoose one of: {', '.join(files)}.")
    show(files[name].read_bytes(), files[name].with_suffix(".txt").read_text(encoding="utf-8").strip())


def curves(histories: Mapping[str, Sequence[Check]], data: ImageData | str, title: str = "Training") -> None:
    """Plot each run's training loss and validation accuracy against the epoch."""
    ends = "; ".join(f"{name} ends at {checks[-1].validation_accuracy:.1f}%" for name, checks in histories.items())
    alt = f"Training loss and validation accuracy against the epoch. {ends}."
    with figure(title, data, alt=alt, columns=2, size=(8.5, 3.4)) as (left, right):
        used: list[str] = []
        for name, checks in histories.items():
            color = color_of(name)
            marker = _MARKERS[used.count(color) % len(_MARKERS)]  # tells runs of one colour apart
            style = {"color": color, "marker": marker, "ls": "--" if color in used else "-"}
            used.append(color)
            epochs = [check.epoch for check in checks]
            left.plot(epochs, [check.training_loss for check in checks], label=name, **style)
            right.plot(epochs, [check.validation_accuracy for check in checks], **style)
        left.set(xlabel="epoch", ylabel="training loss (cross-entropy)")
        right.set(xlabel="epoch", ylabel="validation accuracy (%)")


def seed_dots(
    axes: Axes, arms: Mapping[str, Sequence[float]], technique: str, label: str = "test accuracy (%)"
) -> None:
    """Draw a row for each method in `arms`, with a dot for each seed and a bar at the mean. Controls are grey."""
    for row, (name, values) in enumerate(arms.items()):
        color = COLORS["control" if "control" in name else technique]
        axes.plot(values, [row] * len(values), "o", color=color, markersize=7, alpha=0.7)
        axes.plot(sum(values) / len(values), row, "k|", markersize=18)
    axes.set_yticks(range(len(arms)), list(arms), parse_math=False)
    axes.set(xlabel=f"{label}: a dot for each seed", ylim=(len(arms) - 0.5, -0.5))


def images(pictures: Tensor, captions: Sequence[str], data: ImageData | str | None, title: str) -> None:
    """Show a batch of images, as bytes or in [0, 1], in rows of ten."""
    rows = math.ceil(len(pictures) / _IMAGES_PER_ROW)
    alt = f"{len(pictures)} small images, captioned: {', '.join(' '.join(text.split()) for text in captions)}."
    with figure(title, data, alt=alt, rows=rows, columns=_IMAGES_PER_ROW, size=(9.5, 0.4 + 1.3 * rows)) as grid:
        for axes in grid.flat:
            axes.set_axis_off()
        for axes, picture, caption in zip(grid.flat, pictures.cpu(), captions, strict=False):
            axes.imshow(picture.permute(1, 2, 0))
            axes.set_title(caption, fontsize=8, parse_math=False)


def scores(board: Scoreboard) -> None:
    """Plot a scoreboard: accuracy with its interval, FLOPs, size and latency."""
    show(*scores_png(board))


def scores_png(board: Scoreboard) -> tuple[bytes, str]:
    """Return the chart of `scores` as a PNG file's content, and its alt text."""
    names = [score.name for score in board.scores]
    costs = {
        "FLOPs (millions)": ([score.flops / 1e6 for score in board.scores], "{:.1f}"),
        "size (KiB)": ([score.bytes / 1024 for score in board.scores], "{:,.0f}"),
        "latency (ms)": ([score.latency_ms for score in board.scores], "{:.3g}"),
    }
    with styled(f"Scoreboard ({board.dataset})", (9.5, 1.3 + 0.45 * len(names))) as canvas:
        panels: Any = canvas.subplots(1, 4, sharey=True, width_ratios=[2.2, 1, 1, 1])
        for row, score in enumerate(board.scores):
            value = score.test_accuracy
            low, high = board.interval(score)
            spread = [[max(0, value - low)], [max(0, high - value)]]
            panels[0].errorbar(value, row, xerr=spread, fmt="o", capsize=3, color=color_of(score.name))
            panels[0].annotate(f"{value:.1f}", (high, row), (5, 0), textcoords="offset points", va="center")
        panels[0].set(xlabel="test accuracy (%), 95% interval", xmargin=0.2)
        panels[0].set_yticks(range(len(names)), names, parse_math=False)
        for axes, (label, (values, pattern)) in zip(panels[1:], costs.items(), strict=True):
            bars = axes.barh(range(len(names)), values, height=0.6, color=[color_of(name) for name in names])
            axes.bar_label(bars, fmt=pattern.format, padding=3)
            axes.set(xlabel=label, xmargin=0.55, xticks=[])
            axes.grid(False)
        panels[0].invert_yaxis()
        summary = "; ".join(f"{s.name}: {s.test_accuracy:.1f}% at {s.flops / 1e6:.1f}M FLOPs" for s in board.scores)
        return as_png(canvas), f"Accuracy, FLOPs, size and latency of each model on {board.dataset}. {summary}."
