"""Predicting the next token, as a task of the search."""

import math
from typing import Any

import torch
from torch.nn import functional as F

from shrinker import tuning
from shrinker.core.tensor_files import read_tensors, write_tensors
from shrinker.core.timing import Clock, time_call
from shrinker.layers.grids import Stored
from shrinker.runtimes.llama_cpp.session import GgufModel, read_head
from shrinker.tasks.base import Candidate, Scores
from shrinker.tasks.drops import Drop
from shrinker.tasks.language.inputs import LanguageJob
from shrinker.tasks.language.wording import LanguageWording, usage_lines

File = Candidate[GgufModel]

_SAMPLE_TOKENS = 16
_HIDDEN_STATES = "hidden states"


class LanguageTask:
    """A drop is in percent of perplexity."""

    def __init__(self, job: LanguageJob, clock: Clock) -> None:
        self.job = job
        self.dataset = job.text.name
        self.windows = tuning.MOST_SCORED_WINDOWS
        self._clock = clock

    @property
    def wording(self) -> LanguageWording:
        return LanguageWording(self.job, self.windows)

    @property
    def is_hurried(self) -> bool:
        """Whether there was time to score only little of the text."""
        return self.windows < min(tuning.ENOUGH_SCORED_WINDOWS, len(self.job.text.validation))

    def limit_scoring(
        self, original: File, example_seconds: float, seconds: float, sizes: dict[str, int], may_grow: bool
    ) -> None:
        """A whole window is read much faster than its tokens are generated, so one is timed. The size never grows."""
        if "windows" not in sizes:
            with original.open() as session:
                window_seconds = time_call(lambda: session.hidden(self.job.text.validation.tokens[0]), self._clock)
            affordable = int(tuning.TEXT_SCORING_BUDGET_FRACTION * seconds / window_seconds)
            sizes["windows"] = max(tuning.FEWEST_SCORED_WINDOWS, min(tuning.MOST_SCORED_WINDOWS, affordable))
        self.windows = sizes["windows"]

    def evaluate(self, candidate: File, original: File, split: str) -> Scores:
        if split not in candidate.measurements:
            candidate.measurements[split] = self._measure(candidate, split)
        losses = torch.tensor(candidate.measurements[split]["losses"], dtype=torch.float64)
        original_losses = torch.tensor(original.measurements[split]["losses"], dtype=torch.float64)
        divergence = candidate.measurements[split]["divergence"]
        changes = losses - original_losses
        # Few windows say little about their own spread. But the change of one token's loss has a variance of about
        # twice the KL divergence, which gives a floor.
        variance = 2 * max(0, divergence) / self.job.text.validation.tokens.shape[1]
        if len(changes) > 1:
            variance = max(variance, float(changes.var()))
        rise = 100 * math.expm1(float(changes.mean()))
        standard_error = (100 + rise) * math.sqrt(variance / len(changes))
        return Scores(math.exp(losses.mean()), Drop(rise, standard_error, rise, len(changes)), divergence)

    def report_fields(self, original: File, chosen: File, test_scores: tuple[Scores, Scores]) -> dict[str, Any]:
        text = self.job.text
        length = min(_SAMPLE_TOKENS, self.job.model.context // 4)
        prompt = self.job.vocabulary.tokenizer.decode(text.test.tokens[0, :length], skip_special_tokens=True)
        samples = {"prompt": prompt}
        for name, candidate in (("original", original), ("chosen", chosen)):
            with candidate.open() as session:
                samples[name] = session.generate(prompt or " ", length)
        return {
            "validation_tokens": text.validation.tokens[: self.windows].numel(),
            "test_tokens": text.test.tokens[: self.windows].numel(),
            "samples": samples,
            "usage": usage_lines(has_chat_template=bool(self.job.vocabulary.templates)),
        }

    def extra_files(self) -> dict[str, bytes]:
        return {}

    def _measure(self, candidate: File, split: str) -> dict[str, Any]:
        """Return each window's loss, and the mean KL divergence. The original's hidden states are kept in a file."""
        windows = getattr(self.job.text, split).head(self.windows)
        with candidate.open() as session:
            hidden = torch.stack([session.hidden(window) for window in windows.tokens])
        reference_file = candidate.folder / f"{split}.safetensors"
        if candidate.number == 0:
            write_tensors(reference_file, {"hidden": hidden}, _HIDDEN_STATES, 1, {})
        reference = read_tensors(reference_file, _HIDDEN_STATES, 1)[0]["hidden"]
        head = read_head(candidate.file())
        original_head = Stored("F32", self.job.model.read(self.job.model.head))
        losses = []
        divergence = 0.0
        for states, original_states, labels in zip(hidden, reference, windows.labels, strict=True):
            log_probabilities = head.times(states).log_softmax(dim=-1)
            losses.append(F.nll_loss(log_probabilities, labels).item())
            if candidate.number:
                probabilities = original_head.times(original_states).softmax(dim=-1)
                divergence += F.kl_div(log_probabilities, probabilities, reduction="batchmean").item()
        return {"losses": losses, "divergence": divergence / len(losses)}
