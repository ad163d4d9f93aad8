"""Runs `compression-course run` with the `quick` and the `tutorial` profile.

Each row holds the run's stages, its wall time and its peak memory. Needs Linux or macOS.
"""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from course_utils import CourseError
from course_utils.data import load_data
from course_utils.storage.results import RESULTS_FOLDER
from studies.common import Row, fill_in, run_study, work_folder

RUNS = (("quick", 0), ("tutorial", 123))


def timed_run(source: str, settings: Row) -> Row:
    folder = work_folder() / "{dataset}-{profile}-seed{seed}".format(**settings)
    resumed = folder.exists()
    options = [
        "--profile",
        settings["profile"],
        "--seed",
        str(settings["seed"]),
        "--data",
        source,
        "--out",
        str(folder),
    ]
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "course_utils", "run", *options]) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise CourseError(
            f"The run with {settings} failed; its reason is above.\nFix that, then start the study again."
        )
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "stages": json.loads((folder / "report.json").read_text())["stages"],
        # Of a resumed run, only the last part was seen here.
        "seconds": None if resumed else time.perf_counter() - started,
        "peak_memory_bytes": None if resumed else peak_bytes,
    }


def study(source: str, out: Path) -> None:
    dataset = load_data(source, images=(1, 1, 1)).name
    fill_in(
        out, ({"dataset": dataset, "profile": name, "seed": seed} for name, seed in RUNS), partial(timed_run, source)
    )


if __name__ == "__main__":
    run_study(__doc__, RESULTS_FOLDER / "profile_runs.jsonl", study)
