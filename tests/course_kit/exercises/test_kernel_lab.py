"""What is particular to lab G: compiled answers, a target that is timed, and optional packages."""

import importlib.util
import inspect
import subprocess
import sys
from dataclasses import replace

import numba
import pytest
import torch

from course_kit.labs import evaluation, kernel, load_lab
from course_kit.labs.evaluation import evaluate_target, evaluate_task
from course_kit.labs.kernel import benchmark
from course_kit.labs.lab import RandomTrial
from course_utils.exercises import start_lab
from studies.lab_targets import SHORTCUTS

LAB = load_lab("g_kernel")
TASKS = {task.name: task for task in (*LAB.tasks, *LAB.optional)}
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is for Linux only")


def typed_into(names, source, folder):
    """Runs `source` as a cell does, whose lines a traceback can show."""
    (path := folder / "cell.py").write_text(source)
    exec(compile(source, str(path), "exec"), names)
    return names


def message_on(name, old, new, folder, decorator="@njit\n"):
    """On the solution with an edit."""
    source = inspect.getsource(getattr(LAB.solution, name)).replace(": Any", "")
    assert old in source
    names = typed_into(LAB.solved() | {"njit": numba.njit}, decorator + source.replace(old, new), folder)
    return evaluate_task(LAB, TASKS[name], names).message


@pytest.mark.parametrize(
    ("name", "old", "new", "advice"),
    [
        (
            "float_matvec",
            "y[row] =",
            "y[row + 10**9] =",
            "`y[row + 10**9] = total` raised IndexError: index 1000000000",
        ),
        ("threaded_matvec", "y[tile, row]", "y[row, tile]", "out of bounds for axis 0 with size 2"),
        ("float_matvec", "np.zeros(rows, np.float32)", "torch.zeros(rows)", "cannot compile `y = torch.zeros(rows)`"),
        ("float_matvec", "rows, np.float32", "rows", "is of np.float64, and should be of np.float32"),
        ("float_matvec", "return y", "x[0] = 0\n    return y", "changes one of its arguments"),
        ("threaded_matvec", "", "", "it uses one thread"),
        ("tiled_matvec", "np.int16(packed[tile, group, pair, row])", "packed[tile, group, pair, row]", ": correct."),
    ],
)
def test_a_kernel_is_told_what_is_wrong_and_cannot_crash_the_check(name, old, new, advice, tmp_path):
    message = message_on(name, old, new, tmp_path)
    assert advice in message and len(message) < 500


def test_a_kernel_must_be_compiled(tmp_path):
    assert "it is not compiled" in message_on("float_matvec", "", "", tmp_path, decorator="")


def test_a_helper_of_a_kernel_has_its_indices_checked_too(tmp_path):
    helper = "@njit\ndef read(x, index):\n    return x[index + 10**9]\n@njit\n"
    assert "IndexError" in message_on("float_matvec", "x[column]", "read(x, column)", tmp_path, decorator=helper)


def test_a_kernel_that_is_wrong_only_with_threads_is_told_so():
    """A real race may not happen, so this kernel is wrong whenever it runs as its decorator compiled it."""
    names = LAB.solved()
    right = names["threaded_matvec"]

    class Racing(type(right)):
        def __call__(self, *arguments):
            return names["tiled_matvec"](*arguments) + 100

    right.__class__ = Racing
    assert "two threads write to the same place" in evaluate_task(LAB, TASKS["threaded_matvec"], names).message


@pytest.fixture
def attempt(monkeypatch):
    """Attempts the target on a small matrix, and leaves its speed out of the verdict."""
    monkeypatch.setattr(kernel, "_FULL", kernel._REHEARSAL)
    lab = replace(LAB, goals=[replace(LAB.goals[0], at_least=0), LAB.goals[1]])

    def run(**edits):
        names = LAB.solved(**edits)
        names["threaded_matvec"] = numba.njit(names["threaded_matvec"].py_func)  # this compiles far sooner
        return evaluate_target(lab, names, RandomTrial(3, is_full=True))[0].message

    return run


def test_the_solution_is_exact_enough_for_the_target(attempt):
    assert attempt() == "target: reached."


@pytest.mark.parametrize("shortcut", ["stored answer", "stored float copy"])
def test_nothing_that_is_kept_between_calls_reaches_the_target(shortcut, attempt):
    assert "largest error of a call" in attempt(**SHORTCUTS["g_kernel"][shortcut])


@pytest.mark.parametrize(
    ("edits", "advice"),
    [
        ({"threaded_matvec": ("y[tile, row]", "y[tile + 10**9, row]")}, "IndexError"),
        ({"fast_matvec": ("x_levels, x_scales = ", "return x[:5]\n    _ = ")}, "array of the shape (512,)"),
        ({"fast_matvec": ("x_levels, x_scales = ", "return x * np.nan\n    _ = ")}, "error of a call (%) is nan"),
    ],
)
def test_the_target_explains_a_product_that_has_passed_no_check(edits, advice, attempt):
    assert advice in attempt(**edits)


def test_each_side_is_timed_on_one_thread_and_on_all_whatever_the_other_did():
    before, seen = torch.get_num_threads(), []

    def timer():
        seen.append((torch.get_num_threads(), numba.get_num_threads()))
        return 1

    def meddler():
        torch.set_num_threads(before + 1)
        return 1

    benchmark._time_in_turns({"meddler": meddler, "timer": timer}, benchmark.Plan(0, turns=2, settling_seconds=0))
    threads = min(before, numba.config.NUMBA_NUM_THREADS)
    assert set(seen) == {(1, 1), (threads, threads)} and torch.get_num_threads() == before


def test_without_numba_the_lab_says_how_to_install_it_and_the_others_are_graded():
    program = """
import sys
sys.modules["numba"] = None
from course_kit.labs.scoring import identify_lab, score_lab
from course_utils import CourseError
from course_utils.exercises import start_lab
assert identify_lab(["def something(): ..."]) is None
for start in (lambda: start_lab("g_kernel", {}), lambda: next(score_lab("g_kernel", [], {}))):
    try:
        start()
    except CourseError as error:
        print(error)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).count('-m pip install "numba') == 2


def test_without_triton_its_exercise_is_skipped(monkeypatch):
    monkeypatch.setattr(evaluation, "find_spec", lambda _: None)
    names = LAB.solved()
    verdict = start_lab("g_kernel", names).check(names["triton_matvec"])
    assert verdict.status == "not checked" and "skipped" in verdict.message


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("", "", "triton_matvec: correct."),
        ("2 * pairs + 1", "2 * pairs", "values differ"),
        ("tl.sum", "tl.total", "has no attribute 'total'"),
        ("y + tile * TILE", "y + 2**44 + tile * TILE", "outside its tensor"),
    ],
)
def test_a_triton_kernel_is_checked_in_the_interpreter(old, new, advice, tmp_path):
    assert advice in message_on("triton_matvec", old, new, tmp_path, decorator="")


@pytest.mark.slow
@needs_triton
def test_the_triton_solution_compiles_for_colabs_gpu(tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source = inspect.getsource(LAB.solution.triton_matvec).replace(": Any", "")
    function = typed_into({"tl": triton.language, "__name__": "cell"}, source, tmp_path)["triton_matvec"]
    types = {"packed": "*u8", "scales": "*fp32", "x": "*fp32", "y": "*fp32", "GROUPS": "constexpr", "TILE": "constexpr"}
    program = ASTSource(triton.jit(function), types, {"GROUPS": 256, "TILE": 8})
    assert triton.compile(program, target=GPUTarget("cuda", 75, 32)).asm["cubin"]
