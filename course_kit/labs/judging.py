"""Judges a learner's functions one at a time, and then all together against the target."""

import copy
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from course_kit.exercises.checking import Verdict, standing_in
from course_kit.exercises.comparing import Comparison, described
from course_kit.labs.lab import Lab, Names, Outcome, Task, Trial
from course_kit.labs.watching import RuleBroken, no_floats, no_gradients, own_work
from shrinker.core.devices import seeded
from shrinker.core.errors import raise_if_out_of_resources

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
    try:
        with standing_in(names, earlier):
            problem = _problem(lab, task, answer, seed)
    except NotImplementedError:
        return Verdict("not attempted", f"{task.name}: not attempted.")
    except Exception as error:  # whatever an answer raises, Run All goes on
        problem = _explained(error, names)
    if problem:
        return Verdict("wrong", f"{task.name}: not yet. {problem}")
    return Verdict("correct", f"{task.name}: correct.")


def _result(task: Task, function: Callable[..., Any], arguments: Case) -> Any:
    with (
        seeded(),
        no_gradients() if task.without_gradients else nullcontext(),
        own_work(),
        no_floats() if task.integers_only else nullcontext(),
    ):
        result = function(*arguments)
    if result is None:
        raise RuleBroken("It returns None: is a `return` missing?")
    return task.seen_as(result, *arguments)


def _problem(lab: Lab, task: Task, answer: Callable[..., Any], seed: int) -> str | None:
    """What is wrong with `answer`, on the first case that it fails."""
    comparison, solution = Comparison(task.tolerance, task.ties), lab.solved()[task.name]
    for index, drawn in enumerate(draw_cases(task, seed)):
        arguments = copy.deepcopy(drawn)
        given = _result(task, answer, arguments)
        if Comparison().difference(arguments, drawn):
            return "It changes one of its arguments. Work on a copy, such as `copy.deepcopy` or `.clone()` gives."
        if difference := comparison.difference(given, _result(task, solution, drawn)):
            call = f"{task.name}({', '.join(map(described, drawn))})"
            again = f" `lab.cases({task.name})[{index}]` gives these arguments." if seed == SEEN else ""
            return _advice(lab, task, answer, seed) or f"For {call}, {difference}.{again}"
    return None


def _advice(lab: Lab, task: Task, answer: Callable[..., Any], seed: int) -> str | None:
    """The advice for the usual mistake that `answer` behaves like on all cases, if there is one."""

    def outcomes(function: Callable[..., Any]) -> Iterator[Any]:
        for arguments in draw_cases(task, seed):
            try:
                yield _result(task, function, arguments)
            except Exception as error:  # a mistake may raise on an edge case, and then so does the answer
                yield type(error).__name__

    given = list(outcomes(answer)) if task.mistakes else []
    for advice, edit in task.mistakes.items():
        mistaken = outcomes(lab.solved(**{task.name: edit})[task.name])
        if not any(map(Comparison(task.tolerance, task.ties).difference, given, mistaken)):
            return advice
    return None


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
        raise_if_out_of_resources(error)
        return Verdict("wrong", f"target: not yet. {_explained(error, names)}"), None
    if not trial.counts:
        return Verdict("correct", "target: your code runs, but this was a rehearsal, and decides nothing."), outcome
    pairs = zip(lab.goals, outcome.figures, strict=True)
    if missed := [
        f"{goal.label} is {value:,g}, and should be {goal}" for goal, value in pairs if not goal.met_by(value)
    ]:
        return Verdict("wrong", f"target: not yet. The {'; the '.join(missed)}."), outcome
    return Verdict("correct", "target: reached."), outcome
