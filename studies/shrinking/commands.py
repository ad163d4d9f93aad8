"""One of the course's commands in a process of its own, so that its memory is known."""

import os
import subprocess
import sys
import threading
from pathlib import Path

from course_utils import CourseError
from studies.common import Row

_RESET_PEAK = "5"  # see proc(5)


def run_command(command: str, flags: Row, seconds: float, result: str = "model.onnx") -> tuple[bytes | None, Row]:
    """Run a command. Return the file `result` that it wrote, or None if it ran out of time, and its peak memory."""
    facts = run_program(["course_utils", command], flags, seconds)
    return (flags["out"] / result).read_bytes() if facts["finished"] else None, facts


def run_program(program: list[str], flags: Row, seconds: float) -> Row:
    """Run a module of Python with these flags. Return whether it finished in time, and its peak memory.

    Linux counts this process's own peak towards the command's, so that peak is first reset to the present use.
    """
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK, encoding="ascii")
    options = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    process = subprocess.Popen([sys.executable, "-m", *program, *options])
    timer = threading.Timer(seconds, process.kill)
    timer.start()
    try:
        _, status, usage = os.wait4(process.pid, 0)
    finally:
        timer.cancel()
    finished = os.WIFEXITED(status)
    if finished and os.WEXITSTATUS(status) not in (0, 3):  # 3 is a missed target, which has a file too
        raise CourseError(f"`{' '.join(program)}` failed.\nIts own message is above.")
    return {"finished": finished, "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)}
