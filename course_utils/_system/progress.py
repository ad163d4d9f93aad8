"""Progress bars that clear themselves, and stay out of logs."""

import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


def progress_bar(description: str, total: int | None, **options: Any) -> "tqdm[Any]":
    """A bar in terminals and notebooks. COURSE_PROGRESS=0 hides it."""
    from tqdm import tqdm  # here, so that `doctor` can still say that it is missing

    in_notebook = "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
    watched = in_notebook or sys.stderr.isatty()
    hidden = not watched or os.environ.get("COURSE_PROGRESS") == "0"
    # Jupyter paints stderr red, as if something had gone wrong.
    stream = sys.stdout if in_notebook else sys.stderr
    return tqdm(desc=description, total=total, leave=False, disable=hidden, file=stream, mininterval=0.5, **options)
