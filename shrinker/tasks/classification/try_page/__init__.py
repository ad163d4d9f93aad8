"""The page on which two ONNX files classify a photo side by side, in the browser."""

from collections.abc import Mapping, Sequence
from importlib import resources

from jinja2 import Environment, PackageLoader

from shrinker.core.sections import Section
from shrinker.folders.file_names import TRY_PAGE
from shrinker.loading.images.image_files import Framing

INVITATION = Section(
    heading="Try it on a photo",
    paragraphs=[
        "On the page below, the original and model.onnx classify your photo side by side. "
        "Open it with `python start.py try FOLDER`, where FOLDER holds this report."
    ],
    link=(TRY_PAGE, TRY_PAGE),
)


def try_page_html(
    files: Mapping[str, str], classes: Sequence[str], image_shape: Sequence[int], framing: Framing
) -> str:
    """Return the page as HTML. `files` maps a title to a file name: first the original's, then the result's."""
    settings = {
        "models": [{"title": title, "file": file} for title, file in files.items()],
        "classes": classes,
        "height": image_shape[1],
        "width": image_shape[2],
        "fraction": framing.fraction,
        "squeezed": framing.squeezed,
    }
    script = resources.files(__name__).joinpath("page.js").read_text("utf-8")
    environment = Environment(loader=PackageLoader(__name__, "."), autoescape=True, keep_trailing_newline=True)
    return environment.get_template("page.html.j2").render(settings=settings, script=script)
