"""Making the cuts that add the least KL divergence for what they save."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from course_utils._system.allocator import release_freed_memory
from course_utils._system.errors import cause_of, raise_if_out_of_resources
from course_utils.compression.batchnorm import recalibrate
from course_utils.compression.distillation import distillation_loss
from course_utils.compression.guided.statistics import TEMPERATURE, recalibrated_logits
from course_utils.engine.shrinking.layer_times import Call
from course_utils.engine.shrinking.levers import CHANNELS, LOW_RANK, PLACES, RESOLUTION, Cut, Place, Subject, with_cuts

Cost = Callable[[Call], float]
Tried = list[tuple[Cut, float]]
"""One place's cuts, each with the divergence that it adds."""

_MOST_PASSES = 5
_LEAST_KEPT_IN_A_PASS = 0.7
_RESOLUTION_IMAGES = 32
"""One such cut changes every layer, so it must not hang on a few images. It fits nothing, so any will do."""


@dataclass(frozen=True)
class Depth:
    """Keep between `least` and `most` of the cost. Within that, stop when the cuts have done their `damage`."""

    least: float
    most: float
    damage: float = 0
    """Their divergence, as a share of what the network's answers tell about an image."""


class Selection(NamedTuple):
    cuts: list[Cut]
    cost: float
    divergence: float


@dataclass
class Cutter:
    """`cost` is what a layer's call costs, as a rule in milliseconds. `faults` collects why a lever did not work."""

    cost: Cost
    levers: Collection[str] = tuple(PLACES)
    faults: dict[str, str] = field(default_factory=dict)
    examined: set[str] = field(default_factory=set)
    fitting: set[str] = field(default_factory=set)
    """The levers that worked somewhere."""

    def cut(self, model: nn.Module, batches: Sequence[Tensor], depth: Depth, seconds: float) -> nn.Module:
        """A model that is cut to `depth`, or as far as there was time for. If nothing can go, `model` itself.

        Cuts are tried one at a time, which misses how they interact. So a deep cut is made in several passes.
        """
        subject, deadline = Subject(model, batches), time.monotonic() + seconds
        least, most = (share * self.total(subject.calls) for share in (depth.least, depth.most))
        logits = recalibrated_logits(model, batches[0])
        allowed = depth.damage * float(distillation_loss(logits.mean(dim=0), logits, TEMPERATURE))
        for _ in range(_MOST_PASSES):
            made, has_ended = self._one_pass(subject, least, most, allowed, deadline)
            release_freed_memory()
            if cuts := [cut for cut in made.cuts if self._runs(subject, cut)]:
                subject = Subject(recalibrate(with_cuts(subject, cuts), batches), batches)
            allowed -= made.divergence
            if has_ended or not cuts:
                break
            del made, cuts  # they hold the last network and its statistics
            release_freed_memory()
        return subject.model

    def _one_pass(
        self, subject: Subject, least: float, most: float, allowed: float, deadline: float
    ) -> tuple[Selection, bool]:
        """What to cut now, and whether that is all."""
        started, now = time.monotonic(), self.total(subject.calls)
        tried = list(self.tried(subject, deadline))
        is_last = deadline - time.monotonic() < time.monotonic() - started
        made = Selection([], now, 0)
        for deeper in self.ranked(subject.calls, tried, least):
            if deeper.divergence > allowed and made.cost <= most:
                break
            if made.cost < _LEAST_KEPT_IN_A_PASS * now and not is_last:
                return made, False
            made = deeper
        return made, True

    def total(self, calls: Mapping[str, Sequence[Call]]) -> float:
        return sum(self.cost(call) for each in calls.values() for call in each)

    def tried(self, subject: Subject, deadline: float = math.inf) -> Iterator[Tried]:
        """The levers that are quick to try come first, and then the costliest places, in case time runs out."""
        batches, started = subject.batches[: math.ceil(_RESOLUTION_IMAGES / len(subject.batches[0]))], time.monotonic()
        before = torch.cat([recalibrated_logits(subject.model, images) for images in batches])
        statistics_seconds = 8 * len(subject.batches) * (time.monotonic() - started) / len(batches)

        def divergence(cut: Cut) -> float:
            model, probes = with_cuts(subject, [cut]), batches if cut.lever == RESOLUTION else batches[:1]
            after = torch.cat([recalibrated_logits(model, images) for images in probes])
            return max(1e-9, float(distillation_loss(after, before[: len(after)], TEMPERATURE).nan_to_num(math.inf)))

        for lever in self.levers:
            is_hurried = time.monotonic() + statistics_seconds > deadline and "statistics" not in vars(subject)
            if is_hurried and lever in (CHANNELS, LOW_RANK) and self.fitting:
                return
            self.examined.add(lever)
            for place in self._places(subject, lever):
                with self._noting_faults(lever):
                    if cuts := [cut for cut in place() if self._saving(subject.calls, cut) > 0]:
                        yield _with_divergences(cuts, divergence)
                        self.fitting.add(lever)
                if time.monotonic() > deadline and self.fitting:
                    return

    def _places(self, subject: Subject, lever: str) -> list[Place]:
        def cost(layers: Sequence[str]) -> float:
            return self.total({name: subject.calls.get(name, ()) for name in layers})

        with self._noting_faults(lever):
            return [place for _, place in sorted(PLACES[lever](subject), key=lambda each: -cost(each[0]))]
        return []

    def ranked(self, calls: Mapping[str, Sequence[Call]], places: Sequence[Tried], goal: float) -> Iterator[Selection]:
        """Each selection is the last with the one cut that adds the least divergence for its saving, down to `goal`.

        Two cuts that each halve a layer's cost leave a quarter of it.
        """
        costs = {name: self.total({name: each}) for name, each in calls.items()}
        shares = {
            id(cut): {name: self.total({name: each}) / costs[name] for name, each in cut.calls.items()}
            for place in places
            for cut, _ in place
        }
        made: dict[int, tuple[Cut, float]] = {}
        while (excess := sum(costs.values()) - goal) > 0:
            options = []
            for number, place in enumerate(places):
                before, so_far = (shares[id(made[number][0])], made[number][1]) if number in made else ({}, 0.0)
                for cut, divergence in place:
                    after = {
                        name: costs[name] and costs[name] * share / before.get(name, 1)
                        for name, share in shares[id(cut)].items()
                    }
                    saving = sum(costs[name] - cost for name, cost in after.items())
                    if saving > 1e-9 * goal and divergence < math.inf:
                        options.append(((divergence - so_far) / min(saving, excess), number, (cut, divergence), after))
            if not options:
                break
            _, number, made[number], after = min(options, key=lambda option: option[0])
            costs |= after
            yield Selection(
                [cut for cut, _ in made.values()], sum(costs.values()), sum(each for _, each in made.values())
            )

    def _saving(self, calls: Mapping[str, Sequence[Call]], cut: Cut) -> float:
        return self.total({name: calls[name] for name in cut.calls}) - self.total(cut.calls)

    def _runs(self, subject: Subject, cut: Cut) -> bool:
        """Only one depth of its place was tried."""
        with self._noting_faults(cut.lever):
            recalibrated_logits(with_cuts(subject, [cut]), subject.batches[0][:2])
            return True
        return False

    @contextmanager
    def _noting_faults(self, lever: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the user's forward pass, on a shape that its author did not foresee
            raise_if_out_of_resources(error)
            self.faults.setdefault(lever, cause_of(error))


def _with_divergences(cuts: Sequence[Cut], divergence: Callable[[Cut], float]) -> Tried:
    """Where the cuts know their errors, only the middle one is run. Beyond it, harm grows faster than the error."""
    middle = cuts[len(cuts) // 2]
    if middle.error is None:
        return [(cut, _lasting(cut) * divergence(cut)) for cut in cuts]
    measured, ratios = divergence(middle), [(cut.error or 0) / max(middle.error, 1e-30) for cut in cuts]
    return [(cut, measured * max(ratio, ratio**1.5)) for cut, ratio in zip(cuts, ratios, strict=True)]


def _lasting(cut: Cut) -> float:
    """Its harm after distillation, beside that of a cut which came with a repair by least squares.

    Distillation undoes much of it, but it cannot bring back the detail of an image that was small to begin with.
    """
    return 2 if cut.lever == RESOLUTION and min(cut.setting) <= 64 else 0.5
