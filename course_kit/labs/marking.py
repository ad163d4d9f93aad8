"""A handed-in lab's marks, on inputs that its author has not seen."""

import ast
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from course_kit.labs import NAMES, load_lab
from course_kit.labs.judging import SEEN, judge_target, judge_task
from course_kit.labs.lab import Lab, Names, Task, Trial

FUNCTION_POINTS, TARGET_POINTS = 70, 30
Result = tuple[str, str]
"""A status and a message."""
Runner = Callable[[str, Callable[[], Result]], Result]


@dataclass(frozen=True)
class Marks:
    results: dict[str, Result]
    points: float
    possible: int
    notes: list[str]


def lab_of(cells: Sequence[str]) -> str | None:
    """Return the lab that a notebook starts or, if that line is gone, the lab of which it defines most functions."""
    code = re.sub(r"(?m)^\s*#.*", "", "\n".join(cells))
    defined = set(re.findall(r"\bdef\s+(\w+)", code))

    def fraction_defined(name: str) -> float:
        blanks = load_lab(name).blanks()
        return len(defined.intersection(blanks)) / len(blanks)

    if "start_lab" in code and (started := [name for name in NAMES if re.search(f"[\"']{name}[\"']", code)]):
        return max(started, key=fraction_defined)
    likeliest = max(NAMES, key=fraction_defined)
    return likeliest if fraction_defined(likeliest) > 0.5 else None


def mark(name: str, cells: Sequence[str], names: Names, run: Runner = lambda _, check: check()) -> Iterator[Marks]:
    """Yield the marks for the functions, and then those with the target. `run` calls each check, within its limits."""
    lab, letter = load_lab(name), name[0]
    # The same notebook always gets the same inputs, and any edit to it draws others.
    seed = zlib.crc32("\n".join(cells).encode(errors="replace")) or SEEN + 1
    results = {
        f"{letter}.{task.name}": run(task.name, partial(_task_result, lab, task, names, seed)) for task in lab.tasks
    }
    points = round(FUNCTION_POINTS * [status for status, _ in results.values()].count("correct") / len(results), 1)
    copied = _count_copied(lab, cells)
    notes = [f"{copied} functions are the course's solution, word for word"] if 2 * copied > len(lab.tasks) else []
    target = f"{letter}.target"
    marks = Marks(results | {target: ("did not end", "")}, points, FUNCTION_POINTS + TARGET_POINTS, notes)
    yield marks

    trial = lab.unseen_trial(seed)
    if not trial.counts:
        advice = "the target was not judged: that takes the real data (see Grading, in the teaching guide)"
        yield Marks(results, points, FUNCTION_POINTS, [*notes, advice])
        return
    status, message = run("target", partial(_target_result, lab, names, trial))
    points += TARGET_POINTS * (status == "correct")
    yield replace(marks, results=results | {target: (status, message)}, points=points)


def _task_result(lab: Lab, task: Task, names: Names, seed: int) -> Result:
    verdict = judge_task(lab, task, names)
    if verdict.status == "correct":
        verdict = judge_task(lab, task, names, seed)
    return verdict.status, verdict.message


def _target_result(lab: Lab, names: Names, trial: Trial) -> Result:
    verdict, _ = judge_target(lab, names, trial)
    return verdict.status, verdict.message


def _count_copied(lab: Lab, cells: Sequence[str]) -> int:
    def code(definition: Any) -> list[str]:
        return [ast.dump(line) for line in definition.body[ast.get_docstring(definition) is not None :]]

    written: dict[str, list[str]] = {}
    for cell in cells:
        with suppress(SyntaxError, ValueError, RecursionError):
            nodes = ast.parse(re.sub(r"(?m)^[%!].*", "", cell)).body
            written |= {node.name: code(node) for node in nodes if isinstance(node, ast.FunctionDef)}
    return sum(written.get(name) == code(ast.parse(f"def f():\n{lab.body(name)}").body[0]) for name in lab.blanks())
