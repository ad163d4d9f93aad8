"""What the user needs, checked where it enters. It imports no PyTorch, so that a typo is refused at once."""

import json
import math
import os
from dataclasses import asdict, dataclass
from numbers import Integral, Real

from shrinker.core import CourseError
from shrinker.core.quantities import read_quantity

_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_MOST_BATCH = 1024


@dataclass(frozen=True)
class Targets:
    max_drop: float
    speedup: float | None
    latency_ms: float | None
    bytes: int | None
    batch: int
    threads: int
    minutes: float

    @property
    def key(self) -> str:
        """Tells this request from any other, in a store of trials."""
        return json.dumps(asdict(self))

    @property
    def are_set(self) -> bool:
        return any((self.speedup, self.latency_ms, self.bytes))

    def most_ms(self, original_ms: float) -> float:
        return min(self.latency_ms or math.inf, original_ms / self.speedup if self.speedup else math.inf)


def checked_targets(
    max_drop: float | None,
    speedup: float | None,
    latency: float | None,
    size: int | str | None,
    batch: int,
    threads: int,
    minutes: float,
) -> Targets:
    max_drop, cores = 1 if max_drop is None else max_drop, os.cpu_count() or 1
    _require("--max-drop", max_drop, Real, 0, 100, "points of accuracy or percent of perplexity, from 0 to 100")
    _require("--batch", batch, Integral, 1, _MOST_BATCH, f"a whole number from 1 to {_MOST_BATCH}")
    _require("--threads", threads, Integral, 1, cores, f"a whole number from 1 to {cores}, this machine's cores")
    _require("--minutes", minutes, Real, 1e-9, 1e9, "a number above 0, such as 20")
    if speedup is not None:
        _require("--speedup", speedup, Real, 1, 1e9, "how many times faster, from 1 up: 2 is half the time")
    if latency is not None:
        _require("--latency", latency, Real, 1e-9, 1e9, "milliseconds above 0, such as 2.5")
    speedup, latency = (each and float(each) for each in (speedup, latency))
    return Targets(float(max_drop), speedup, latency, _bytes(size), int(batch), int(threads), float(minutes))


def _require(flag: str, value: float, kind: type, least: float, most: float, wanted: str) -> None:
    if isinstance(value, bool) or not (isinstance(value, kind) and least <= value <= most):
        raise CourseError(f"{flag} {value!r} cannot be used.\nGive {wanted}.")


def _bytes(size: int | str | None) -> int | None:
    """From Python, a whole number is bytes. Text needs its unit, since 5 would hardly mean bytes."""
    if size is None:
        return None
    text = f"{size}B" if isinstance(size, Integral) else str(size)
    advice = "a number and a unit, such as 5MB, 2.5MiB or 800kB"
    count = read_quantity("--size", text, _UNITS | {unit[:-1]: _UNITS[unit] for unit in _UNITS if unit != "b"}, advice)
    if not 1 <= count < 1e18:
        raise CourseError(f"--size {size!r} cannot be used.\nGive {advice}.")
    return round(count)
