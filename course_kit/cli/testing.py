"""The test command: the unit tests, then every notebook through nbval."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from course_kit.browser import libraries
from course_utils._system.settings import AUTO, BUNDLED, IN_CHECKOUT, SHAPES, data_source
from course_utils.data.sources import verified_source
from shrinker.core import CourseError


def run_tests(options: list[str]) -> int:
    if not IN_CHECKOUT or importlib.util.find_spec("nbval") is None:
        raise CourseError("The tests need a checkout and its requirements.\nRun `python start.py test` in one.")
    # Any download happens here, because no test may reach a public host.
    data = verified_source(SHAPES if data_source() == AUTO else data_source())
    # A home of their own, so that the notebooks overwrite none of the learner's results.
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"COURSE_PROFILE": "smoke", "COURSE_DATA": data, "COURSE_HOME": home}
        if importlib.util.find_spec("playwright"):
            libraries.copy_into(Path(home, "prepared", libraries.FOLDER), *libraries.LIBRARIES)
            environment["COURSE_PREPARED"] = str(Path(home, "prepared"))
        command = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", *options]
        return subprocess.call(command, cwd=BUNDLED, env=environment)
