"""Compares an answer with the solution, and then with the usual mistakes."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal

import torch

from course_kit.exercises.comparing import Comparison, described

Function = Callable[..., Any]
Cases = Sequence[tuple[Any, ...]]
_STRICTLY = Comparison(tolerance=1e-4)


@dataclass(frozen=True)
class Exercise:
    solution: Function
    cases: Callable[[], Cases]
    """Makes the arguments afresh each time, in case an answer changes them."""
    hint: str
    mistakes: Mapping[str, Function]
    """What to say when the answer behaves like this function."""
    also_right: Sequence[Function] = ()
    """Answers with other results, where the exercise's text leaves a choice."""
    is_later_addition: bool = False
    """To a lesson of release 1, whose handed-in notebooks are graded without it."""
    is_strict: bool = False
    """The result's types must match, and the arguments stay as they were: a lesson can then go on with the answer."""
    seen_as: Function = lambda result, *_: result
    """From the result and the arguments, what is compared."""

    def check(self, answer: Function) -> "Verdict":
        """Return the verdict on `answer`."""
        return judge(self, answer)

    def usable_function(self, answer: Function) -> tuple[Function, bool]:
        """Return `answer` if it is correct and the solution otherwise, and whether it is `answer`."""
        answer = own_answer(answer)
        if answer is not self.solution and self.check(answer).status == "correct":
            return answer, True
        return in_place_of(answer, self.solution), False

    def solution_source(self) -> str:
        """Return the solution's code, after the imports that it needs."""
        source = inspect.getsource(self.solution)
        module = inspect.getsource(sys.modules[self.solution.__module__])
        imports = [line for line in module.splitlines() if line.startswith(("import ", "from "))]
        words = set(re.findall(r"\w+", source)) - {"as"}
        needed = [line for line in imports if words & set(re.findall(r"\w+", line.rpartition("import ")[2]))]
        return "\n".join([*needed, "", source]).lstrip()


@dataclass(frozen=True)
class Verdict:
    status: Literal["not attempted", "correct", "wrong", "not checked"]
    message: str

    def _ipython_display_(self) -> None:
        """`check` has printed the message already."""


def in_place_of(answer: Function, solution: Function) -> Function:
    """A function that runs `solution`, and remembers the `answer` whose name it is about to take."""

    @wraps(solution)
    def substitute(*arguments: Any, **keywords: Any) -> Any:
        return solution(*arguments, **keywords)

    vars(substitute)["_answer"] = answer
    return substitute


def own_answer(function: Function) -> Function:
    """The learner's function that `function` has replaced, or else `function` itself."""
    answer: Function = getattr(function, "_answer", function)
    return answer


@contextmanager
def standing_in(names: dict[str, Any], substitutes: dict[str, Any]) -> Iterator[None]:
    """Puts the `substitutes` into `names`, inside the block."""
    before = {name: names[name] for name in substitutes if name in names}
    names.update(substitutes)
    try:
        yield
    finally:
        for name in substitutes:
            del names[name]
        names.update(before)


def judge(exercise: Exercise, answer: Function) -> Verdict:
    """The verdict on the learner's own function, even if `answer` is what `yours_or_ours` put in its place."""
    name, cases, own = exercise.solution.__name__, exercise.cases(), own_answer(answer)
    names = getattr(own, "__globals__", {})
    # A recursive answer must call itself, and not the solution that has taken its name.
    restored = {name: own} if name in names and own_answer(names[name]) is own else {}
    try:
        with standing_in(names, restored):
            given = _results(exercise, own, cases)
    except NotImplementedError:
        return Verdict("not attempted", f"{name}: not attempted.")
    except Exception as error:  # whatever an answer raises, Run All goes on
        return Verdict("wrong", f"{name}: not yet. It raised {type(error).__name__}: {error}")
    if problem := _problem(exercise, given, cases):
        return Verdict("wrong", f"{name}: not yet. {problem}")
    return Verdict("correct", f"{name}: correct.")


def _results(exercise: Exercise, function: Function, cases: Cases) -> list[Any]:
    calls = ((function(*arguments), arguments) for arguments in cases)
    return [None if result is None else exercise.seen_as(result, *arguments) for result, arguments in calls]


def _problem(exercise: Exercise, given: list[Any], used: Cases) -> str | None:
    def matches(function: Function) -> list[bool]:
        pairs = zip(given, _results(exercise, function, exercise.cases()), strict=True)
        return [not _STRICTLY.difference(*pair) if exercise.is_strict else _same(*pair) for pair in pairs]

    if exercise.is_strict and any(map(Comparison().difference, used, exercise.cases())):
        return "It changes one of its arguments, which the caller still needs. Work on a copy."
    if all(is_right := matches(exercise.solution)) or any(all(matches(other)) for other in exercise.also_right):
        return None
    if all(value is None for value in given):
        return "It returns None: is a `return` missing?"
    for advice, mistake in exercise.mistakes.items():
        with suppress(ArithmeticError, LookupError, RuntimeError, ValueError):  # the answer did not raise: no match
            if all(matches(mistake)):
                return advice
    index = is_right.index(False)
    arguments, expected = exercise.cases()[index], _results(exercise, exercise.solution, exercise.cases())[index]
    call = f"{exercise.solution.__name__}({', '.join(map(described if exercise.is_strict else repr, arguments))})"
    if exercise.is_strict:
        return f"For {call}, {_STRICTLY.difference(given[index], expected)}."
    return f"{call} should give {expected!r}, and gave {given[index]!r}."


def _same(given: Any, expected: Any) -> bool:
    if isinstance(expected, tuple):
        return isinstance(given, tuple | list) and len(given) == len(expected) and all(map(_same, given, expected))
    try:
        ours, theirs = (torch.as_tensor(value, dtype=torch.float64).cpu() for value in (expected, given))
    except (TypeError, ValueError, RuntimeError):
        return False
    tolerance = 0 if isinstance(expected, int) else 1e-5
    return ours.shape == theirs.shape and torch.allclose(theirs, ours, rtol=tolerance, atol=1e-7)
