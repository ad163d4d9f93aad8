"""Taking a model through a list of steps. Each result is saved, so an interrupted run can resume."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import nn

from course_utils.data import ImageData
from course_utils.lesson.scoreboard import duration
from course_utils.measure import accuracy
from course_utils.profiles import Profile
from course_utils.recipes import Recipe
from course_utils.storage.checkpoints import SUFFIX, Checkpoint, load_checkpoint, save_checkpoint
from shrinker.core import CourseError
from shrinker.core.tensor_files import digest
from shrinker.loading.classifiers.factories import Factory

STATE_SUFFIX = ".state"


@dataclass(frozen=True)
class StepResult:
    """What a technique returns: a model, the recipe that it was trained with, and anything to note about it."""

    model: nn.Module
    recipe: Recipe | None = None
    record: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StepContext:
    """What a technique is given: the model so far with its recipe, and the earlier steps' results by name."""

    model: nn.Module
    recipe: Recipe | None
    earlier: Mapping[str, Checkpoint]
    data: ImageData
    profile: Profile
    seed: int
    resume_file: Path


@dataclass(frozen=True)
class Step:
    """The call `technique(context, **settings)`, whose result is saved under `name`."""

    name: str
    technique: Callable[..., StepResult]
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StepRunner:
    """Runs steps, and saves a checkpoint for each in `folder`. That must hold none from other settings."""

    folder: Path
    data: ImageData
    profile: Profile
    seed: int
    factory: Factory | None = None

    def run(self, steps: Sequence[Step], model: nn.Module, recipe: Recipe | None = None) -> dict[str, Checkpoint]:
        """Run the steps that have no checkpoint yet, and return all checkpoints by name.

        Each step starts from the file of the step before it, so a resumed run equals an uninterrupted one.
        """
        self._require_unbroken_chain(steps)
        done: dict[str, Checkpoint] = {}
        replaced_by_user: set[str] = set()
        for step in steps:
            resume_file = self.folder / f"{step.name}{STATE_SUFFIX}"
            if not self._path(step).exists():
                print(f"{step.name}: {'resuming' if resume_file.exists() else 'starting'}", flush=True)
                context = StepContext(model, recipe, dict(done), self.data, self.profile, self.seed, resume_file)
                self._run_step(step, context)
            stage = load_checkpoint(self._path(step), self.data.name, factory=self.factory)
            if self._is_as_written(step, stage):
                self._require_made_from(step, stage, done, replaced_by_user)
            else:
                stage = self._with_new_record(step, stage)
                replaced_by_user.add(step.name)
            done[step.name] = stage
            resume_file.unlink(missing_ok=True)
            model, recipe = stage.model, stage.recipe
            score = stage.record["validation_accuracy"]
            print(f"{step.name}: {score:.2f}% on validation, made in {duration(stage.record['seconds'])}", flush=True)
        return done

    def _path(self, step: Step) -> Path:
        return self.folder / f"{step.name}{SUFFIX}"

    def _run_step(self, step: Step, context: StepContext) -> None:
        """Apply the step's technique, and save the result with hashes of its weights and of the earlier stages."""
        started = time.perf_counter()
        result = step.technique(context, **step.settings)
        record = {"seconds": time.perf_counter() - started, "images_seen": 0, **result.record}
        record["validation_accuracy"] = accuracy(result.model, self.data.validation)
        record["sha256"] = digest(result.model.state_dict())
        record["made_from"] = {name: stage.sha256 for name, stage in context.earlier.items()}
        save_checkpoint(result.model, self._path(step), self.data, recipe=result.recipe, record=record)

    def _is_as_written(self, step: Step, stage: Checkpoint) -> bool:
        """Return whether the file is still the one that a step wrote, and not one that the user saved over it."""
        if (stage.classes, stage.image_shape) != (tuple(self.data.classes), tuple(self.data.image_shape)):
            raise CourseError(
                f"{self._path(step)} is for other classes or another image size than this run.\n"
                "Put the run's own file back, or move this one and the later stages away so that they are made again."
            )
        if "sha256" in stage.record:
            return bool(stage.record["sha256"] == stage.sha256)
        return scores_as_recorded(stage, self.data)  # releases 1 and 2 recorded no hash

    def _with_new_record(self, step: Step, stage: Checkpoint) -> Checkpoint:
        """Return the user's own checkpoint with a record that is true of it."""
        note = f"{self._path(step).name} was changed after the run wrote it. The run goes on from it as it is now."
        score = accuracy(stage.model, self.data.validation)
        return replace(stage, record={"seconds": 0.0, "images_seen": 0, "validation_accuracy": score, "notes": [note]})

    def _require_made_from(
        self, step: Step, stage: Checkpoint, earlier: Mapping[str, Checkpoint], replaced: set[str]
    ) -> None:
        """Refuse a stage if an earlier one has changed since it was made."""
        hashes = stage.record.get("made_from", {})  # releases 1 and 2 recorded none
        for name, checkpoint in earlier.items():
            has_changed = hashes[name] != checkpoint.sha256 if name in hashes else name in replaced
            if has_changed:
                raise CourseError(
                    f"{self._path(step)} was made from another {name}{SUFFIX} than the one that is there now.\n"
                    f"Put the old one back, or move {self._path(step).name} and the later stages away so that they "
                    "are made again."
                )

    def _require_unbroken_chain(self, steps: Sequence[Step]) -> None:
        """Refuse a gap in the checkpoints. A repeated step may not give what the later ones were made from."""
        for earlier, later in pairwise(map(self._path, steps)):
            if later.exists() and not earlier.exists():
                raise CourseError(
                    f"{self.folder} lacks {earlier.name}, from which its {later.name} was made.\n"
                    "Put it back, or move the later stages away too so that they are made again."
                )


def scores_as_recorded(stage: Checkpoint, data: ImageData) -> bool:
    """Return whether a stage has a step's record, and still has the validation accuracy that is noted there."""
    if not {"seconds", "images_seen", "validation_accuracy"} <= stage.record.keys():
        return False
    tolerance = 0.5 + 100 / len(data.validation)  # another processor can tip a few ties
    return bool(abs(accuracy(stage.model, data.validation) - stage.record["validation_accuracy"]) <= tolerance)
