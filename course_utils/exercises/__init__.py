"""Exercises that check themselves: `check(my_function)`, `hint(my_function)`, `solution(my_function)`."""

import inspect
import re
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from course_utils._system import CourseError
from course_utils.exercises.checking import Exercise, Verdict, in_place_of, judge, own_answer
from course_utils.exercises.labs.workbench import start_lab

__all__ = ["check", "hint", "solution", "start_lab", "yours_or_ours"]

_LESSONS = (
    "start_here baseline fastnas_pruning fine_tuning quantization low_bits distillation deployment own_model "
    "sparsity regimes when_to_prune low_rank four_bit_formats language_models calibrated_rounding "
    "pruning_language_models serving"
)
BY_LESSON: list[dict[str, Exercise]] = [
    {each.solution.__name__: each for each in import_module(f"{__name__}.{lesson}").EXERCISES}
    for lesson in _LESSONS.split()
]
EXERCISES = {name: exercise for lesson in BY_LESSON for name, exercise in lesson.items()}


def check(answer: Callable[..., Any]) -> Verdict:
    """Print "not attempted", "correct" or what is probably wrong. The function's name picks the exercise."""
    verdict = judge(_find(answer), answer)
    print(verdict.message)
    return verdict


def yours_or_ours(answer: Callable[..., Any]) -> Callable[..., Any]:
    """The function for the rest of the lesson to use: `answer` if it is correct, and otherwise the solution.

    Either way, `check` on the result gives the verdict on `answer`.
    """
    exercise, answer = _find(answer), own_answer(answer)
    is_yours = answer is not exercise.solution and judge(exercise, answer).status == "correct"
    print(f"The lesson goes on with {'your' if is_yours else 'our'} {exercise.solution.__name__}.")
    return answer if is_yours else in_place_of(answer, exercise.solution)


def hint(exercise: Callable[..., Any] | str) -> None:
    """Print a nudge towards the solution."""
    print(_find(exercise).hint)


def solution(exercise: Callable[..., Any] | str) -> None:
    """Print a solution that can be pasted into a cell."""
    function = _find(exercise).solution
    source = inspect.getsource(function)
    module = inspect.getsource(sys.modules[function.__module__])
    imports = [line for line in module.splitlines() if line.startswith(("import ", "from "))]
    words = set(re.findall(r"\w+", source)) - {"as"}
    needed = [line for line in imports if words & set(re.findall(r"\w+", line.rpartition("import ")[2]))]
    print("\n".join([*needed, "", source]).lstrip())


def _find(exercise: Callable[..., Any] | str) -> Exercise:
    name = getattr(exercise, "__name__", str(exercise))
    if name not in EXERCISES:
        raise CourseError(
            f"There is no exercise called {name!r}.\n"
            f"Pass the function itself, under the name that the lesson gave it: {', '.join(EXERCISES)}."
        )
    return EXERCISES[name]
