"""Runs a command under those of Windows' rules that Linux can imitate: python like_windows.py ARGUMENTS."""

import errno
import multiprocessing
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path


def held_files():
    """Those that this process has open or mapped."""
    yield from (
        line.split(maxsplit=5)[-1].rstrip("\n")
        for line in Path("/proc/self/maps").read_text("utf-8").split("\n")
        if line
    )
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            yield str(descriptor.readlink())


def refuse(event, arguments):
    if event == "os.fork":
        raise OSError("Windows has no fork")
    paths = {"os.rename": arguments[:2], "os.remove": arguments[:1]}.get(event, ())
    for path in (os.path.realpath(given) for given in paths if not str(given).endswith(".lock")):
        if path.startswith(str(Path.cwd())) and path in held_files():
            raise PermissionError(errno.EACCES, "The file is being used", path)


if __name__ == "__main__":
    sys.addaudithook(refuse)
    multiprocessing.set_start_method("spawn")
    sys.stdout.reconfigure(encoding="cp1252", errors="strict")
    # A file that is opened without an encoding would be read as cp1252.
    warnings.filterwarnings("error", category=EncodingWarning, module="course_utils")
    from course_kit.cli import main

    sys.exit(main(sys.argv[1:]))
