"""What a search has made and measured so far, kept in its folder, so that a later call goes on from it."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from course_utils._system import CourseError, write_atomically
from course_utils.engine.shrinking.ledger import LEDGER, WORK

FORMAT = 1
TRIAL = "trial.gguf"
_WORK_FILES = ("model.layers.*.safetensors", "ends.*.safetensors", "validation.safetensors", "test.safetensors", TRIAL)


@dataclass
class Candidate:
    """One file, which is written again from its formats whenever it is needed. Number 0 is the original."""

    number: int
    formats: dict[str, str]
    is_plain: bool
    """Whether its weights are the original's, rounded to the nearest level, and not the store's."""
    bytes: int
    aims: str = ""
    """The targets that it was made for."""
    losses: dict[str, list[float]] = field(default_factory=dict)
    """Of each window, by split."""
    divergence: dict[str, float] = field(default_factory=dict)
    latencies: dict[str, float] = field(default_factory=dict)
    """By threads and machine."""
    seconds: float = 0
    """What writing and judging it took."""


@dataclass
class Ledger:
    folder: Path
    minutes: float
    """The budget by which the amounts of text were chosen."""
    candidates: list[Candidate] = field(default_factory=list)
    scored_windows: int = 0
    calibration_windows: int | None = None
    plain_parts: int = 0
    """Of the blocks and the embedding, how many were rounded without calibration, for lack of time."""
    is_hurried: bool = False
    """Whether more time would have used more of the text."""
    costs: dict[str, dict[str, float]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    """Spent, by the targets and minutes that were asked for."""

    @property
    def work(self) -> Path:
        return self.folder / WORK

    @classmethod
    def open(cls, folder: Path, minutes: float, matrices: Collection[str], original_bytes: int) -> "Ledger":
        """Return the folder's ledger, or a new one. The last two arguments describe the original as it is exported now.

        Work that was hurried is done afresh once there is twice the time for it. So is work on another export:
        release 2 left out a head that the config called tied.
        """
        path = folder / LEDGER
        if path.exists():
            try:
                stored: dict[str, Any] = json.loads(path.read_bytes())
                if stored.pop("format") > FORMAT:
                    raise CourseError(f"{folder} was made by a newer release.\nChoose another with --out, or upgrade.")
                stored["candidates"] = [Candidate(**each) for each in stored["candidates"]]
                ledger = cls(folder, **stored)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise CourseError(f"{path} is damaged.\nDelete it, and the search starts afresh.") from error
            is_stale = any(set(candidate.formats) != set(matrices) for candidate in ledger.candidates)
            if not is_stale and (not ledger.is_hurried or minutes < 2 * ledger.minutes):
                ledger._resize(original_bytes)
                return ledger
            path.unlink()
        for pattern in _WORK_FILES:  # by name, since the user may have put files there too
            for file in list((folder / WORK).glob(pattern)):
                file.unlink()
        return cls(folder, minutes)

    def _resize(self, original_bytes: int) -> None:
        """All candidates have the original's header, which grows with a further stop token or chat template."""
        growth = original_bytes - self.candidates[0].bytes if self.candidates else 0
        for candidate in self.candidates:
            candidate.bytes += growth

    def save(self) -> None:
        stored = {"format": FORMAT, **asdict(self)}
        del stored["folder"]
        write_atomically(self.folder / LEDGER, json.dumps(stored).encode())
