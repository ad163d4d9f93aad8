"""The page on which two ONNX files classify a photo side by side, in the browser."""

import json
from collections.abc import Mapping, Sequence
from importlib import resources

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
    """Returns the page. `files` has the original's title and file name, then the result's."""
    settings = {
        "models": [{"title": title, "file": file} for title, file in files.items()],
        "classes": classes,
        "height": image_shape[1],
        "width": image_shape[2],
        "share": framing.share,
        "squeezed": framing.squeezed,
    }
    page, script = (resources.files(__name__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.js"))
    as_text = json.dumps(settings).replace("<", "\\u003c")  # or a class's name could end the element
    return page.replace("$script", script).replace("$settings", as_text)
