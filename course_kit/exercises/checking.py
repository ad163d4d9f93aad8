"""Checks an answer to a lesson's exercise: against the solution first, and then against the common mistakes."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal

from course_kit.exercises.comparing import Comparison, describe

Function = Callable[..., Any]
Cases = Sequence[tuple[Any, ...]]
_STRICT = Comparison(tolerance=1e-4)
_LENIENT = Comparison(tolerance=1e-5, ignores_types=True)


@dataclass(frozen=True)
class Verdict:
    """The result of a check, with the message for the learner."""

    status: Literal["not attempted", "correct", "wrong", "not checked"]
    message: str

    def _ipython_display_(self) -> None:
        """Show nothing, because `check` has printed the message already."""


@dataclass(frozen=True)
class Exercise:
    """One function that the learner writes in a lesson. It has the name of its solution."""

    solution: Function
    cases: Callable[[], Cases]
    """Returns the arguments of every test call. They are made afresh, because an answer may change them."""
    hint: str
    mistakes: Mapping[str, Function]
    """Maps advice to a wrong implementation. An answer that behaves like that one gets the advice."""
    also_right: Sequence[Function] = ()
    """Other correct implementations, where the exercise's text leaves a choice."""
    is_strict: bool = False
    """Whether types must match and arguments stay unchanged, so that the lesson can continue with the answer."""
    observe: Function = lambda result, *_: result
    """Takes the result and the arguments, and returns what is compared."""

    def check(self, answer: Function) -> Verdict:
        """Return the verdict on `answer`."""
        return evaluate_exercise(self, answer)

    def usable_function(self, answer: Function) -> tuple[Function, bool]:
        """Return `answer` if it is correct and the solution otherwise, and whether it is `answer`."""
        answer = original_answer(answer)
        if answer is not self.solution and self.check(answer).status == "correct":
            return answer, True
        return _substitute_for(answer, self.solution), False

    def solution_source(self) -> str:
        """Return the solution's code, after the imports that it needs."""
        source = inspect.getsource(self.solution)
        used_words = set(re.findall(r"\w+", source)) - {"as"}
        imports = []
        for line in inspect.getsource(sys.modules[self.solution.__module__]).splitlines():
            imported_words = re.findall(r"\w+", line.rpartition("import ")[2])
            if line.startswith(("import ", "from ")) and used_words.intersection(imported_words):
                imports.append(line)
        return "\n".join([*imports, "", source]).lstrip()


def _substitute_for(answer: Function, solution: Function) -> Function:
    """Return a function that runs `solution`, and from which `original_answer` recovers `answer`."""

    @wraps(solution)
    def substitute(*arguments: Any, **keywords: Any) -> Any:
        return solution(*arguments, **keywords)

    vars(substitute)["_answer"] = answer
    return substitute


def original_answer(function: Function) -> Function:
    """Return the learner's function that `yours_or_ours` replaced with `function`, or else `function` itself."""
    answer: Function = getattr(function, "_answer", function)
    return answer


@contextmanager
def override_names(names: dict[str, Any], overrides: dict[str, Any]) -> Iterator[None]:
    """Put `overrides` into the namespace `names` until the block ends."""
    before = {name: names[name] for name in overrides if name in names}
    names.update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del names[name]
        names.update(before)


def evaluate_exercise(exercise: Exercise, answer: Function) -> Verdict:
    """Return the verdict on the learner's own function, even if `answer` is what `yours_or_ours` put in its place."""
    name = exercise.solution.__name__
    cases = exercise.cases()
    answer = original_answer(answer)
    names = getattr(answer, "__globals__", {})
    # A recursive answer must call itself, and not the solution that has taken its name.
    overrides = {name: answer} if name in names and original_answer(names[name]) is answer else {}
    try:
        with override_names(names, overrides):
            results = _run_cases(exercise, answer, cases)
    except NotImplementedError:
        return Verdict("not attempted", f"{name}: not attempted.")
    except Exception as error:  # whatever an answer raises, Run All goes on
        return Verdict("wrong", f"{name}: not yet. It raised {type(error).__name__}: {error}")
    if problem := _find_problem(exercise, results, cases):
        return Verdict("wrong", f"{name}: not yet. {problem}")
    return Verdict("correct", f"{name}: correct.")


def _run_cases(exercise: Exercise, function: Function, cases: Cases) -> list[Any]:
    results = []
    for arguments in cases:
        result = function(*arguments)
        results.append(None if result is None else exercise.observe(result, *arguments))
    return results


def _find_problem(exercise: Exercise, results: list[Any], used_cases: Cases) -> str | None:
    """Return what is wrong with the `results` that an answer gave for `used_cases`, or None."""
    comparison = _STRICT if exercise.is_strict else _LENIENT

    def behaves_like(function: Function) -> bool:
        reference = _run_cases(exercise, function, exercise.cases())
        return not any(map(comparison.difference, results, reference))

    if exercise.is_strict and Comparison().difference(used_cases, exercise.cases()):
        return "It changes one of its arguments, which the caller still needs. Work on a copy."
    if any(behaves_like(function) for function in (exercise.solution, *exercise.also_right)):
        return None
    if all(result is None for result in results):
        return "It returns None: is a `return` missing?"
    for advice, mistake in exercise.mistakes.items():
        # The answer did not raise, so a mistake that does is no match.
        with suppress(ArithmeticError, LookupError, RuntimeError, ValueError):
            if behaves_like(mistake):
                return advice
    return _describe_first_failure(exercise, results, comparison)


def _describe_first_failure(exercise: Exercise, results: list[Any], comparison: Comparison) -> str | None:
    name = exercise.solution.__name__
    expected_results = _run_cases(exercise, exercise.solution, exercise.cases())
    for arguments, given, expected in zip(exercise.cases(), results, expected_results, strict=True):
        if difference := comparison.difference(given, expected):
            if exercise.is_strict:
                return f"For {name}({', '.join(map(describe, arguments))}), {difference}."
            return f"{name}({', '.join(map(repr, arguments))}) should give {expected!r}, and gave {given!r}."
    return None
