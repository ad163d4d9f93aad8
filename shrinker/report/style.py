"""One look for every figure."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

# Okabe and Ito's colour-blind-safe palette. A technique has the same colour in every figure.
COLORS = {
    "baseline": "#0072B2",
    "pruning": "#D55E00",
    "fine-tuning": "#009E73",
    "quantization": "#CC79A7",
    "distillation": "#E69F00",
    "low rank": "#56B4E9",
    "control": "#777777",
}


_STYLE: Any = {
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=list(COLORS.values())),
    "grid.color": "#E8E8E8",
    "legend.frameon": False,
    "lines.markersize": 4,
    # White even in a dark theme, or the black labels would vanish.
    "figure.facecolor": "white",
    "axes.facecolor": "white",
}


@contextmanager
def styled(title: str, size: tuple[float, float]) -> Iterator[Figure]:
    """Yield a new figure with this title and this size in inches. Draw it inside the block."""
    with matplotlib.rc_context(_STYLE):
        canvas = Figure(figsize=size, layout="constrained")
        canvas.suptitle(title, x=0.01, ha="left", fontsize=11, fontweight="bold", parse_math=False)
        yield canvas


def as_png(canvas: Figure) -> bytes:
    """Return the figure as a PNG file, with legends. Call it inside `styled`: tick labels are made only now."""
    for axes in canvas.axes:
        if not canvas.legends and axes.get_legend() is None and axes.get_legend_handles_labels()[0]:
            axes.legend()
    buffer = io.BytesIO()
    canvas.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return buffer.getvalue()
