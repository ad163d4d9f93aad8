"""A table that shows as HTML in a notebook or a report, and as plain text anywhere else."""

from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader

_TEMPLATES = Environment(loader=PackageLoader("shrinker", "core"), autoescape=True)


@dataclass(frozen=True)
class Table:
    """A caption, a header and rows. Cells are shown with `str`, and stay text whatever they contain."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __repr__(self) -> str:
        rows = self._rows_as_text()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [self.caption]
        for first, *others in rows:
            right_aligned = [cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True)]
            lines.append("  ".join([first.ljust(widths[0]), *right_aligned]))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        header, *rows = self._rows_as_text()
        return _TEMPLATES.get_template("table.html.j2").render(caption=str(self.caption), header=header, rows=rows)

    def _rows_as_text(self) -> list[list[str]]:
        """Return the header and the rows as plain strings. Jinja would not escape a cell that has `__html__`."""
        return [[str(cell) for cell in row] for row in (self.header, *self.rows)]
