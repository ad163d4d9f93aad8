"""A report as one HTML page that needs no other file."""

import base64
from collections.abc import Iterable

from jinja2 import Environment, PackageLoader

from shrinker.core.sections import Section


def page_html(title: str, summary: str, sections: Iterable[Section]) -> str:
    """Return the whole page. A section without content is left out."""
    environment = Environment(loader=PackageLoader("shrinker", "report"), autoescape=True, trim_blocks=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template("page.html.j2").render(title=title, summary=summary, sections=sections)
