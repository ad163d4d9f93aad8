"""The lessons' exercises, with their solutions and checks. Each module holds one lesson's."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from course_kit.exercises.checking import Exercise
from shrinker.core import CourseError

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


def find_exercise(exercise: Callable[..., Any] | str) -> Exercise:
    """Return the exercise with this name, or with the name of this function."""
    name = getattr(exercise, "__name__", str(exercise))
    if name not in EXERCISES:
        raise CourseError(
            f"There is no exercise called {name!r}.\n"
            f"Pass the function itself, under the name that the lesson gave it: {', '.join(EXERCISES)}."
        )
    return EXERCISES[name]
