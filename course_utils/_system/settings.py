"""Data, seed and folders. An argument overrides an environment variable, which overrides the default."""

import importlib
import os
from numbers import Integral
from pathlib import Path

from shrinker.core.errors import CourseError
from shrinker.core.files import user_path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries notebooks/ and data/ inside the package. A checkout has them beside it.
IN_CHECKOUT = not (_PACKAGE / "bundled").is_dir()
BUNDLED = _PACKAGE.parent if IN_CHECKOUT else _PACKAGE / "bundled"

AUTO, CIFAR10, SHAPES = DATA_NAMES = ("auto", "cifar10", "shapes")
BUILT_IN = (CIFAR10, SHAPES)
DRIVE = Path("/content/drive")


def data_source(data: str | Path | None = None) -> str:
    """Return the name or path of the data to use."""
    return str(data or os.environ.get("COURSE_DATA") or AUTO)


def located(source: str) -> str:
    """Return the data `source`, written so that it means the same in any working folder."""
    return source if source in DATA_NAMES else str(user_path(source).absolute())


def home_folder(home: str | Path | None = None) -> Path:
    """Return the folder for caches and results. The name "drive" means Google Drive on Colab."""
    home = home or os.environ.get("COURSE_HOME") or "~/compression-course-work"
    return _on_google_drive() if home == "drive" else user_path(home)


def prepared(name: str) -> Path | None:
    """Return what `prepare --offline` put under this name in the folder COURSE_PREPARED, if anything."""
    folder = os.environ.get("COURSE_PREPARED")
    if folder and (user_path(folder) / name).exists():
        return user_path(folder) / name
    return None


def _on_google_drive() -> Path:
    """Return the course's folder on Google Drive, and mount the drive if needed."""
    if not (DRIVE / "MyDrive").is_dir():
        try:
            importlib.import_module("google.colab.drive").mount(str(DRIVE))
        except ImportError as error:
            raise CourseError(
                'The home "drive" means Google Drive, and works only on Colab.\n'
                "Set a lesson's HOME, or COURSE_HOME, to a folder. One that is called drive is ./drive."
            ) from error
        except Exception as error:  # Colab asks for consent in the notebook, and a command has no notebook
            raise CourseError(
                f"Google Drive could not be mounted ({type(error).__name__}).\n"
                "Mount it in Colab's Files panel, then run this again."
            ) from error
    return DRIVE / "MyDrive" / "compression-course-work"


def checked_seed(seed: int) -> int:
    """Return `seed` as a Python integer, or refuse one that NumPy would not accept."""
    if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise CourseError(f"The seed {seed!r} cannot be used.\nChoose a whole number from 0 to {2**32 - 1}.")
    return int(seed)
