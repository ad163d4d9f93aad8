"""The search: a safe result first, and then rounds of cutting and distilling until the time is spent."""

import json
import math
import shutil
import time
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from course_utils._system.allocator import release_freed_memory
from course_utils._system.devices import default_device
from course_utils._system.errors import cause_of
from course_utils.compression.distillation import distillation_loss
from course_utils.compression.guided import imitation
from course_utils.compression.guided.statistics import TEMPERATURE, recalibrated_logits
from course_utils.data import Split
from course_utils.data.class_balance import with_rare_classes_repeated
from course_utils.engine.shrinking import rounds
from course_utils.engine.shrinking.costs import cost_in
from course_utils.engine.shrinking.drops import Drop
from course_utils.engine.shrinking.exporting import add_files, raise_if_not_the_models_fault
from course_utils.engine.shrinking.judging import Judge
from course_utils.engine.shrinking.layer_times import LayerTimes, calls_of
from course_utils.engine.shrinking.ledger import WORK, Candidate, Effort, Ledger
from course_utils.engine.shrinking.levers import PLACES, sample_batches
from course_utils.engine.shrinking.pace import Pace
from course_utils.engine.shrinking.planning import Plan, next_plan
from course_utils.engine.shrinking.ranking import Cutter
from course_utils.engine.shrinking.running import teacher_from
from course_utils.engine.shrinking.wording import FASTNAS, NO_TIME, SEARCH, TOO_FEW_IMAGES, described, steps_between
from course_utils.engine.starting_point import StartingPoint
from course_utils.engine.steps import Engine, Step
from course_utils.measure import weighted_layers
from course_utils.profiles import Settings
from course_utils.storage.checkpoints import SUFFIX, Checkpoint, load_checkpoint

_FASTNAS_SHARE = 0.05


@dataclass
class Search:
    start: StartingPoint
    settings: Settings
    pace: Pace
    effort: Effort
    flip: bool = True
    levers: list[str] = field(default_factory=lambda: list(PLACES))

    @property
    def judge(self) -> Judge:
        return self.pace.judge

    @property
    def ledger(self) -> Ledger:
        return self.judge.ledger

    def run(self) -> None:
        self.ledger.skipped.pop(SEARCH, None)
        if not any(
            each.accepted and each.candidate.int8 and not each.candidate.network for each in self.judge.standings()
        ):
            self.pace.clock.doing("int8 alone")
            self._add(self.start.model, Candidate(0, 0, [], 0, False), self.pace.after(0.2))
        while plan := self._plan() or self._plan_after_timing():
            self.effort.rounds += 1
            try:
                self._round(plan)
            except rounds.Fruitless as reason:
                self.ledger.skipped[SEARCH] = str(reason)
            except Exception as error:  # the user's network, in a shape or a mode that its author did not foresee
                raise_if_not_the_models_fault(error)
                self._give_up_a_lever(cause_of(error))
        shutil.rmtree(self._engine.folder, ignore_errors=True)
        self.effort.is_finished = True
        self._save()

    def network(self, candidate: Candidate) -> nn.Module:
        if not candidate.network:
            return self.start.model.to(default_device())
        return load_checkpoint(self.ledger.checkpoint(candidate.network), factory=self.start.factory).model

    def _plan(self) -> Plan | None:
        if SEARCH in self.ledger.skipped or self.effort.rounds >= self.settings.profile.search_limits[0]:
            return None
        pace, limit, images = self.pace, self.judge.targets.max_drop, len(self.judge.data.validation)
        left = pace.deadline - time.monotonic()
        # A step of training costs about three forward passes, on a network of half the size.
        plan = next_plan(self.judge.standings(), self._aims, limit, left, pace.usual_round, pace.images_in(0.7))
        if plan and Drop(0, 100 / images, 0, images).allowance(self.judge.tried + 1) > limit:
            self.ledger.skipped[SEARCH] = TOO_FEW_IMAGES
        elif left >= 2.5 * pace.judging:
            return plan
        elif plan and not self.effort.rounds:
            self.ledger.skipped[SEARCH] = NO_TIME
        return None

    def _plan_after_timing(self) -> Plan | None:
        """A target that was only just met may now be missed."""
        self.pace.clock.doing("timing every candidate")
        self.judge.time_all_again()
        return self._plan()

    def _round(self, plan: Plan) -> None:
        pace, parent, started = self.pace, plan.parent.candidate, time.monotonic()
        model = self.network(parent)
        shutil.rmtree(self._engine.folder, ignore_errors=True)
        by_fastnas = any(each["technique"] == FASTNAS for each in parent.steps)
        if plan.depth:
            pace.clock.doing("ranking cuts")
            calls = calls_of(model, self.judge.data.image_shape)
            cutter = Cutter(cost_in(plan.parent, calls, self._times[parent.int8]), self.levers)
            try:
                options = {"batches": self._batches, "depth": plan.depth, "seconds": 0.25 * plan.seconds}
                smaller = self._step(rounds.cut, model, cutter=cutter, **options).model
            finally:
                self._note_levers(cutter)
            rival = None if parent.network else self._fastnas_rival(model, smaller, cutter)
            model, by_fastnas = rival or smaller, by_fastnas or bool(rival)
        pace.clock.doing("distilling")
        until = min(pace.deadline, started + plan.seconds) - pace.judging
        latest = pace.deadline + 0.1 * pace.clock.total - pace.judging
        made = self._step(
            rounds.distilled, model, tutor=self._tutor, was_cut=bool(plan.depth), until=until, latest=latest
        )
        seen = parent.images_seen + made.record["images_seen"]
        since_cut = [*([] if plan.depth else parent.since_cut), made.record["seconds"]]
        self._keep(rounds.distilled, made, by_fastnas, images_seen=seen, since_cut=since_cut)

    def _fastnas_rival(self, model: nn.Module, ours: nn.Module, cutter: Cutter) -> nn.Module | None:
        """It becomes a candidate once. If it adds less divergence for what it saves, the search goes on from it."""
        if FASTNAS in self.ledger.used:
            return None
        # It scores about three subnets for each layer, each on some 250 images.
        seconds = 10 + 750 * len(weighted_layers(model)) * self.pace.per_image + self.pace.judging
        if seconds > _FASTNAS_SHARE * self.pace.clock.total:
            self.ledger.skipped[FASTNAS] = (
                f"It would take about {seconds:.0f} s, over {_FASTNAS_SHARE:.0%} of the time."
            )
            return None
        self.pace.clock.doing(FASTNAS)
        try:
            self._keep(rounds.searched, made := self._step(rounds.searched, model, like=ours), True)
        except Exception as error:  # Model Optimizer on the user's network
            raise_if_not_the_models_fault(error)
            self.ledger.skipped[FASTNAS] = f"{cause_of(error)}."
            return None
        self.ledger.used.append(FASTNAS)

        def price(smaller: nn.Module) -> float:
            before, after = (cutter.total(calls_of(each, self.judge.data.image_shape)) for each in (model, smaller))
            theirs, its = (recalibrated_logits(each, self._batches[0]) for each in (model, smaller))
            return float(distillation_loss(its, theirs, TEMPERATURE)) / (before - after) if after < before else math.inf

        return made.model if price(made.model) < price(ours) else None

    def _step(self, technique: Any, model: nn.Module, **settings: Any) -> Checkpoint:
        release_freed_memory()
        return self._engine.run([Step(technique.__name__, technique, settings)], model)[technique.__name__]

    def _keep(self, technique: Any, made: Checkpoint, by_fastnas: bool, **facts: Any) -> None:
        network = 1 + max(each.network for each in self.ledger.candidates)
        (self._engine.folder / f"{technique.__name__}{SUFFIX}").replace(self.ledger.checkpoint(network))
        steps = steps_between(self.start.model, made.model, by_fastnas, facts.get("images_seen", 0))
        self.pace.clock.doing("judging the exported file")
        draft = Candidate(0, network, steps, 0, False, self._aims, **facts)
        self._add(made.model, draft, min(self.pace.deadline, self.pace.after(0.1)))

    def _add(self, model: nn.Module, draft: Candidate, deadline: float) -> None:
        known, training = len(self.ledger.candidates), self.judge.data.train
        calibration = training.images[with_rare_classes_repeated(training.labels)[:96]] / 255
        release_freed_memory()
        add_files(model, draft, self.judge, calibration.split(4), deadline)
        self._save()
        for candidate in self.ledger.candidates[known:]:
            self.pace.clock.say(described(self.judge.standing(candidate), self.judge))

    def _save(self) -> None:
        self.effort.seconds = self.pace.clock.spent
        self.ledger.save()

    def _note_levers(self, cutter: Cutter) -> None:
        self.ledger.used = sorted({*self.ledger.used, *cutter.fitting})
        for lever in self.levers:
            if fault := cutter.faults.get(lever):
                self.ledger.skipped[lever] = f"It fails on this network ({fault})."
            elif lever in cutter.examined:
                self.ledger.skipped[lever] = "This network has no place where it saves anything."
            else:
                self.ledger.skipped.setdefault(lever, NO_TIME)

    def _give_up_a_lever(self, cause: str) -> None:
        """Which one made the network fail is unknown, so the boldest goes first. With the last, the search ends."""
        lever, *others = [each for each in self.levers if each in self.ledger.used] or [SEARCH]
        for each in {lever} if others else {lever, SEARCH}:
            self.ledger.skipped[each] = f"A cut network could not be trained or exported ({cause})."
        self.ledger.used = [each for each in self.ledger.used if each != lever]
        self.levers = [each for each in self.levers if each != lever]

    @cached_property
    def _aims(self) -> str:
        """With more minutes, the same search goes on."""
        return json.dumps(asdict(replace(self.judge.targets, minutes=0)))

    @cached_property
    def _times(self) -> dict[bool, LayerTimes]:
        return {int8: LayerTimes(self.judge.targets.batch, self.judge.targets.threads, int8) for int8 in (False, True)}

    @cached_property
    def _batches(self) -> list[Tensor]:
        most = max(16, 2 * self.settings.profile.calibration_batch)
        return sample_batches(self.judge.data.train, self.pace.probe_size(len(weighted_layers(self.start.model)), most))

    @cached_property
    def _engine(self) -> Engine:
        """Only FastNAS goes by its scores in PyTorch, so it gets few validation images."""
        data, settings = self.judge.data, self.settings
        validation = Split(data.validation.images, self.judge.labels()[0]).head(len(self._batches[0]))
        folder, data = self.ledger.folder / WORK / "round", replace(data, validation=validation)
        return Engine(folder, data, settings.profile, settings.seed, self.start.factory, say=lambda _: None)

    @cached_property
    def _tutor(self) -> rounds.Tutor:
        """An int8 teacher will do if it is accurate. A GPU runs the original faster still."""
        if default_device().type == "cpu":
            uncut = (each for each in self.judge.standings() if each.accepted and not each.candidate.network)
            teacher = teacher_from(self.ledger.file(min(uncut, key=lambda each: each.ms).candidate))
        else:
            teacher = partial(imitation.outputs, self.start.model.to(default_device()))
        # A slow network needs its few steps more, and each of its images takes much memory.
        batch = 32 if self.pace.per_image < 0.025 else 16 if self.pace.per_image < 0.1 else 8
        return rounds.Tutor(teacher, self.judge.data.train, self.judge.labelled, self.settings.seed, batch, self.flip)
