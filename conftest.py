"""The quickstart imports nothing of the course and reads only CIFAR-10's files, so its test needs such files."""

import os
import tempfile
from pathlib import Path

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """Start the quickstart's kernel with a small copy of COURSE_DATA, even `shapes`, in CIFAR-10's binary format."""
    if item.path.name != "quickstart.ipynb" or getattr(item.parent, "kernel", None):
        return (yield)
    from tests.quickstart import write_small_copy

    scratch = tempfile.TemporaryDirectory()
    item.config.add_cleanup(scratch.cleanup)
    source = os.environ.get("COURSE_DATA", "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COURSE_DATA", str(write_small_copy(Path(scratch.name), source)))
        patch.setenv("COURSE_HOME", scratch.name)
        patch.setenv("COURSE_PROFILE", "smoke")
        return (yield)
