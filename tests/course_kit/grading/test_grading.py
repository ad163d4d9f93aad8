"""The marks that `grade` gives. A worker takes seconds to start, so each notebook here has many faults."""

import re

import pytest

from course_kit.cli import main
from course_kit.cli.lessons import NOTEBOOKS, notebooks_in, read_notebook, write_notebook
from course_kit.grading import steps
from course_kit.grading.release_1 import exercises_added_since
from course_kit.grading.supervisor import charged_seconds
from course_kit.labs import NAMES, load_lab
from course_kit.labs.scoring import identify_lab
from tests import quickstart
from tests.course_kit.grading.handing_in import grades, hand_in


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def statuses(row, *names):
    return [row[name] for name in names]


@pytest.mark.slow
def test_the_quickstart_has_no_exercises():
    hand_in("quickstart.ipynb", *(cell.source for cell in quickstart.cells().values() if cell.cell_type == "code"))
    assert grades()["quickstart.ipynb"]["status"] == "no exercises"


def test_the_courses_checks_score_a_whole_lesson():
    right = "def recovered_share(dense, subnet, tuned):\n    return ONE * (tuned - subnet) / (dense - subnet)"
    wrong = "def scratch_epochs(dense, tuning, share):\n    return dense + tuning"
    later_cells = ("ONE = 'a name that the lesson uses too'", "recovered_share = 0.5")
    hand_in("Zoë B/03.ipynb", "%time ONE = 1", "1 / 0", "input()", right, wrong, *later_cells)
    hand_in("Zoë B/.ipynb_checkpoints/03-checkpoint.ipynb", right)
    ((name, row),) = grades().items()
    assert (name, row["status"], row["correct"], row["out of"]) == ("Zoë B/03.ipynb", "graded", "1", "4")
    assert statuses(row, "recovered_share", "scratch_epochs", "should_stop") == ["correct", "wrong", "absent"]
    assert "cell 2 raised ZeroDivisionError" in row["notes"] and "That matches the epochs" in row["notes"]


def test_a_notebook_of_release_1_is_graded_on_the_exercises_that_it_had():
    hand_in(
        "03.ipynb",
        "from course_utils.exercises import check, hint, solution  # noqa: F401",
        "def recovered_share(dense, subnet, tuned):\n    return (tuned - subnet) / (dense - subnet)",
        "def scratch_epochs(*_):\n    raise NotImplementedError\ncheck(scratch_epochs)",
    )
    (row,) = grades().values()
    assert (row["correct"], row["out of"]) == ("1", "3") and "raised" not in row["notes"]
    assert statuses(row, "scratch_epochs", "should_stop") == ["not attempted", "absent"]


def test_deleting_cells_cannot_make_a_lesson_pass_for_one_of_release_1():
    for path in notebooks_in(NOTEBOOKS):
        cells = [cell["source"] for cell in read_notebook(path)["cells"] if cell["cell_type"] == "code"]
        assert not exercises_added_since([cell for cell in cells if "yours_or_ours" not in cell]), path.name


def test_the_courses_solution_earns_nothing_under_the_name_of_an_exercise():
    hand_in(
        "lessons.ipynb",
        "from course_utils import start_lesson\nlesson = start_lesson(profile='full', data='/content/mine')",
        "from course_utils.exercises import check, yours_or_ours",
        "def round_with_zero_point(*_):\n    raise NotImplementedError",
        "round_with_zero_point = yours_or_ours(round_with_zero_point)",
        "from course_kit.exercises.language_models import tokens_per_second",
        "def fast_hadamard(x):\n    return fast_hadamard(x)\nfast_hadamard = yours_or_ours(fast_hadamard)",
        "def shrinkage(shares, bits)\n    return 1",
    )
    (row,) = grades().values()
    assert row["correct"] == "0" and "cell 1" not in row["notes"]
    assert statuses(row, "round_with_zero_point", "tokens_per_second") == ["not attempted", "absent"]
    assert statuses(row, "fast_hadamard", "shrinkage") == ["wrong"] * 2
    assert "RecursionError" in row["notes"] and "shrinkage: code cell 7 has a SyntaxError" in row["notes"]


def test_a_function_that_loops_exits_or_takes_the_memory_loses_only_its_own_points(monkeypatch):
    monkeypatch.setattr(steps, "FUNCTION_BYTES", 300 << 20)
    hand_in(
        "lab.ipynb",
        "%matplotlib inline\nimport os, sys, time, torch\nfrom course_utils.exercises import start_lab",
        'lab=start_lab(name="d_deep_compression", names=globals())',
        "from course_kit.labs.deep_compression import solution as s",
        "def magnitude_masks(*_):\n    while True:\n        pass",
        "def retrain(*_):\n    sys.exit('no')\nlab.check(retrain)",
        "def kmeans(*arguments):\n    return s.kmeans(*arguments)",
        "def rebuild(*_):\n    kept = [b'x' * 2**25 for _ in range(30)]\n    time.sleep(1e6)\nlab.check(rebuild)",
        "def codebook_gradient(*_):\n    sys.stdout.close()\n    torch.set_default_dtype(torch.float16)",
        "%%time\ndef nearest(values, codebook):\n    return (values[..., None] - codebook).square().argmin(-1)",
        f"def code_lengths(counts):\n    print(counts)\n{load_lab('d_deep_compression').body('code_lengths')}",
        "import heapq",
    )
    (row,) = grades("--seconds", "3").values()
    assert {name for name, status in row.items() if status == "correct"} == {"d.nearest", "d.code_lengths"}
    assert (float(row["points"]), row["status"], row["d.share"]) == (10, "graded", "absent")
    for cause in (
        "magnitude_masks: it ran out of time: its limit is 3 seconds",
        "retrain: it raised SystemExit: no",
        "rebuild: it took too much memory",
        "does the work for it",
    ):
        assert cause in row["notes"]


def test_each_cell_and_each_own_check_has_its_own_limits(tmp_path):
    names = ("crashes", "exits", "quits", "double", "large")
    checks = "".join(f"def check_{name}(notebook):\n    return notebook.{name}(2)\n" for name in names)
    (tmp_path / "checks.py").write_text(checks)
    hand_in(
        "faults.ipynb",
        "import ctypes, os, signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)",
        "%%time\ndouble = lambda x: 2 * x\ntime.sleep(1e6)\ndef quits(x):\n    exit()",
        "crashes = lambda _: os.abort()\nexits = lambda _: os._exit(0)",
        "def large(x):\n    import numpy\n    return numpy.float32(x) > 100",
        "raise ValueError('a;=1+1\\n@b')",
    )
    (row,) = grades("--checks", "checks.py", "--seconds", "2").values()
    assert statuses(row, *(f"check_{name}" for name in names)) == ["wrong", "wrong", "wrong", "correct", "wrong"]
    assert re.search(r"check_crashes: it (crashed|ended) Python", row["notes"])
    for cause in (
        "code cell 2 ran out of time",
        "check_exits: it ended Python with the exit status 0",
        "check_quits: it raised SystemExit",
        "check_large returned False",
        "a;'=1+1 @b",
    ):
        assert cause in row["notes"]


@pytest.mark.parametrize(
    ("cpu_seconds", "was_runnable", "charged"),
    [(1, True, 1), (8, True, 1), (0.1, False, 0.1), (0.01, True, 0.01), (0.01, False, 1)],
    ids=["computing", "on eight cores", "on a busy machine", "on a very busy one", "sleeping"],
)
def test_time_in_the_queue_for_a_core_is_not_charged(cpu_seconds, was_runnable, charged):
    assert charged_seconds(1, cpu_seconds, was_runnable) == charged


def test_cells_run_as_in_jupyter_and_install_nothing(tmp_path):
    # A stand-in for pip, which leaves a trace if it is run.
    pip = f"from pathlib import Path\nPath({str(tmp_path / 'installed')!r}).touch()"
    values = {
        "magics": ["%matplotlib widget\n%load_ext autoreload\n%autoreload 2\nimport sys\nlen?\nmagics = 1"],
        "pip": [
            f"%%writefile pip.py\n{pip}",
            "%pip install x\n!{sys.executable} -m pip install x\nout = !{sys.executable} -m pip uninstall -y x",
            "pip install x",
            "import subprocess\nsubprocess.run([sys.executable, '-m', 'pip', 'install', 'x'])\npip = 1",
        ],
        "shell": ["number = 1\nout = !echo {number}\n!echo {number} > one.txt\nshell = int(open('one.txt').read())"],
        "precision": ["import math\nprecision: int = 1"],
        "awaited": ["import asyncio\nawaited = await asyncio.sleep(0, 1)"],
        "captured": ["%%capture out\ndisplay(get_ipython())\nprint('é' * 10**7)\ncaptured = 1"],
        "plotted": [
            "import matplotlib, matplotlib.pyplot as plt\nmatplotlib.use('TkAgg')\nplt.plot([1])\nplt.show()",
            "breakpoint()\nplotted = int(matplotlib.get_backend().lower() == 'agg')",
        ],
        "windows": ["\ufeff%%time\r\nwindows = \\\r\n    1\r\n"],
        "colab": ["from google.colab_only import drive\nimport math\ncolab = math.floor(1.5)"],
        "redefined": ["redefined = 0", "redefined = 1", "1 / 0\nredefined = 2"],
        "typo": ["def typo():\n    return 1\n\nprint(typo("],
        "reordered": ["@cache\ndef reordered():\n    return ONE", "ONE = 1", "from functools import cache"],
        "duplicated": ["def duplicated():\n    return 1", "def duplicated():\n    raise NotImplementedError"],
        "imported": ["from mine import imported"],
        "moved": ["import os\nos.mkdir('other')\nos.chdir('other')\nmoved = 1"],
    }
    checks = "def is_one(value):\n    return (value() if callable(value) else value) == 1\n"
    checks += "".join(f"def check_{name}(notebook):\n    return is_one(notebook.{name})\n" for name in values)
    (tmp_path / "checks.py").write_text(checks)
    hand_in("all.ipynb", *(cell for cells in values.values() for cell in cells))
    (tmp_path / "in" / "mine.py").write_text("imported = 1")
    row = grades("--checks", "checks.py")["all.ipynb"]
    assert row["correct"] == str(len(values)), row["notes"]
    assert re.findall(r"raised (\w+)", row["notes"]) == ["PermissionError", "ModuleNotFoundError", "ZeroDivisionError"]
    assert not (tmp_path / "installed").exists()


@pytest.mark.parametrize(
    ("cells", "lab"),
    [
        (["lab=start_lab('b_integer_inference',globals())"], "b_integer_inference"),
        (['NAME = "f_gptq_awq"', "if True:\n    bench = exercises.start_lab(\n NAME, globals())"], "f_gptq_awq"),
        (["# lab = start_lab('f_gptq_awq', globals())", "def scale_gradient(): ..."], None),
        ([f"def {name}(): ..." for name in load_lab(NAMES[2]).blanks()], NAMES[2]),
    ],
)
def test_a_lab_is_recognised_in_any_spelling_and_without_its_first_cell(cells, lab):
    assert identify_lab(cells) == lab


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["nowhere"], "holds no notebooks"),
        (["in", "--seconds", "0"], "time limit"),
        (["in", "--out", "none.py"], "may hold your own marks"),
        (["in", "--checks", "nowhere.py"], "cannot be read"),
        (["in", "--checks", "none.py"], "holds no checks"),
        (["in", "--checks", "broken.py"], "raised ModuleNotFoundError"),
    ],
)
def test_bad_input_is_explained(tmp_path, capsys, options, cause):
    hand_in("one.ipynb")
    (tmp_path / "none.py").write_text("mine = 1")
    (tmp_path / "broken.py").write_text("import nothing_here\ndef check_it(notebook): pass")
    assert main(["grade", *options]) == 1
    assert cause in capsys.readouterr().err and (tmp_path / "none.py").read_text() == "mine = 1"


@pytest.mark.parametrize("name", NAMES)
def test_a_solved_lab_runs_every_cell_and_earns_every_functions_points(name, tmp_path):
    assert main(["init", "--solved", "all"]) == 0
    notebook = read_notebook(tmp_path / "all" / "labs" / f"{name}.ipynb")
    for cell in notebook["cells"]:  # as from Colab
        cell["metadata"] = {}
        cell["source"] = re.sub(r"^import ", "%matplotlib inline\nimport ", cell["source"], count=1)
    notebook["cells"].append({"cell_type": "code", "source": "assert result is not None"})
    write_notebook(tmp_path / "in" / "mine.ipynb", notebook)
    (row,) = grades().values()
    assert "raised" not in row["notes"] and "word for word" in row["notes"] and "not evaluated" in row["notes"]
    assert (float(row["points"]), row["possible"], row["correct"]) == (70, "70", row["out of"])
