"""One of the course's commands in a process of its own, so that its memory is known."""

import os
import subprocess
import sys
import threading

from course_utils import CourseError
from studies.common import Row


def run_command(command: str, flags: Row, seconds: float, result: str = "model.onnx") -> tuple[bytes | None, Row]:
    """Run a command. Return the file `result` that it wrote, or None if it ran out of time, and its peak memory.

    Linux counts this process's own peak so far towards the command's, so that number can only be too high.
    """
    options = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    process = subprocess.Popen([sys.executable, "-m", "course_utils", command, *options])
    timer = threading.Timer(seconds, process.kill)
    timer.start()
    try:
        _, status, usage = os.wait4(process.pid, 0)
    finally:
        timer.cancel()
    finished = os.WIFEXITED(status)
    if finished and os.WEXITSTATUS(status) not in (0, 3):  # 3 is a missed target, which has a file too
        raise CourseError(f"`{command}` failed.\nIts own message is above.")
    facts = {"finished": finished, "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)}
    return (flags["out"] / result).read_bytes() if finished else None, facts
