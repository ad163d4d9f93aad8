"""What a learner would use without this course. Only benchmarks import these; the extra `peers` installs them."""

import importlib
import sys
from typing import Any

from course_utils import CourseError
from shrinker.core.environment import pip_command


def import_peer(module: str) -> Any:
    """Import a peer's library, with its telemetry off."""
    # NNCF and OpenVINO report their use through this package, and carry on without it.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.replace("_", "-")
        raise CourseError(f"This benchmark compares with {package}.\nRun: {pip_command(package)}") from error
