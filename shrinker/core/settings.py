"""How a search runs, apart from its targets."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """Where a search writes, its seed and its clock, and the limits that the caller puts on it."""

    runs_folder: Path
    """The job's folder is made in here, unless `out` names one."""
    out: Path | None = None
    seed: int = 0
    labels: Mapping[str, str] = field(default_factory=dict)
    """The caller's names for these settings. They go into the job's identity, its folder's name and its report."""
    most_rounds: int = 12
    most_epochs: float = 100
    """The limit on the distillation in each round."""
    largest_probe_batch: int = 64
    """The most examples on which a cut is tried."""
    step_notes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By technique, further fields for the steps in the report, such as where to read about it."""
    advice_when_out_of_time: str | None = None
    """Replaces the advice to give more minutes, if the limits above are what ends a search."""
    clock: Callable[[], float] = time.perf_counter
    """Every decision about time reads this clock, in seconds."""

    def with_notes(self, steps: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
        """Return the steps of a trial, each with its `step_notes`."""
        return [{**step, **self.step_notes.get(step["technique"], {})} for step in steps]
