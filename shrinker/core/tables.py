"""A table that shows as HTML in a notebook or a report, and as plain text anywhere else."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape


@dataclass(frozen=True)
class Table:
    """Cells are shown with `str`, and stay text whatever they contain."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __repr__(self) -> str:
        lines = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = ([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for first, *rest in lines)
        return "\n".join([self.caption, *map("  ".join, aligned)])

    def _repr_html_(self) -> str:
        def row(cells: Sequence[object], tag: str) -> str:
            sides = ["left"] + ["right"] * (len(cells) - 1)
            pairs = zip(sides, cells, strict=True)
            return (
                "<tr>" + "".join(f'<{tag} style="text-align:{s}">{escape(str(c))}</{tag}>' for s, c in pairs) + "</tr>"
            )

        return (
            '<table class="tex2jax_ignore mathjax_ignore">'
            f'<caption style="caption-side:top;text-align:left">{escape(self.caption)}</caption>'
            f"<thead>{row(self.header, 'th')}</thead>"
            f"<tbody>{''.join(row(cells, 'td') for cells in self.rows)}</tbody></table>"
        )
