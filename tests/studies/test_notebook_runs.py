import sys
from pathlib import Path

import nbformat
import pytest

from course_utils import load_results
from studies import notebook_runs

pytest.importorskip("resource")


def row_for(source, folder):
    (folder / "course.whl").touch()
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), folder / "lesson.ipynb")
    return notebook_runs.run(Path(sys.executable), "shapes", folder, {"notebook": "lesson"})


def test_a_notebook_has_only_the_wheel_beside_it_and_its_memory_is_counted(tmp_path):
    row = row_for("import os\nassert os.listdir() == ['course.whl']\nfilled = b'x' * 300_000_000", tmp_path)
    assert row["peak_bytes"] > 300e6 and row["kernel_versions"]["python"] == sys.version.split()[0]


def test_a_failure_is_recorded(tmp_path):
    assert row_for("1 / 0", tmp_path) == {"error": "ZeroDivisionError: division by zero"}


def test_every_lesson_has_run_in_under_five_minutes_on_two_avx2_cores():
    rows = {row["settings"]["notebook"]: row for row in load_results("notebook_runs_avx2")}
    assert rows.keys() == {run["notebook"] for run in notebook_runs.RUNS if run["notebook"][0].isdigit()}
    assert all(row["seconds"] < 300 and row["hardware"].endswith("2 cores, AVX2") for row in rows.values())


def test_every_notebook_has_passed_under_colabs_versions_within_its_memory():
    rows = {row["settings"]["notebook"]: row for row in load_results("notebook_runs")}
    assert rows.keys() == {settings["notebook"] for settings in notebook_runs.RUNS}
    for row in rows.values():
        assert row["kernel_versions"]["torch"].startswith("2.11.") and row["peak_bytes"] < 12e9
