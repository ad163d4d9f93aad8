"""The command `slides`: a notebook as one HTML file, with reveal.js and MathJax inside it.

`outline` decides what is shown. `paginate.js` divides that into slides, by measuring in the browser.
"""

import base64
import hashlib
import importlib.util
import os
from importlib import resources
from pathlib import Path

from course_kit.browser.libraries import MATHJAX, REVEAL, Library, fetched
from course_kit.cli.lessons import read_notebook
from shrinker.core import CourseError, write_atomically
from shrinker.core.environment import pip_command

_TYPES = {".js": "text/javascript", ".css": "text/css"}
_CHECKSUM_START = b"<!-- SHA-256 of the above: "


def write_slides(notebook: Path, out: Path | None, code: bool) -> None:
    """Write the slides. Only slides that this command wrote, and that nobody has changed, are replaced."""
    if importlib.util.find_spec("nbconvert") is None:
        raise CourseError(f"Slides need nbconvert, which comes with JupyterLab.\nRun: {pip_command('jupyterlab')}")
    from jinja2 import Template
    from pygments.formatters import HtmlFormatter

    from course_kit.slides.outline import outline

    if not notebook.is_file():
        raise CourseError(f"There is no file at {notebook}.\nName a notebook, such as notebooks/04_quantization.ipynb.")
    out = out or Path(f"{notebook.stem}.slides.html")
    if out.suffix.lower() not in (".html", ".htm"):
        raise CourseError(f"{out} is no name for a web page.\nGive --out a name that ends in .html.")
    if os.path.lexists(out) and not _is_unchanged(out):
        raise CourseError(
            f"{out} exists, and may hold your own work.\nMove it or delete it, or give --out another name."
        )
    sections = outline(read_notebook(notebook), notebook, code)
    if not sections:
        raise CourseError(f"{notebook.name} has nothing to show.\nAdd some text, or run it and save its outputs.")
    page = Template(_resource("page.html.j2"), autoescape=True).render(
        name=notebook.stem,
        sections=sections,
        libraries=_data_urls(REVEAL) | _data_urls(MATHJAX),
        style=HtmlFormatter().get_style_defs("pre") + _resource("slides.css"),
        script=_resource("paginate.js"),
    )
    write_atomically(out, _with_checksum(page.encode(errors="replace")))
    if any(block.needs_network for section in sections for block in section.blocks):
        print(f"Wrote {out}. It needs a network for the images and scripts that the notebook takes from the web.")
    else:
        print(f"Wrote {out}. It needs no other file and no network.")


def _resource(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def _with_checksum(page: bytes) -> bytes:
    return page + _CHECKSUM_START + hashlib.sha256(page).hexdigest().encode() + b" -->\n"


def _is_unchanged(file: Path) -> bool:
    """Return whether the file ends with the checksum of its own content."""
    if not file.is_file():
        return False
    content = file.read_bytes()
    return content == _with_checksum(content.rpartition(_CHECKSUM_START)[0])


def _data_urls(library: Library) -> dict[str, str]:
    """Return the library's files as data URLs, by their paths."""
    folder = fetched(library)
    return {file: _data_url(folder / file) for file in library.files}


def _data_url(file: Path) -> str:
    return f"data:{_TYPES[file.suffix]};charset=utf-8;base64,{base64.b64encode(file.read_bytes()).decode()}"
