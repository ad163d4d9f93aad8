"""The quickstart's cells and data, for the tests that run them."""

from pathlib import Path

import nbformat

from course_kit.cli.lessons import NOTEBOOKS, QUICKSTART
from course_utils.data import load_data
from course_utils.data._readers.cifar10_cache import store

PATH = NOTEBOOKS / QUICKSTART


def cells():
    """Return the cells by their ids, in order."""
    return {cell.id: cell for cell in nbformat.read(PATH, as_version=4).cells}


def write_small_copy(folder, source="shapes"):
    """Write the images of a smoke run as CIFAR-10's binary files. They are `shapes` unless `source` is a path."""
    source = source if source and Path(source).exists() else "shapes"
    store(load_data(source, images=(400, 100, 20)), folder / "cifar-10-batches-bin")
    return folder / "cifar-10-batches-bin"
