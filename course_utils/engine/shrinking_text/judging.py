"""Every figure that the search goes by, measured on the written files in llama.cpp."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from course_utils._system.allocator import release_freed_memory
from course_utils._system.environment import hardware
from course_utils._system.tensor_files import read_tensors, write_tensors
from course_utils.engine.shrinking.drops import Drop
from course_utils.engine.shrinking.judging import Standing
from course_utils.engine.shrinking.targets import Targets
from course_utils.engine.shrinking_text.inputs import Job
from course_utils.engine.shrinking_text.ledger import TRIAL, Candidate, Ledger
from course_utils.engine.shrinking_text.store import Store
from course_utils.language.llama.file import write
from course_utils.language.llama.grids import Stored
from course_utils.language.llama.rounding import to_nearest
from course_utils.language.llama.runtime import GgufModel

MODEL, ORIGINAL = "model.gguf", "original.gguf"
_MOST_WINDOWS, _FEWEST_WINDOWS = 32, 2
_SCORING_SHARE = 0.015  # of the budget, for one file on one split
_TIMED_TOKENS = 32


@dataclass
class Judge:
    job: Job
    ledger: Ledger
    store: Store
    targets: Targets
    _on_trial: int | None = None

    @property
    def original(self) -> Candidate:
        return self.ledger.candidates[0]

    def add(self, formats: dict[str, str], is_plain: bool, aims: str = "") -> Candidate:
        started, candidate = time.monotonic(), Candidate(len(self.ledger.candidates), formats, is_plain, 0, aims)
        self._on_trial = None
        candidate.bytes = self.file(candidate).stat().st_size
        self.ms(candidate)
        self.score(candidate, "validation")
        candidate.seconds = time.monotonic() - started
        self.ledger.candidates.append(candidate)
        return candidate

    def stored(self, candidate: Candidate, name: str) -> Stored:
        format = candidate.formats.get(name, "F32")
        rounded = None if candidate.is_plain else self.store.get(name, format)
        return rounded or to_nearest(self.job.model.read(name), format)

    def write(self, candidate: Candidate, path: Path) -> None:
        write(
            path, self.job.model, self.job.vocabulary, candidate.formats, lambda name, _: self.stored(candidate, name)
        )

    def file(self, candidate: Candidate) -> Path:
        """The candidates take turns in one file."""
        if candidate.number and candidate.number != self._on_trial:
            self.write(candidate, self.ledger.work / TRIAL)
            self._on_trial = candidate.number
        release_freed_memory()
        return self.ledger.work / TRIAL if candidate.number else self.ledger.folder / ORIGINAL

    def ms(self, candidate: Candidate) -> float:
        """For each generated token. Two large files would not fit in memory together, so each is timed alone."""
        where = f"{self.targets.threads}, {hardware()}"
        if where not in candidate.latencies:
            with GgufModel(self.file(candidate), self.targets.threads) as model:
                once = 1 / model.speed(prompt=8, tokens=4, repeats=1).decoding
                affordable = min(5, 0.3 * self.targets.minutes) / once
                tokens = round(max(4, min(_TIMED_TOKENS, affordable / 3, self.job.model.context - 12)))
                repeats = round(max(3, min(9, affordable / tokens)))
                rates = [model.speed(prompt=8, tokens=tokens, repeats=1).decoding for _ in range(repeats)]
                candidate.latencies[where] = 1000 / max(rates)  # a busy moment can only slow it
        return candidate.latencies[where]

    def score(self, candidate: Candidate, split: str) -> None:
        if split in candidate.losses:
            return
        windows, reference = getattr(self.job.text, split), self.ledger.work / f"{split}.safetensors"
        hidden = self._hidden(candidate, windows.tokens)
        if not candidate.number:
            write_tensors(reference, {"hidden": hidden}, "hidden states", 1, {})
        name = self.job.model.head
        head, true_head = self.stored(candidate, name), Stored("F32", self.job.model.read(name))
        losses, divergence = [], 0.0
        true_hidden = read_tensors(reference, "hidden states", 1)[0]["hidden"]
        for own, true, labels in zip(hidden, true_hidden, windows.labels, strict=False):
            logs = head.times(own).log_softmax(dim=-1)
            losses.append(F.nll_loss(logs, labels).item())
            if candidate.number:
                divergence += F.kl_div(logs, true_head.times(true).softmax(dim=-1), reduction="batchmean").item()
        candidate.losses[split], candidate.divergence[split] = losses, divergence / len(losses)

    def _hidden(self, candidate: Candidate, windows: Tensor) -> Tensor:
        """The first file that is scored settles how many windows all are scored on."""
        ledger = self.ledger
        with GgufModel(self.file(candidate), context=windows.shape[1] + 1) as model:
            hidden, started = [model.hidden(windows[0])], time.monotonic()
            hidden += [model.hidden(each) for each in windows[1:_FEWEST_WINDOWS]]
            if not ledger.scored_windows:
                affordable = int(_SCORING_SHARE * 60 * ledger.minutes / (time.monotonic() - started + 1e-6))
                ledger.scored_windows = max(_FEWEST_WINDOWS, min(_MOST_WINDOWS, affordable))
                ledger.is_hurried |= ledger.scored_windows < min(_MOST_WINDOWS // 4, len(windows))
            return torch.stack(
                hidden + [model.hidden(each) for each in windows[_FEWEST_WINDOWS : ledger.scored_windows]]
            )

    def perplexity(self, candidate: Candidate, split: str = "validation") -> float:
        return math.exp(math.fsum(candidate.losses[split]) / len(candidate.losses[split]))

    def test_rise(self, candidate: Candidate) -> float:
        """Return the percent by which perplexity on the test text is above the original's."""
        return 100 * (self.perplexity(candidate, "test") / self.perplexity(self.original, "test") - 1)

    def drop(self, candidate: Candidate, split: str = "validation") -> Drop:
        """In percent of perplexity, paired by window.

        Few windows say little about their own spread. But a token's change of loss has a variance of about twice the
        KL divergence, which gives a floor.
        """
        changes = torch.tensor(candidate.losses[split]).double() - torch.tensor(self.original.losses[split])
        floor = 2 * max(0, candidate.divergence[split]) / self.job.text.validation.tokens.shape[1]
        variance = max(floor, float(changes.var()) if len(changes) > 1 else 0)
        rise = 100 * math.expm1(float(changes.mean()))
        return Drop(rise, (100 + rise) * math.sqrt(variance / len(changes)), rise, len(changes))

    @property
    def tried(self) -> int:
        return max(1, len(self.ledger.candidates) - 1)

    def limit_needed(self, candidate: Candidate) -> float:
        """The least `max_drop` that accepts it."""
        return self.drop(candidate).cautious(self.tried)

    def standing(self, candidate: Candidate) -> Standing[Candidate]:
        targets, ms = self.targets, self.ms(candidate)
        return Standing(
            candidate,
            ms,
            self.drop(candidate),
            candidate.divergence["validation"],
            self.limit_needed(candidate) <= targets.max_drop,
            ms / targets.most_ms(self.ms(self.original)),
            candidate.bytes / targets.bytes if targets.bytes else 0,
        )

    def standings(self) -> list[Standing[Candidate]]:
        return [self.standing(each) for each in self.ledger.candidates]
