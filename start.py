"""Sets up the course in .venv when needed, then hands over to it.

python start.py          opens the lessons in JupyterLab
python start.py run      runs the whole pipeline without a browser
python start.py test     runs the unit tests and every notebook
python start.py --help   lists the other commands
"""

import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
STAMP = VENV / "installed.sha256"


def wanted_stamp() -> str:
    """Changes when the dependencies do, or when the folder moves and the install points nowhere."""
    declared = b"".join((ROOT / name).read_bytes() for name in ("requirements.txt", "pyproject.toml"))
    return hashlib.sha256(declared + os.fsencode(ROOT)).hexdigest()


def succeeds(*command: object, quietly: bool = False) -> bool:
    output = subprocess.DEVNULL if quietly else sys.stderr
    try:
        return subprocess.call([str(part) for part in command], cwd=ROOT, stdout=output, stderr=output) == 0
    except OSError:
        return False


def install() -> None:
    if PYTHON.exists() and STAMP.exists() and STAMP.read_text() == wanted_stamp():
        return
    print("Installing the course into .venv. The first time, this takes several minutes.", file=sys.stderr)
    usable = succeeds(PYTHON, "-m", "pip", "--version", quietly=True)
    if not usable and not succeeds(sys.executable, "-m", "venv", "--clear", VENV):
        sys.exit(
            f"Could not create {VENV}.\n"
            "Check that you can write there. On Debian and Ubuntu, install the package python3-venv."
        )
    # Most installed modules are never imported. Python compiles the others at their first use, unless told not to.
    compiling = "--compile" if sys.dont_write_bytecode else "--no-compile"
    if not succeeds(PYTHON, "-m", "pip", "install", compiling, "-r", "requirements.txt"):
        sys.exit("pip could not install requirements.txt; its reason is above.\nFix that, then run this again.")
    STAMP.write_text(wanted_stamp())


def hand_over(arguments: "list[str]") -> int:
    command = [str(PYTHON), "-m", "course_utils", *(arguments or ["lab"])]
    if os.name != "nt":
        os.execv(command[0], command)  # so that a kill reaches the work itself
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the child too, which answers it
    return subprocess.call(command)


if __name__ == "__main__":
    if not (3, 11) <= sys.version_info[:2] <= (3, 14):  # Model Optimizer's range
        sys.exit(
            f"The course needs Python 3.11 to 3.14, and this is {sys.version.split()[0]}.\nStart it with one of those."
        )
    try:
        install()
    except KeyboardInterrupt:
        sys.exit("The installation was interrupted. The same command goes on with it.")
    sys.exit(hand_over(sys.argv[1:]))
