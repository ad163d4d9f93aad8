"""Draws the pictures that `plots.diagram` shows, into data/diagrams. They explain ideas, and show no measurement."""

from functools import partial
from pathlib import Path

from studies.diagrams import factors, networks, sparsity
from studies.diagrams.drawing import sheet

DIAGRAMS = {
    "families": networks.families,
    "convolution": networks.convolution,
    "resnet": networks.resnet,
    "channel": networks.channel,
    "formats": networks.formats,
    "integer kernel": networks.integer_kernel,
    "straight through": networks.straight_through,
    "distillation": networks.distillation,
    "patterns": sparsity.patterns,
    "curvature": sparsity.curvature,
    "transformer": sparsity.transformer,
    "timelines": sparsity.timelines,
    "factoring": factors.factoring,
    "factored convolution": factors.factored_convolution,
    "block scales": factors.block_scales,
}


def draw(name: str, folder: Path) -> None:
    DIAGRAMS[name](partial(sheet, folder / f"{name.replace(' ', '_')}.png"))
