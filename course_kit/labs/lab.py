"""What a lab consists of."""

import ast
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import CodeType, ModuleType
from typing import Any

from torch import nn

from course_utils.data.protocol import Examples

Names = dict[str, Any]
Edit = tuple[str, str]
"""A piece of the solution's text, and what replaces it."""


@dataclass(frozen=True)
class Task:
    """One function that the learner writes."""

    name: str
    cases: Callable[[], Sequence[tuple[Any, ...]]]
    """Draws the arguments from PyTorch's generator, so that another seed gives unseen ones."""
    hint: str
    mistakes: Mapping[str, Edit]
    """What to say when the answer behaves like the solution with this edit."""
    seen_as: Callable[..., Any] = lambda result, *_: result
    """From the result and the arguments, what is compared. It lets every right answer look the same."""
    tolerance: float = 1e-4
    """For floats, as a share of the largest expected value."""
    ties: bool = False
    """The integers come from rounding floats, so a rare one may tip the other way."""
    integers_only: bool = False
    without_gradients: bool = False
    """The exercise's text asks for `torch.no_grad()`."""


@dataclass(frozen=True)
class Goal:
    label: str
    at_least: float | None = None
    at_most: float | None = None

    def met_by(self, value: float) -> bool:
        return (self.at_least is None or value >= self.at_least) and (self.at_most is None or value <= self.at_most)

    def __str__(self) -> str:
        return f"at least {self.at_least:,g}" if self.at_most is None else f"at most {self.at_most:,g}"


@dataclass(frozen=True)
class Trial:
    """What a target is attempted on."""

    model: nn.Module
    train: Examples
    held_out: Examples
    seed: int
    counts: bool
    """False for a rehearsal: on a few examples, or on data for which the goals were not set."""


@dataclass(frozen=True)
class Outcome:
    figures: Sequence[float]
    """One for each goal, in their order."""
    product: Any


@dataclass(frozen=True)
class Lab:
    solution: ModuleType
    """Defines the functions in the notebook's order, with those that the notebook gives."""
    tasks: Sequence[Task]
    goals: Sequence[Goal]
    attempt: Callable[[Any, Trial], Outcome]
    """Gets the learner's functions as attributes, and measures what they make."""
    advice: str
    """For someone who misses the target."""
    own_trial: Callable[[Any], Trial]
    """From the notebook's `lesson`."""
    unseen_trial: Callable[[int], Trial]
    """From a seed, with held-out examples that the notebook does not load."""
    recipe: str | None = None
    """A last function of the learner's, which has no one right answer. Only the target judges it."""

    def functions(self) -> list[str]:
        return re.findall(r"^def (\w+)", inspect.getsource(self.solution), re.MULTILINE)

    def blanks(self) -> list[str]:
        return [task.name for task in self.tasks] + ([self.recipe] if self.recipe else [])

    def body(self, name: str) -> str:
        """The solution's lines below its signature."""
        source = inspect.getsource(getattr(self.solution, name))
        definition: Any = ast.parse(source).body[0]
        return "\n".join(source.splitlines()[definition.body[0].lineno - 1 :])

    def needs(self, name: str) -> set[str]:
        """`name`, and the functions that its solution calls, directly or not."""
        called = set(re.findall(r"(?<![\w.])(\w+)\(", self.body(name))) & set(self.functions())
        return {name}.union(*map(self.needs, called - {name}))

    def solved(self, **edits: Edit) -> Names:
        """The solution's names as a notebook would hold them, with an edit to any of its functions."""
        source = inspect.getsource(self.solution)
        for name, (old, new) in edits.items():
            if old not in (body := self.body(name)):
                raise ValueError(f"The solution of {name} does not contain {old!r}.")
            source = source.replace(body, body.replace(old, new))
        names: Names = {"__name__": "solved"}
        exec(_compiled(source), names)
        return names


@cache
def _compiled(source: str) -> CodeType:
    return compile(source, "<solved>", "exec")
