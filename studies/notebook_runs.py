"""Each notebook alone in an empty folder, at `quick`, as Colab runs it: does it pass, in how long and how much memory?

`--python` names the interpreter of an environment with ipykernel, and with the versions that are to be tried. The
course's wheel lies beside the notebook, whose first cell installs it there if it is missing. Labs are filled in with
their solutions. The memory is the kernel's peak resident size, plus that of the largest process that it started.
A notebook that fails gets a row with its error: delete that row to run it again. The quickstart makes its short run.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from course_kit.cli.lessons import NOTEBOOKS, copy_lessons, notebooks_in
from course_utils._system.settings import BUNDLED
from course_utils.data.sources import verified_source
from studies.common import Row, fill_in, image_options, list_parser, matching, workers

RUNS = [{"notebook": path.stem} for path in notebooks_in(NOTEBOOKS)]
LAST_CELL = """\
import glob, json, resource, sys
sys.path += glob.glob("*.whl")  # the quickstart does not install the course
from shrinker.core.environment import versions
peak = sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
print(json.dumps({"peak_bytes": peak * (1 if sys.platform == "darwin" else 1024), "kernel_versions": versions()}))
"""


def run(python: Path, data: str, hand_out: Path, settings: Row) -> Row:
    notebook = nbformat.read(next(hand_out.rglob(f"{settings['notebook']}.ipynb")), as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("SHORT_RUN = False", "SHORT_RUN = True")
    notebook.cells.append(nbformat.v4.new_code_cell(LAST_CELL))
    kernel: Any = AsyncKernelManager()
    kernel.kernel_spec.argv[0] = str(python)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(next(hand_out.glob("*.whl")), folder)
        environment = os.environ | {"COURSE_PROFILE": "quick", "COURSE_DATA": data, "COURSE_HOME": f"{folder}/home"}
        started = time.perf_counter()
        try:
            NotebookClient(notebook, km=kernel, timeout=None).execute(cwd=folder, env=environment, cleanup_kc=True)
        except CellExecutionError as error:
            print(error, file=sys.stderr)
            return {"error": f"{error.ename}: {error.evalue}"}
    return {"seconds": round(time.perf_counter() - started), **json.loads(notebook.cells[-1].outputs[0].text)}


if __name__ == "__main__":
    parser = list_parser(__doc__, "notebook_runs")
    parser.add_argument("--python", type=Path, default=sys.executable, help="the kernel's interpreter")
    with (
        image_options(parser) as options,
        workers(options.jobs, options.dask),
        tempfile.TemporaryDirectory() as scratch,
    ):
        copy_lessons(Path(scratch), solved=True)
        subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", scratch, BUNDLED], check=True)
        measure = partial(run, options.python.absolute(), verified_source(options.data), Path(scratch))
        fill_in(options.out, matching(RUNS, options.only), measure)
