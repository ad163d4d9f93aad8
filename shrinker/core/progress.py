"""Progress bars that clear themselves, and stay out of logs."""

import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

if TYPE_CHECKING:
    from tqdm import tqdm


def progress_bar(description: str, total: int | None, **options: Any) -> "tqdm[Any]":
    """A bar in terminals and notebooks. COURSE_PROGRESS=0 hides it."""
    from tqdm import tqdm  # here, so that `doctor` can still say that it is missing

    in_notebook = "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
    watched = in_notebook or sys.stderr.isatty()
    hidden = not watched or TimeBudget.is_shown or os.environ.get("COURSE_PROGRESS") == "0"
    # Jupyter paints stderr red, as if something had gone wrong.
    stream = sys.stdout if in_notebook else sys.stderr
    return tqdm(desc=description, total=total, leave=False, disable=hidden, file=stream, mininterval=0.5, **options)


class TimeBudget:
    """A budget of `total` seconds from the moment `started`, on `clock`. Its bar replaces all others."""

    is_shown: ClassVar = False

    def __init__(self, total: float, started: float, clock: Callable[[], float]) -> None:
        self.total = total
        self.now = clock
        self._started = started
        self._bar = progress_bar("", round(total), bar_format="{desc} |{bar}|")
        self._activity, self._stopped = "", threading.Event()

    def __enter__(self) -> Self:
        TimeBudget.is_shown = True
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        self._ticker.start()
        return self

    def __exit__(self, *_: object) -> None:
        TimeBudget.is_shown = False
        self._stopped.set()
        self._ticker.join()
        self._bar.close()

    @property
    def spent(self) -> float:
        return self.now() - self._started

    @property
    def left(self) -> float:
        return self.total - self.spent

    def show_activity(self, activity: str) -> None:
        self._activity = activity

    def log(self, line: str) -> None:
        """A line that stays, in logs too."""
        self._bar.write(f"{self._time_left()}  {line}", file=sys.stdout)
        sys.stdout.flush()

    def _time_left(self) -> str:
        return "{:2d}:{:02d} left".format(*divmod(max(0, round(self.left)), 60))

    def _tick(self) -> None:
        while not self._bar.disable and not self._stopped.wait(1):
            self._bar.n = min(round(self.total), round(self.spent))
            self._bar.set_description_str(f"{self._time_left()}  {self._activity:<36}")
