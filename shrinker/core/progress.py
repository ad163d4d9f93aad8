"""Progress bars that clear themselves, and stay out of logs."""

import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

if TYPE_CHECKING:
    from tqdm import tqdm

_REDRAW_SECONDS = 0.5
_TICK_SECONDS = 1
_ACTIVITY_WIDTH = 36  # in characters. A fixed width keeps the bar in one place.


def progress_bar(description: str, total: int | None, **options: Any) -> "tqdm[Any]":
    """Return a tqdm bar that shows only in a terminal or a notebook. COURSE_PROGRESS=0 hides it."""
    from tqdm import tqdm  # here, so that `doctor` can still say that it is missing

    in_notebook = "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
    is_interactive = in_notebook or sys.stderr.isatty()
    is_hidden = not is_interactive or TimeBudget.is_shown or os.environ.get("COURSE_PROGRESS") == "0"
    # Jupyter paints stderr red, as if something had gone wrong.
    stream = sys.stdout if in_notebook else sys.stderr
    return tqdm(
        desc=description,
        total=total,
        leave=False,
        disable=is_hidden,
        file=stream,
        mininterval=_REDRAW_SECONDS,
        **options,
    )


class TimeBudget:
    """A budget of `total` seconds from the moment `started`, on `clock`.

    As a context manager it shows a countdown, which replaces all other progress bars.
    """

    is_shown: ClassVar = False

    def __init__(self, total: float, started: float, clock: Callable[[], float]) -> None:
        self.total = total
        self.now = clock
        self._started = started
        self._bar = progress_bar("", round(total), bar_format="{desc} |{bar}|")
        self._activity = ""
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        TimeBudget.is_shown = True
        self._ticker = threading.Thread(target=self._redraw_until_stopped, daemon=True)
        self._ticker.start()
        return self

    def __exit__(self, *_: object) -> None:
        TimeBudget.is_shown = False
        self._stopped.set()
        self._ticker.join()
        self._bar.close()

    @property
    def spent(self) -> float:
        """The seconds since the start."""
        return self.now() - self._started

    @property
    def left(self) -> float:
        """The seconds that remain. They are negative once the budget is overrun."""
        return self.total - self.spent

    def show_activity(self, activity: str) -> None:
        """Show beside the countdown what is being done now."""
        self._activity = activity

    def log(self, line: str) -> None:
        """Print a line above the bar, with the time left. Unlike the bar, it also goes to logs."""
        self._bar.write(f"{self._time_left()}  {line}", file=sys.stdout)
        sys.stdout.flush()

    def _time_left(self) -> str:
        minutes, seconds = divmod(max(0, round(self.left)), 60)
        return f"{minutes:2d}:{seconds:02d} left"

    def _redraw_until_stopped(self) -> None:
        while not self._bar.disable and not self._stopped.wait(_TICK_SECONDS):
            self._bar.n = min(round(self.total), round(self.spent))
            self._bar.set_description_str(f"{self._time_left()}  {self._activity:<{_ACTIVITY_WIDTH}}")
