"""What a search has made so far, kept in its folder, so that a later call goes on from it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from course_utils._system import CourseError, write_atomically
from course_utils._system.errors import tells_of_resources
from course_utils.engine.outputs import Outputs
from course_utils.engine.report_files import ORIGINAL
from course_utils.storage.checkpoints import SUFFIX

FORMAT = 1
LEDGER, WORK = "search.json", "candidates"


@dataclass(frozen=True)
class Candidate:
    """One exported file. Number 0 is the original."""

    number: int
    network: int
    """Names the float network that it was exported from, which is 0 for the original's."""
    steps: list[dict[str, str]]
    bytes: int
    int8: bool
    aims: str = ""
    """The targets that it was made for."""
    images_seen: int = 0
    """In all its distillation."""
    since_cut: list[float] = field(default_factory=list)
    """The seconds of each distillation since its last cut."""
    seconds: float = 0
    """What exporting and judging it took."""
    is_dynamic: bool = False
    """Whether it measures its ranges as it runs, so that an image's answer depends on its batch."""


@dataclass
class Effort:
    seconds: float = 0
    rounds: int = 0
    is_finished: bool = False


@dataclass
class Ledger:
    folder: Path
    candidates: list[Candidate] = field(default_factory=list)
    latencies: dict[str, dict[str, float]] = field(default_factory=dict)
    """By batch, threads and machine, and then by candidate."""
    efforts: dict[str, Effort] = field(default_factory=dict)
    """By the targets and minutes that were asked for."""
    scored: list[int] = field(default_factory=list)
    """How many validation images, test images and views the candidates are scored on."""
    skipped: dict[str, str] = field(default_factory=dict)
    """By lever, why it is not used."""
    used: list[str] = field(default_factory=list)
    """The levers that fit the network."""

    @classmethod
    def open(cls, folder: Path) -> "Ledger":
        path = folder / LEDGER
        if not path.exists():
            return cls(folder)
        try:
            stored: dict[str, Any] = json.loads(path.read_bytes())
            if stored.pop("format") > FORMAT:
                raise CourseError(f"{folder} was made by a newer release.\nChoose another with --out, or upgrade.")
            stored["candidates"] = [Candidate(**each) for each in stored["candidates"]]
            stored["efforts"] = {request: Effort(**each) for request, each in stored["efforts"].items()}
            ledger = cls(folder, **stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CourseError(f"{path} is damaged.\nDelete it, and the search starts afresh.") from error
        for each in ledger.candidates:
            for file in (ledger.file(each), *[ledger.checkpoint(each.network)] * bool(each.network)):
                if not file.exists():
                    raise CourseError(f"{file} is missing.\nPut it back, or delete {path} to start the search afresh.")
        ledger._forget_failures_of_the_machine()
        return ledger

    def _forget_failures_of_the_machine(self) -> None:
        """Release 2 stored a full disk or exhausted memory as the reason why a technique does not fit the model."""
        if stale := [lever for lever, reason in self.skipped.items() if tells_of_resources(reason)]:
            self.skipped = {lever: reason for lever, reason in self.skipped.items() if lever not in stale}
            self.efforts = {}

    def save(self) -> None:
        stored = {"format": FORMAT, **asdict(self)}
        del stored["folder"]
        write_atomically(self.folder / LEDGER, json.dumps(stored, indent=1).encode())

    def file(self, candidate: Candidate) -> Path:
        return self.folder / WORK / f"{candidate.number}.onnx" if candidate.number else self.folder / ORIGINAL

    def checkpoint(self, network: int) -> Path:
        return self.folder / WORK / f"network{network}{SUFFIX}"

    def logits(self, candidate: Candidate, images: str) -> Path:
        return self.folder / WORK / f"{candidate.number}.{images}.logits"

    def add(self, candidate: Candidate, content: bytes) -> None:
        """An interrupted call may have left files under this number."""
        for stale in (self.folder / WORK).glob(f"{candidate.number}.*.logits"):
            stale.unlink()
        if candidate.number:
            write_atomically(self.file(candidate), content)
        else:
            Outputs(self.folder).write(ORIGINAL, content)
        self.candidates.append(candidate)
