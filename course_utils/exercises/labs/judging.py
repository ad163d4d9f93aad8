"""Judges a learner's functions one at a time, and then all together against the target."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from course_utils._system.devices import seeded
from course_utils.exercises.checking import Verdict, standing_in
from course_utils.exercises.comparing import Comparison, described
from course_utils.exercises.labs.lab import Lab, Names, Outcome, Task, Trial
from course_utils.exercises.labs.watching import RuleBroken, no_floats, own_work

SEEN = 0
"""The seed of the cases that a learner gets."""
Case = tuple[Any, ...]


def draw_cases(task: Task, seed: int) -> Sequence[Case]:
    with seeded(seed):
        return task.cases()


def judge_task(lab: Lab, task: Task, names: Names, seed: int = SEEN) -> Verdict:
    """The solutions stand in for the functions before this one, so that a mistake counts once."""
    if not callable(answer := names.get(task.name)):
        return Verdict("not attempted", f"{task.name}: not attempted.")
    solved = lab.solved()
    earlier = {name: solved[name] for name in lab.functions()[: lab.functions().index(task.name)]}
    cases = draw_cases(task, seed)
    try:
        with standing_in(names, earlier):
            given = _results(task, answer, cases)
        problem = _problem(lab, task, given, cases, seed)
    except NotImplementedError:
        return Verdict("not attempted", f"{task.name}: not attempted.")
    except Exception as error:  # whatever an answer raises, Run All goes on
        problem = _explained(error, names)
    if problem:
        return Verdict("wrong", f"{task.name}: not yet. {problem}")
    return Verdict("correct", f"{task.name}: correct.")


def _results(task: Task, function: Callable[..., Any], cases: Sequence[Case]) -> list[Any]:
    results = []
    for arguments in cases:
        with seeded(), own_work(), no_floats() if task.integers_only else nullcontext():
            result = function(*arguments)
        if result is None:
            raise RuleBroken("It returns None: is a `return` missing?")
        results.append(task.seen_as(result, *arguments))
    return results


def _problem(lab: Lab, task: Task, given: list[Any], used: Sequence[Case], seed: int) -> str | None:
    comparison, cases = Comparison(task.tolerance, task.ties), draw_cases(task, seed)
    if any(map(Comparison().difference, used, cases)):
        return "It changes one of its arguments. Work on a copy, such as `copy.deepcopy` or `.clone()` gives."
    differences = list(map(comparison.difference, given, _results(task, lab.solved()[task.name], cases)))
    if not any(differences):
        return None
    for advice, edit in task.mistakes.items():
        with suppress(Exception):  # on some inputs a mistake raises, and then it is not the one that was made
            mistaken = _results(task, lab.solved(**{task.name: edit})[task.name], draw_cases(task, seed))
            if not comparison.difference(given, mistaken):
                return advice
    index = next(index for index, difference in enumerate(differences) if difference)
    call = f"{task.name}({', '.join(map(described, cases[index]))})"
    again = f" `lab.cases({task.name})[{index}]` gives these arguments." if seed == SEEN else ""
    return f"For {call}, {differences[index]}.{again}"


def _explained(error: Exception, names: Names) -> str:
    if isinstance(error, RuleBroken):
        return str(error)
    own = [step for step in traceback.walk_tb(error.__traceback__) if step[0].f_globals is names]
    line = own and traceback.StackSummary.extract(iter(own))[-1].line
    return f"{f'`{line}`' if line else 'It'} raised {type(error).__name__}: {error}"


@dataclass(frozen=True)
class _Work:
    """The learner's functions as attributes, each watched while it runs."""

    _names: Names

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def watched(*arguments: Any) -> Any:
            if name not in self._names:
                raise NotImplementedError
            with own_work():
                return self._names[name](*arguments)

        return watched


def judge_target(lab: Lab, names: Names, trial: Trial) -> tuple[Verdict, Outcome | None]:
    """Nothing stands in here. In a rehearsal, "correct" means only that the code ran."""
    try:
        with seeded(trial.seed):
            outcome = lab.attempt(_Work(names), trial)
    except NotImplementedError:
        return Verdict("not attempted", "target: not attempted."), None
    except Exception as error:  # whatever an answer raises, Run All goes on
        return Verdict("wrong", f"target: not yet. {_explained(error, names)}"), None
    if not trial.counts:
        return Verdict("correct", "target: your code runs, but this was a rehearsal, and decides nothing."), outcome
    pairs = zip(lab.goals, outcome.figures, strict=True)
    if missed := [
        f"{goal.label} is {value:,g}, and should be {goal}" for goal, value in pairs if not goal.met_by(value)
    ]:
        return Verdict("wrong", f"target: not yet. The {'; the '.join(missed)}."), outcome
    return Verdict("correct", "target: reached."), outcome
