"""Figures in a notebook, each with its alt text."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shrinker.loading.images.splits import ImageData
from shrinker.report.style import as_png, styled


def show(png: bytes, alt: str) -> None:
    """Display an image in a notebook."""
    from IPython.display import display

    display({"image/png": png, "text/plain": alt}, metadata={"image/png": {"alt": alt}}, raw=True)


@contextmanager
def figure(
    title: str,
    data: ImageData | str | None,
    *,
    alt: str,
    rows: int = 1,
    columns: int = 1,
    size: tuple[float, float] = (7.5, 3.4),
) -> Iterator[Any]:
    """Give Matplotlib axes to draw on, and show them when the block ends. The title names `data`, unless None."""
    name = data.name if isinstance(data, ImageData) else data
    with styled(f"{title} ({name})" if name else title, size) as canvas:
        yield canvas.subplots(rows, columns)
        show(as_png(canvas), alt)
