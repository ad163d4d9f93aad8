"""Choosing which files to try: a safe one first, and then the mixes of formats that are predicted to do best."""

import math
from collections import Counter
from functools import partial

from torch import nn

from shrinker import tuning
from shrinker.core.words import counted, in_bytes
from shrinker.folders.file_names import LANGUAGE_CHECKPOINT
from shrinker.folders.outputs import Outputs
from shrinker.layers.grids import stored_bytes
from shrinker.loading.language.model import LanguageModel
from shrinker.loading.language.parts import EMBEDDING
from shrinker.passes.allocation import Budget, CostTable, allocate, allocate_within_cost, total
from shrinker.passes.rounding.store import FORMATS
from shrinker.runtimes.llama_cpp.file import weights_by_format
from shrinker.runtimes.llama_cpp.runtime import ORIGINAL_FORMAT
from shrinker.search.evaluator import Evaluator
from shrinker.search.mixed_precision.calibrating import Calibrator
from shrinker.search.mixed_precision.files import TrialFiles
from shrinker.search.results import Result
from shrinker.search.trials import Calibration, Trial
from shrinker.tasks.language.checkpoint import write_checkpoint
from shrinker.tasks.language.task import LanguageTask

CALIBRATED_ROUNDING = "AWQ and GPTQ"
MIXED_PRECISION = "mixed precision"
ONE_FORMAT = "one format"

_SMALLEST_FORMAT = FORMATS[0]
_SAFE_FORMAT = FORMATS[-1]
_SOLVER_TOLERANCE = 2e-6  # of the size, which is kept free so that no mix is a few bytes too large

Formats = dict[str, str]
"""The format of each matrix. One with several formats is called a mix."""


class MixedPrecision:
    """The `Strategy` for language models. It rounds once, and then lets a solver choose each matrix's format."""

    checkpoint_name = LANGUAGE_CHECKPOINT

    def __init__(self, evaluator: Evaluator, task: LanguageTask, files: TrialFiles, seed: int) -> None:
        self._evaluator = evaluator
        self._store = evaluator.store
        self._budget = evaluator.budget
        self._targets = evaluator.targets
        self._job = task.job
        self._model = task.job.model
        self._files = files
        self._seed = seed
        self._is_out_of_time = False
        if self._store.calibration is None:
            self._store.calibration = Calibration(self._targets.minutes)
        self._state = self._store.calibration
        self._state.is_hurried |= task.is_hurried
        for trial in self._store.trials[1:]:  # a store of format 1 has no steps
            trial.steps = self._steps(trial.formats, trial.is_plain)

    def run(self) -> None:
        """Try plain eight bits. Unless that meets the targets, calibrate, and try mixes until one does."""
        self._evaluator.save()
        if len(self._store.trials) == 1:
            if self._evaluator.best().meets_targets or not self._has_time():
                return
            self._try(self._uniform(_SAFE_FORMAT), is_plain=True)
        best = self._evaluator.best()
        if best.meets_targets and best.trial.is_plain:
            return  # no mix could be more accurate
        if not self._calibrate() or not self._time_each_format():
            return
        while len(self._mix_results()) < tuning.MOST_MIXES:
            formats = self._next_mix()
            if formats is None or not self._has_time():
                return
            self._try(formats, goal=self._targets.key)

    def write_checkpoint(self, trial: Trial, outputs: Outputs) -> nn.Module:
        """Save the trial's values as a folder that transformers opens, and return that model."""
        with outputs.trainable(LANGUAGE_CHECKPOINT) as draft:
            network = write_checkpoint(self._job, partial(self._files.weight, trial), draft)
        return LanguageModel(network).eval()

    def advice(self, best: Result, rival: Result | None) -> list[str]:
        """Say whether more time would help, and where the smallest format sets the limit."""
        tips = []
        least_bytes = self._fixed_bytes() + total(self._sizes(), self._uniform(_SMALLEST_FORMAT))
        is_out_of_reach = best.trial.bytes <= least_bytes or (self._targets.bytes or math.inf) < least_bytes
        if (self._is_out_of_time or self._state.is_hurried) and not is_out_of_reach:
            minutes = max(
                tuning.RESTART_MINUTES_FACTOR * max(self._targets.minutes, self._state.minutes),
                math.ceil(tuning.ADVISED_EVALUATIONS * self._store.original.seconds / 60),
            )
            tips.append(f"More time buys more calibration and more mixes: ask again with --minutes {minutes:g}.")
        has_other_way = self._is_out_of_time or (rival is not None and rival.target_ratio <= 1)
        if is_out_of_reach or not has_other_way:
            tips.append(
                f"The smallest format has 4.5 bits a weight, which gives {in_bytes(least_bytes)}. To get beyond it, "
                "prune the model first, or start from a smaller one."
            )
        return tips

    def _try(self, formats: Formats, is_plain: bool = False, goal: str = "") -> None:
        """Build and evaluate a file. `goal` is the key of the targets, if the mix was made for them."""
        self._budget.show_activity("evaluating a file in llama.cpp")
        commonest, _ = Counter(formats.values()).most_common(1)[0]
        trial = Trial(
            number=len(self._store.trials),
            precision=commonest,
            formats=formats,
            steps=self._steps(formats, is_plain),
            is_plain=is_plain,
            goal=goal,
        )
        self._evaluator.add(trial, self._budget.now())

    def _steps(self, formats: Formats, is_plain: bool) -> list[dict[str, str]]:
        """Describe how a file was made, for the report."""
        steps = []
        plain_parts = self._state.plain_parts
        if not is_plain and plain_parts <= self._model.depth:
            tokens = self._job.text.calibration.tokens[: self._state.windows].numel()
            exception = f", but for the last {counted(plain_parts, 'part')}" if plain_parts else ""
            steps.append({"technique": CALIBRATED_ROUNDING, "detail": f"calibrated on {tokens:,} tokens{exception}"})
        weights = weights_by_format(self._model, formats)
        if len(weights) == 1:
            return [*steps, {"technique": ONE_FORMAT, "detail": next(iter(weights))}]
        fractions = [f"{count / weights.total():.0%} {format}" for format, count in sorted(weights.items())]
        return [*steps, {"technique": MIXED_PRECISION, "detail": ", ".join(fractions)}]

    def _uniform(self, format: str) -> Formats:
        return dict.fromkeys(self._model.matrices, format)

    def _find(self, formats: Formats) -> Trial | None:
        """Return the trial with these formats, if there is one."""
        return next((trial for trial in self._store.trials if trial.formats == formats), None)

    def _mix_results(self) -> list[Result]:
        """Return the results of the mixes that were made for this request."""
        return [result for result in self._evaluator.results() if result.trial.goal == self._targets.key]

    @property
    def _speed_matters(self) -> bool:
        """Whether there is a target for the speed, or none at all, which asks for the fastest file."""
        return bool(self._targets.speedup or self._targets.latency_ms or not self._targets.are_set)

    def _seconds_for(self, files: float) -> float:
        """Return the time for evaluating so many more files, and then for the test text and the hand-over."""
        evaluation_seconds = (files + tuning.FINAL_EVALUATIONS) * self._store.trials[-1].seconds
        return evaluation_seconds + self._store.original.seconds  # the hand-over runs the original once more

    def _has_time(self, other_seconds: float = 0) -> bool:
        """Return whether one more file fits the budget, after other work of `other_seconds`.

        The first calibrated file may run over the budget, because without it the calibration would be wasted.
        """
        seconds_left = self._budget.left
        if self._state.costs and all(trial.is_plain for trial in self._store.trials):
            seconds_left += tuning.OVERRUN_BUDGET_FRACTION * self._budget.total
        self._is_out_of_time = seconds_left < self._seconds_for(1) + other_seconds
        return not self._is_out_of_time

    def _calibrate(self) -> bool:
        """Round every matrix to every format, unless an earlier call has. Return whether that is done."""
        if not self._state.costs and self._has_time():
            tokens = self._job.text.calibration.tokens
            calibrator = Calibrator(self._evaluator, tokens, self._files.weights, self._state)
            if self._has_time(calibrator.least_seconds):
                files = tuning.FILES_FOR_A_SPEED_TARGET if self._speed_matters else tuning.FILES_FOR_A_SIZE_TARGET
                calibrator.run(self._seconds_for(files), self._seed)
        return bool(self._state.costs)

    def _time_each_format(self) -> bool:
        """If speed matters, try a file in each format, which tells how fast that one is. Return whether all were."""
        if not self._speed_matters:
            return True
        for format in FORMATS:
            if not self._find(self._uniform(format)):
                if not self._has_time():
                    return False
                self._try(self._uniform(format))
        return True

    def _next_mix(self) -> Formats | None:
        """Return the next mix to try, or None if no new one promises a gain.

        First comes the most accurate mix that meets the targets. If there is none, or it loses too much, next comes
        the one that is nearest to the targets within the limit.
        """
        results = self._mix_results()
        if any(result.accepted and result.meets_targets for result in results):
            return None
        budgets = self._budgets()
        best = self._evaluator.best()
        mix = allocate(self._state.costs, budgets) if self._targets.are_set else None
        if mix is not None:
            tried = self._find(mix)
            if tried is None and all(result.accepted for result in results):
                return mix
            if tried and best.meets_targets and self._evaluator.result(tried).accepted:
                return None
        mix = allocate_within_cost(self._state.costs, self._most_divergence(), budgets)
        if mix is None or self._find(mix):
            return None
        predicted_cost = max(budget.fraction_used(mix) for budget in budgets)
        return mix if predicted_cost < tuning.MIX_GAIN * best.cost else None

    def _budgets(self) -> list[Budget]:
        """Return the targets for the solver. Without any, a budget of 1 ms makes its fraction the latency itself."""
        budgets = []
        if self._targets.bytes:
            most_bytes = (1 - _SOLVER_TOLERANCE) * self._targets.bytes
            budgets.append(Budget(self._sizes(), most_bytes, self._fixed_bytes()))
        if self._speed_matters:
            most_ms = self._targets.most_ms(self._evaluator.latency(self._store.original))
            budgets.append(Budget(self._latencies(), most_ms if math.isfinite(most_ms) else 1))
        return budgets

    def _sizes(self) -> CostTable:
        """Return each matrix's bytes in each format."""
        sizes = {}
        for name in self._model.matrices:
            sizes[name] = {format: stored_bytes(self._model.shapes[name], format) for format in FORMATS}
        return sizes

    def _fixed_bytes(self) -> int:
        """Return the size of a file without its matrices."""
        matrices = sum(stored_bytes(self._model.shapes[name], ORIGINAL_FORMAT) for name in self._model.matrices)
        return self._store.original.bytes - matrices

    def _latencies(self) -> CostTable:
        """Predict each matrix's time in each format, as its fraction of the file that is all in that format."""
        weights_read = {name: math.prod(self._model.shapes[name]) for name in self._model.matrices}
        if self._model.head != EMBEDDING:
            weights_read[EMBEDDING] = 0  # its rows are only looked up
        all_weights = sum(weights_read.values())
        latencies: dict[str, dict[str, float]] = {name: {} for name in weights_read}
        for format in FORMATS:
            uniform = self._find(self._uniform(format))
            assert uniform is not None
            for name, weights in weights_read.items():
                latencies[name][format] = self._evaluator.latency(uniform) * weights / all_weights
        # Earlier mixes show how much too low these predictions are.
        mixes = self._mix_results()
        underestimates = [mix.latency_ms / total(latencies, mix.trial.formats) for mix in mixes]
        correction = max([1, *underestimates]) * tuning.MIX_LATENCY_MARGIN ** len(mixes)
        for by_format in latencies.values():
            for format in by_format:
                by_format[format] *= correction
        return latencies

    def _most_divergence(self) -> float:
        """Return the limit as a predicted KL divergence. The trial that came nearest to the limit gives the scale."""
        limit = self._targets.max_drop
        calibrated = [result for result in self._evaluator.results() if not result.trial.is_plain]
        with_a_loss = [result for result in calibrated if result.needed_limit > 0]
        per_percent = tuning.DIVERGENCE_PER_PERCENT
        if with_a_loss:
            nearest = min(with_a_loss, key=lambda result: abs(result.needed_limit - limit))
            per_percent = total(self._state.costs, nearest.trial.formats) / nearest.needed_limit
        return tuning.MIX_DROP_MARGIN * per_percent * limit
