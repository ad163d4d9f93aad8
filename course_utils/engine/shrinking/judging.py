"""Every figure that the search goes by, measured on the exported files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import Tensor

from course_utils._system.allocator import release_freed_memory
from course_utils._system.environment import hardware
from course_utils._system.runtime import OnnxModel
from course_utils._system.tensor_files import read_tensors, write_tensors
from course_utils.compression.distillation import distillation_loss
from course_utils.compression.guided.imitation import output_variances
from course_utils.data import ImageData, Split
from course_utils.engine.shrinking import class_drops
from course_utils.engine.shrinking.drops import Drop, count_views, view
from course_utils.engine.shrinking.ledger import Candidate, Ledger
from course_utils.engine.shrinking.running import answers, race
from course_utils.engine.shrinking.targets import Targets

File = TypeVar("File")

MEAN, ONE_CLASS, RARE_CLASSES, OUTPUTS = (
    "its drop",
    "the loss in one class",
    "the loss in the rare classes",
    "the error of its outputs",
)
"""What a candidate can be rejected for."""
_RARE_IMAGES_IN_ALL_VIEWS = 200


@dataclass(frozen=True)
class Standing(Generic[File]):
    candidate: File
    ms: float
    drop: Drop
    divergence: float
    accepted: bool
    """Whether its drop is within the limit."""
    too_slow: float
    """Its latency, divided by the most that the targets allow."""
    too_large: float

    @property
    def excess(self) -> float:
        """At most 1 if it meets the targets."""
        return max(self.too_slow, self.too_large)

    @property
    def distance(self) -> float:
        """Less is nearer to what the user wants, which without targets is speed."""
        return self.excess or self.ms


def chosen(standings: Sequence[Standing[File]]) -> Standing[File]:
    """The most accurate that meets the targets. If none does, the nearest. Never one that lost too much.

    Drops within a standard error of the least are a tie, which goes to the one nearest to the original.
    """
    accepted = [each for each in standings if each.accepted]
    if meeting := [each for each in accepted if 0 < each.excess <= 1]:
        least = min((each.drop for each in meeting), key=lambda drop: drop.points)
        tied = [each for each in meeting if each.drop.points <= least.points + least.error]
        return min(tied, key=lambda each: each.divergence)
    return min(accepted, key=lambda each: each.distance)


@dataclass
class Judge:
    """Without labels, the original's answers stand in for them."""

    ledger: Ledger
    data: ImageData
    targets: Targets
    labelled: bool
    views: int = 1
    _logits: dict[tuple[int, str], Tensor] = field(default_factory=dict)
    _limits: dict[int, dict[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Taken now, because a slow network is later scored on the first validation images only.
        self._rare = class_drops.rare_splits(self.data) if self.labelled else {}

    def _split(self, name: str) -> Split:
        return self._rare[name] if name in self._rare else getattr(self.data, name)

    @cached_property
    def latencies(self) -> dict[str, float]:
        return self.ledger.latencies.setdefault(f"{self.targets.batch} x {self.targets.threads}, {hardware()}", {})

    def ms(self, candidate: Candidate) -> float:
        self.time_original()
        if str(candidate.number) not in self.latencies:
            self.latencies[str(candidate.number)] = self.timed([self.ledger.file(candidate)])[0]
        return self.latencies[str(candidate.number)]

    def timed(self, files: Sequence[Path | bytes]) -> list[float]:
        """Each takes turns with the original, whose first time stays the scale for all."""
        original, *times = self._race([self.ledger.file(self.ledger.candidates[0]), *files], self._brief)
        scale = self.latencies.setdefault("0", original) / original
        return [scale * ms for ms in times]

    def time_original(self) -> float:
        if "0" not in self.latencies:
            self.timed([])
        return self.latencies["0"]

    def time_all_again(self) -> None:
        """The figures that steered the search were brief, and the fastest of them was likely a lucky one."""
        times = self._race([self.ledger.file(each) for each in self.ledger.candidates], 4 * self._brief)
        self.latencies.update({str(number): ms for number, ms in enumerate(times)})

    @property
    def _brief(self) -> float:
        return min(1.5, self.targets.minutes / 10)

    def _race(self, files: Sequence[Path | bytes], seconds: float) -> list[float]:
        images = self.data.train.images[torch.arange(self.targets.batch) % len(self.data.train)] / 255
        release_freed_memory()
        return race([OnnxModel(file, threads=self.targets.threads) for file in files], images, seconds)

    def logits(self, candidate: Candidate, split: str = "validation") -> Tensor:
        """Views x images x classes. The test images have one view."""
        if (candidate.number, split) not in self._logits:
            views = range(self.views if split == "validation" else 1)
            if split in self._rare:
                views = range(count_views(len(self._rare[split]), _RARE_IMAGES_IN_ALL_VIEWS))
            self._logits[candidate.number, split] = torch.stack(
                [self._answers(candidate, split, each) for each in views]
            )
        return self._logits[candidate.number, split]

    def _answers(self, candidate: Candidate, split: str, number: int) -> Tensor:
        images, batch = self._split(split).images, self.targets.batch if candidate.is_dynamic else 2
        path = self.ledger.logits(candidate, f"{split}{number}.batch{batch}")
        logits = read_tensors(path, "logits", 1)[0]["logits"] if path.exists() else torch.zeros(0)
        if len(logits) < len(images):  # a shorter budget may have looked at fewer
            logits = torch.cat(
                [logits, answers(self.ledger.file(candidate), view(images[len(logits) :], number), batch)]
            )
            write_tensors(path, {"logits": logits}, "logits", 1, {})
        return logits[: len(images)]

    def answers(self, candidate: Candidate, split: str = "validation") -> Tensor:
        return self.logits(candidate, split).argmax(dim=-1)

    def labels(self, split: str = "validation") -> Tensor:
        return self._split(split).labels[None] if self.labelled else self.answers(self.ledger.candidates[0], split)

    def accuracy(self, candidate: Candidate, split: str = "validation") -> float:
        """On the images as they are."""
        right = self.answers(candidate, split)[0] == self.labels(split)[0]
        return 100 * int(right.sum()) / len(right)

    def drop(self, candidate: Candidate, split: str = "validation") -> Drop:
        before, after = (self.answers(each, split) for each in (self.ledger.candidates[0], candidate))
        return Drop.between(before, after, self.labels(split))

    def class_drops(self, candidate: Candidate, split: str = "validation") -> dict[int, Drop]:
        before = self.answers(self.ledger.candidates[0], split)
        return class_drops.drops_by_class(before, self.answers(candidate, split), self.labels(split))

    def class_accuracy(self, candidate: Candidate, label: int) -> float:
        """Return the percentage of a class's test images that the candidate gets right."""
        answers = self.answers(candidate, "test")[self.labels("test") == label]
        return 100 * float((answers == label).double().mean())

    def output_error(self, candidate: Candidate, split: str = "validation") -> float:
        """Return the outputs' squared difference from the original's, in percent of their variance over the images."""
        original = self.logits(self.ledger.candidates[0], split).flatten(0, 1)
        squared_errors = (self.logits(candidate, split).flatten(0, 1) - original).square().mean(dim=0)
        variances = output_variances(self.logits(self.ledger.candidates[0]).flatten(0, 1))
        return 100 * float((squared_errors / variances).mean().nan_to_num(1e6, 1e6))

    def binding_limit(self, candidate: Candidate) -> tuple[str, float]:
        """Return the least `max_drop` that accepts the candidate, after the name of the condition that asks for it."""
        drop = self.drop(candidate)
        # Only a cut network is picked from many, and needs an allowance.
        limits = {MEAN: drop.cautious(self.tried) if candidate.network else max(drop.points, drop.plain)}
        if candidate.number not in self._limits:
            self._limits[candidate.number] = self._other_limits(candidate)
        return max((limits | self._limits[candidate.number]).items(), key=lambda item: item[1])

    def _other_limits(self, candidate: Candidate) -> dict[str, float]:
        original = self.ledger.candidates[0]
        limits = {ONE_CLASS: class_drops.largest_certain_drop(self.class_drops(candidate)) / class_drops.CLASS_FACTOR}
        if not self.labelled:
            # Nothing shows that these outputs are classes. If they are quantities, the largest of them means nothing.
            limits[OUTPUTS] = self.output_error(candidate)
        if self._rare:
            usual = class_drops.probability_drop(self.logits(original), self.logits(candidate), self.labels()[0])
            points = max(
                class_drops.rare_drop(self.logits(original, name), self.logits(candidate, name), split.labels, usual)
                for name, split in self._rare.items()
            )
            limits[RARE_CLASSES] = points / class_drops.CLASS_FACTOR
        return limits

    @property
    def tried(self) -> int:
        return max(1, len(self.ledger.candidates) - 1)

    def standing(self, candidate: Candidate) -> Standing:
        targets, original, drop = self.targets, self.ledger.candidates[0], self.drop(candidate)
        too_slow = 1 / targets.most_ms(self.time_original()) * self.ms(candidate)
        return Standing(
            candidate,
            self.ms(candidate),
            drop,
            float(distillation_loss(self.logits(candidate), self.logits(original), 1)),
            self.binding_limit(candidate)[1] <= targets.max_drop,
            too_slow,
            candidate.bytes / targets.bytes if targets.bytes else 0,
        )

    def standings(self) -> list[Standing]:
        return [self.standing(each) for each in self.ledger.candidates]
