"""The content of a report's page, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass

from shrinker.core.tables import Table


@dataclass(frozen=True, kw_only=True)
class Section:
    """One section of a page. Its fields are shown in this order. All strings are text, and never HTML."""

    heading: str = ""
    picture: tuple[bytes, str] | None = None
    """A PNG file and its alt text."""
    tables: Sequence[Table] = ()
    """A table without rows is left out."""
    code: str = ""
    paragraphs: Sequence[str] = ()
    link: tuple[str, str] | None = None
    """A file beside the page, and the words of the link to it."""
