"""Drawings of one tensor written as a product: low-rank factors, and elements times scales."""

import numpy as np

from shrinker.report.style import COLORS
from studies.diagrams.drawing import Sheet, arrow, blank, box, cells, label

_BLUE, _SKY, _PINK, _GREY = (COLORS[name] for name in ("baseline", "low rank", "quantization", "control"))


def factoring(figure: Sheet) -> None:
    generator = np.random.default_rng(3)
    tall, wide = generator.uniform(0.1, 1, (8, 2)), generator.uniform(0.1, 1, (2, 12))
    alt = "A matrix of 8 by 12 numbers equals a tall one of 8 by 2 times a wide one of 2 by 12."
    with figure("A matrix of rank 2", alt, size=(7.5, 2.8)) as axes:
        blank(axes, (-0.5, 34.5), (-0.5, 11))
        cells(axes, (0, 0), tall @ wide / (tall @ wide).max(), _BLUE)
        cells(axes, (16, 0), tall, _SKY)
        cells(axes, (22, 3), wide, _SKY)
        captions = {(14, 4): "=", (20, 4): "×", (6, 9.7): "W\n96 numbers", (17, 9.7): "B\n16 numbers"}
        for place, text in (captions | {(28, 9.7): "A\n24 numbers"}).items():
            label(axes, place, text)


def factored_convolution(figure: Sheet) -> None:
    chains = {
        "whole": (_BLUE, ["3×3\n64 → 64"]),
        "SVD": (_SKY, ["3×3\n64 → 28", "1×1\n28 → 64"]),
        "Tucker-2": (_SKY, ["1×1\n64 → 38", "3×3\n38 → 38", "1×1\n38 → 64"]),
    }
    alt = "One 3×3 convolution. The SVD makes it a narrow 3×3 and a 1×1. Tucker-2 makes it a 1×1, a 3×3 and a 1×1."
    with figure("Two ways to halve a convolution", alt, size=(7, 3)) as axes:
        blank(axes, (-3, 24), (-1.5, 8))
        for row, (name, (color, steps)) in enumerate(chains.items()):
            y, first = 3.2 * row, 6 if len(steps) == 3 else 12
            label(axes, (-1, y), name)
            edges = [2.0]
            for index, text in enumerate(steps):
                box(axes, (first + 6 * index, y), (3.8, 1.9), text, color)
                edges += [first + 6 * index - 2, first + 6 * index + 2]
            for start, end in zip(edges[::2], [*edges[1::2], 23], strict=True):
                arrow(axes, (start, y), (end, y))


def block_scales(figure: Sheet) -> None:
    formats = {
        "INT4": (32, "float16", "4.5"),
        "MXFP4": (32, "2ⁿ, 8 bits", "4.25"),
        "NVFP4": (16, "E4M3, 8 bits", "4.5"),
    }
    alt = "32 elements with their scales: one for INT4 and MXFP4, two for NVFP4, and a float32 for the tensor."
    with figure("What is stored for 32 values", alt, size=(8.5, 3.6)) as axes:
        blank(axes, (-6, 42), (-1.5, 17))
        for row, (name, (block, scale, bits)) in enumerate(formats.items()):
            y = 5 * row
            label(axes, (-3.2, y), name)
            label(axes, (37.5, y), f"{bits} bits\nfor each value")
            for start in range(0, 32, block):
                left = start + (start > 0) - 0.5 * (block == 16)
                cells(axes, (left, y - 0.5), np.tile([[0.35, 0.8]], block // 2), _PINK)
                box(axes, (left + block / 2, y + 1.7), (block - 0.3, 1.3), f"× one scale: {scale}", _GREY)
        box(axes, (16, 14), (32.7, 1.3), "× one float32 for the whole tensor", _GREY)
