"""After Run All, any cell can be run again with the same result."""

import subprocess
import sys

import nbformat
import pytest

from course_kit.cli.lessons import NOTEBOOKS, copy_lessons, notebooks_in
from tests.cell_analysis import rerun_hazards


def hazards_in(path):
    cells = enumerate(nbformat.read(path, as_version=4).cells)
    return rerun_hazards({number: cell.source for number, cell in cells if cell.cell_type == "code"})


@pytest.mark.parametrize("path", notebooks_in(NOTEBOOKS), ids=lambda path: path.stem)
def test_no_cell_uses_what_another_run_of_a_cell_has_changed(path):
    assert hazards_in(path) == []


def test_nor_does_a_cell_of_a_solved_lab(tmp_path):
    copy_lessons(tmp_path, solved=True)
    labs = list(tmp_path.glob("labs/*.ipynb"))
    assert labs
    assert [(path.stem, hazard) for path in labs for hazard in hazards_in(path)] == []


@pytest.mark.parametrize(
    ("cells", "user", "changer"),
    [
        (["x = 1", "print(x)", "x = 2"], 1, 2),
        (["x = 1", "x = 2", "print(x)"], 2, 0),
        (["x = {}", "x = {'a': 1} | x"], 1, 1),
        (["x = 1", "x += 1"], 1, 1),
        (["x = 1", "print(x)", "del x"], 1, 2),
        (["x = 1", "print(x)", "for a, (x, *b) in pairs: pass"], 1, 2),
        (["x = 1", "print(x)", "with open(path) as x: pass"], 1, 2),
        (["x = 1", "print(x)", "import numpy as x"], 1, 2),
        (["x = 1", "print(x)", "try: pass\nexcept OSError as x: pass"], 1, 2),
        (["x = 1", "print(x)", "print([x := item for item in items])"], 1, 2),
        (["x = 1", "if ready: x = 2\nprint(x)"], 1, 1),
        (["x = 1", "%matplotlib inline\n!ls\nprint(x)", "def x(): pass"], 1, 2),
        (["x = 1\ndef f(): return x\ndef g(): return f()", "g()", "x = 2"], 1, 2),
        (["x = 1\ncalls = {'a': lambda: x}", "calls['a']()", "x = 2"], 1, 2),
        (["x = 1\nclass Net:\n  def forward(self): return x", "Net()", "x = 2"], 1, 2),
        (["x = 1\ndef f():\n  global x\n  x = 2", "print(x)", "f()"], 1, 2),
        (["x = []", "x.append(1)"], 1, 1),
        (["x = []\ndef note(): x.append(1)", "note()"], 1, 1),
        (["x = iter(items)", "next(x)"], 1, 1),
        (["x = {}", "print(x)", "x['a'] = 1"], 1, 2),
        (["x = {'a': 0}", "print(x['a'])", "x['a'] = 1"], 1, 2),
        (["x = zeros(3)", "print(x[:2])", "x[0] = 1"], 1, 2),
        (["x = zeros(3)", "x.data.mul_(2)"], 1, 1),
        (["x = Net()", "x(images)", "x.train()"], 1, 2),
        (["x = Net()", "x(images)\nx.conv.weight.data = other"], 1, 1),
        (["x = Net()", "x(images)", "for weight in x.parameters(): weight.zero_()"], 1, 2),
        (["x = Net()\nlayer = x.get_submodule('a')", "x(images)", "layer.bias = None"], 1, 2),
    ],
)
def test_a_hazard_is_found(cells, user, changer):
    assert f"cell {user} uses `x`, which cell {changer} changes" in rerun_hazards(dict(enumerate(cells)))


@pytest.mark.parametrize(
    "cells",
    [
        ["x = 1\nprint(x)", "x = 2\nx += 1\nprint(x)"],
        ["x = 1", "print(x)", "print([x for x in items], lambda x: x)"],
        ["x = 1", "print(x)", "def f(y):\n  x = []\n  x.append(y)\nf(1)"],
        ["def f(): return f() + x", "x = 1\nf()", "x = 2\nf()"],
        ["if ready: x = 1\nelse: x = 2\nprint(x)", "if ready:\n  x = 3\n  print(x)"],
        ["x = 1\nif ready: x = 2\nprint(x)", "x = 3"],
        ["import os", "os.remove(path)", "import os.path"],
        ["x = {}", "x['a'] = 1\nprint(x['a'])", "x['b'] = 2", "print(x)"],
        ["x = Net()", "x.eval()", "x(images)", "deepcopy(x).train()"],
        ["x = start()\nmodel = x.model", "print(x.device)", "model.eval()"],
        ["def x(): pass\ncheck(x)", "x = yours_or_ours(x)\nx()", "x()"],
    ],
)
def test_safe_cells_pass(cells):
    assert rerun_hazards(dict(enumerate(cells))) == []


def test_running_again_finds_a_change_that_the_analysis_cannot_see_and_ignores_times(tmp_path):
    sources = [
        "import time\nitems = [3, 1, 2]\ndef in_order(values):\n    values.sort()",
        "print(items)",
        "in_order(items)",
        "print(f'Done in {time.time_ns()} ms, or {time.time()}s')",
        "print(f\"{float('nan')}%\")",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    nbformat.write(notebook, tmp_path / "lesson.ipynb")
    options = ["--nbval-lax", "--nbval-current-env", "-p", "tests.rerun_cells", "-rf", "--color=no"]
    command = [sys.executable, "-m", "pytest", *options, "--rootdir", tmp_path, tmp_path]
    said = subprocess.run(command, cwd=NOTEBOOKS.parent, capture_output=True, text=True).stdout
    assert "2 failed, 8 passed" in said
    assert "At first it showed:\n[3, 1, 2]\n\nRun again, it shows:\n[1, 2, 3]" in said
    assert "It shows a NaN" in said
