"""The one pass through a language model that rounds every matrix to every format, on as much text as time allows."""

import math

import torch
from torch import Tensor, nn

from shrinker import tuning
from shrinker.core.allocator import release_freed_memory
from shrinker.core.timing import time_call
from shrinker.loading.language.parts import block_path
from shrinker.passes.rounding.calibration import (
    collect_hessians,
    forward_in_place,
    round_block,
    round_embedding_and_head,
)
from shrinker.passes.rounding.gptq import HessianFactor, round_by_gptq, round_to_nearest
from shrinker.passes.rounding.sensitivity import predict_divergences
from shrinker.passes.rounding.store import EMBEDDING_AND_HEAD, FORMATS, WeightStore
from shrinker.search.evaluator import Evaluator
from shrinker.search.trials import Calibration

_TIMED_WINDOWS = 2
_TIMED_ROWS = 1024
_TIMED_COLUMNS = 512
_FLOAT_BYTES = 4


class Calibrator:
    """Fills `weights`, and then predicts each matrix's divergence in each format. It resumes after the last block."""

    def __init__(self, evaluator: Evaluator, tokens: Tensor, weights: WeightStore, state: Calibration) -> None:
        self._evaluator = evaluator
        self._budget = evaluator.budget
        self._model = weights.model
        self._tokens = tokens
        self._weights = weights
        self._state = state
        block = self._model.load_module(block_path(0))
        self._window_seconds = self._time_one_window(block)
        self._sensitivity_seconds = tuning.SENSITIVITY_IN_FORWARD_PASSES * self._window_seconds
        self._plain_seconds, self._gptq_seconds = self._time_rounding(block)

    def _time_one_window(self, block: nn.Module) -> float:
        """Return the seconds that calibrating the whole model on one window takes, estimated from one block."""
        hidden = self._model.embed(self._tokens[:_TIMED_WINDOWS])
        seconds = time_call(lambda: collect_hessians(self._model, block, hidden), self._budget.now)
        return self._model.depth * seconds / len(hidden)

    def _time_rounding(self, block: nn.Module) -> tuple[float, float]:
        """Return the seconds that plain rounding and GPTQ take for the whole model, estimated from a sample."""
        sample = block.get_parameter("mlp.up_proj.weight")[:_TIMED_ROWS, :_TIMED_COLUMNS]
        factor = HessianFactor.of(torch.eye(sample.shape[1]))
        gptq_formats = FORMATS[:-1]  # the last has eight bits, and is rounded plainly
        clock = self._budget.now
        plain_seconds = time_call(lambda: [round_to_nearest(sample, format) for format in FORMATS], clock)
        gptq_seconds = time_call(lambda: [round_by_gptq(sample, factor, format) for format in gptq_formats], clock)
        weights = sum(math.prod(self._model.shapes[name]) for name in self._model.matrices)
        samples = weights / sample.numel()
        return tuning.STORAGE_TIME_FACTOR * samples * plain_seconds, samples * gptq_seconds

    @property
    def least_seconds(self) -> float:
        """The time that `run` takes with plain rounding alone, and with one window for the sensitivities."""
        return self._plain_seconds + self._sensitivity_seconds

    def run(self, reserved_seconds: float, seed: int) -> None:
        """Round the model and predict the divergences, and leave `reserved_seconds` of the budget for the search."""
        state = self._state
        if state.windows is None:
            state.windows = self._choose_windows(reserved_seconds)
            self._evaluator.save()
        self._round_parts(state.windows, reserved_seconds)
        self._budget.show_activity("measuring each matrix's sensitivity")
        affordable = int((self._budget.left - reserved_seconds) / self._sensitivity_seconds)
        count = max(1, min(tuning.MOST_SENSITIVITY_WINDOWS, affordable))
        unseen = self._tokens[state.windows :].flip(0)[:count]  # from the end: the first windows have calibrated
        weights = self._weights
        state.costs = predict_divergences(self._model, unseen, weights.float_block, weights.encodings, seed)
        self._evaluator.save()

    def _choose_windows(self, reserved_seconds: float) -> int:
        """Return how many windows calibrate, within the time and the memory. One is left for the sensitivities."""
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
        parts = [*map(block_path, range(model.depth)), EMBEDDING_AND_HEAD]
        hidden = None if self._weights.has(EMBEDDING_AND_HEAD) else model.embed(self._tokens[:windows])
        for index, part in enumerate(parts):
            self._budget.show_activity(f"rounding part {index + 1} of {len(parts)}")
            plain_seconds_done = self._plain_seconds * index / len(parts)
            if self._budget.left < reserved_seconds + self.least_seconds - plain_seconds_done:
                hidden = None
            if self._weights.has(part):
                if hidden is not None:  # an earlier call rounded it, but later blocks need its output
                    forward_in_place(model, model.load_module(part), hidden)
                continue
            if part == EMBEDDING_AND_HEAD:
                self._weights.put(part, round_embedding_and_head(model, hidden, lambda _: FORMATS), {})
            else:
                self._weights.put(part, *round_block(model, index, hidden, lambda _: FORMATS))
            release_freed_memory()
            if hidden is None:
                self._state.plain_parts += 1
                self._state.is_hurried = True
            self._evaluator.save()
