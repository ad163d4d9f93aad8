"""Distilling the original into a cut network, for as many steps as fit the time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from shrinker import tuning
from shrinker.core.allocator import release_freed_memory
from shrinker.core.devices import device_of, wait_for_gpu
from shrinker.core.settings import SearchSettings
from shrinker.core.timing import SHORTEST_TIME
from shrinker.passes.distillation import TrainingSet, schedule_for, train_student
from shrinker.tasks.base import TrainableTask


class OutOfTime(Exception):
    """The machine slowed down so much during a training that the training cannot be finished."""


class Training(NamedTuple):
    """A trained network, and what its training took."""

    model: nn.Module
    examples_seen: int
    seconds: float


@dataclass
class Teacher:
    """The original, and the examples for which its outputs have been computed so far."""

    task: TrainableTask[Any]
    targets_of: Callable[[Tensor], Tensor]
    batch_size: int
    settings: SearchSettings
    _examples: TrainingSet | None = None
    _examples_made: int = 0
    _seconds_per_example: float = 0

    def distill(self, model: nn.Module, was_cut: bool, planned_end: float, latest_end: float) -> Training:
        """Train a copy of `model` until about `planned_end`. Raise `OutOfTime` if `latest_end` passes."""
        clock = self.settings.clock

        def give_up_if_late() -> None:
            if clock() > latest_end:
                raise OutOfTime

        def targets_in_time(inputs: Tensor) -> Tensor:
            give_up_if_late()
            return self.targets_of(inputs)

        release_freed_memory()
        student_seconds = self._training_seconds_per_example(model, was_cut)
        most_examples = self.settings.most_epochs * self.task.training_size
        seconds = planned_end - clock()
        # A new example teaches more than a repeated one, as long as the teacher is quick.
        new_examples = min(
            seconds / (student_seconds + self._seconds_per_example),
            tuning.TEACHER_TIME_FRACTION * seconds / self._seconds_per_example,
            most_examples,
        )
        examples = self._add_examples(max(self.batch_size, int(new_examples)), targets_in_time)
        affordable = (planned_end - clock()) / student_seconds
        count = int(max(self.batch_size, min(most_examples, affordable)))
        examples = examples.tail(count)
        started = clock()
        schedule = schedule_for(model, count, self.batch_size, was_cut)
        student = self.task.student(model, examples)
        trained = train_student(student, examples, schedule, self.settings.seed, give_up_if_late)
        release_freed_memory()
        return Training(trained, schedule.steps * schedule.batch_size, clock() - started)

    def _training_seconds_per_example(self, model: nn.Module, was_cut: bool) -> float:
        """Return what training on one example takes. The first of the timed steps is left out: it allocates memory."""
        # The first examples time the teacher too.
        known_examples = self._examples or self._add_examples(2 * self.batch_size, self.targets_of)
        examples = known_examples.tail(self.batch_size)
        step_ends = []

        def note_time() -> None:
            if device_of(model).type != "cpu":
                wait_for_gpu()
            step_ends.append(self.settings.clock())

        schedule = schedule_for(model, tuning.SPEED_TEST_STEPS * self.batch_size, self.batch_size, was_cut)
        train_student(self.task.student(model, examples), examples, schedule, self.settings.seed, note_time)
        step_seconds = (step_ends[-1] - step_ends[0]) / (len(step_ends) - 1)
        return max(SHORTEST_TIME, step_seconds / self.batch_size)

    def _add_examples(self, count: int, targets_of: Callable[[Tensor], Tensor]) -> TrainingSet:
        """Draw new examples, and return them with as many of the earlier ones as memory allows."""
        release_freed_memory()
        started = self.settings.clock()
        numbers = range(self._examples_made, self._examples_made + count)
        examples: TrainingSet = self.task.with_more_examples(self._examples, targets_of, numbers, self.settings.seed)
        self._examples_made += count
        self._seconds_per_example = max(SHORTEST_TIME, (self.settings.clock() - started) / count)
        self._examples = examples.tail(max(count, tuning.MOST_CACHED_VALUES // examples.values_per_example))
        release_freed_memory()
        return self._examples
