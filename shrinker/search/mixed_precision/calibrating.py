"""The one pass through a language model that rounds every matrix to every format, on as much text as time allows."""

import math

import torch
from torch import Tensor

from shrinker import tuning
from shrinker.core.allocator import release_freed_memory
from shrinker.core.timing import time_call
from shrinker.loading.language.parts import Llama, block_path
from shrinker.passes.rounding.calibration import advance, rounded_block, rounded_ends
from shrinker.passes.rounding.gptq import Feedback, by_gptq, to_nearest
from shrinker.passes.rounding.sensitivity import predicted_costs
from shrinker.passes.rounding.store import ENDS, FORMATS, Store
from shrinker.search.evaluator import Evaluator
from shrinker.search.trials import Calibration

_TIMED_ROWS = 1024
_TIMED_COLUMNS = 512
_FLOAT_BYTES = 4


class Calibrator:
    """Fills `weights`, and then predicts what each format costs for each matrix. It resumes at the last whole block."""

    def __init__(self, evaluator: Evaluator, model: Llama, tokens: Tensor, weights: Store, state: Calibration) -> None:
        self._evaluator = evaluator
        self._budget = evaluator.budget
        self._model = model
        self._tokens = tokens
        self._weights = weights
        self._state = state
        clock = self._budget.now
        block = model.part(block_path(0))
        hidden = model.embed(tokens[:2])
        self._window_seconds = model.depth * time_call(lambda: advance(model, block, hidden), clock) / len(hidden)
        sample = block.mlp.up_proj.weight[:_TIMED_ROWS, :_TIMED_COLUMNS]
        samples = sum(math.prod(model.shapes[name]) for name in model.matrices) / sample.numel()
        feedback = Feedback.of(torch.eye(sample.shape[1]))
        plain_seconds = time_call(lambda: [to_nearest(sample, format) for format in FORMATS], clock)
        gptq_seconds = time_call(lambda: [by_gptq(sample, feedback, format) for format in FORMATS[:-1]], clock)
        self._plain_seconds = tuning.STORAGE_TIME_FACTOR * samples * plain_seconds
        self._gptq_seconds = samples * gptq_seconds
        self._sensitivity_seconds = tuning.SENSITIVITY_IN_FORWARD_PASSES * self._window_seconds

    @property
    def least_seconds(self) -> float:
        """The time without any calibration, and with one window for the costs."""
        return self._plain_seconds + self._sensitivity_seconds

    def run(self, reserved_seconds: float, seed: int) -> None:
        """Do the work, and leave `reserved_seconds` of the budget for the search."""
        state = self._state
        if state.windows is None:
            state.windows = self._choose_windows(reserved_seconds)
            self._evaluator.save()
        self._round_parts(state.windows, reserved_seconds)
        self._budget.show_activity("measuring each matrix's sensitivity")
        affordable = int((self._budget.left - reserved_seconds) / self._sensitivity_seconds)
        count = max(1, min(tuning.MOST_SENSITIVITY_WINDOWS, affordable))
        unseen = self._tokens[state.windows :].flip(0)[:count]
        state.costs = predicted_costs(self._model, unseen, self._weights.float_block, self._weights.versions, seed)
        self._evaluator.save()

    def _choose_windows(self, reserved_seconds: float) -> int:
        window_bytes = _FLOAT_BYTES * self._model.config.hidden_size * self._tokens.shape[1]
        most = min(tuning.MOST_CALIBRATION_WINDOWS, len(self._tokens) - 1, int(tuning.MOST_HIDDEN_BYTES / window_bytes))
        free_seconds = self._budget.left - reserved_seconds - self.least_seconds - self._gptq_seconds
        affordable = int(tuning.CALIBRATION_TIME_FRACTION * free_seconds / self._window_seconds)
        windows = min(most, max(tuning.FEWEST_CALIBRATION_WINDOWS, affordable))
        self._state.is_hurried |= windows < tuning.HURRIED_CALIBRATION_FRACTION * most
        return windows

    def _round_parts(self, windows: int, reserved_seconds: float) -> None:
        """Round the blocks, and then the embedding and the head. When time runs short, the rest is rounded plainly."""
        model = self._model
        parts = [*map(block_path, range(model.depth)), ENDS]
        hidden = None if self._weights.has(ENDS) else model.embed(self._tokens[:windows])
        for index, part in enumerate(parts):
            self._budget.show_activity(f"rounding part {index + 1} of {len(parts)}")
            plain_seconds_done = self._plain_seconds * index / len(parts)
            if self._budget.left < reserved_seconds + self.least_seconds - plain_seconds_done:
                hidden = None
            if self._weights.has(part):
                if hidden is not None:
                    advance(model, model.part(part), hidden, measuring=False)
                continue
            if part == ENDS:
                self._weights.put(part, rounded_ends(model, hidden, lambda _: FORMATS), {})
            else:
                self._weights.put(part, *rounded_block(model, index, hidden, lambda _: FORMATS))
            release_freed_memory()
            if hidden is None:
                self._state.plain_parts += 1
                self._state.is_hurried = True
            self._evaluator.save()
