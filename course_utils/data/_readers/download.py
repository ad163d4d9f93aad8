"""Downloads. The caller verifies what arrives."""

import math
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shrinker.core import CourseError, progress_bar
from shrinker.core.errors import raise_if_out_of_resources

SILENCE_SECONDS = 20.0
ESTIMATE_SECONDS = 30.0
DEADLINE_SECONDS = 15 * 60.0
RETRIES = 2


class TooSlow(CourseError):
    """The file would arrive, but only after the deadline."""


@dataclass
class _Watch:
    """After half a minute it says how long the rest will take, and gives up if that is too long."""

    name: str
    patient: bool
    first: tuple[float, int] | None = None
    has_told: bool = False

    def __call__(self, arrived: int, total: int | None) -> None:
        if not self.first or arrived < self.first[1]:  # a resumed file's old bytes say nothing of the speed
            self.first = time.monotonic(), arrived
        seconds, new = time.monotonic() - self.first[0], arrived - self.first[1]
        if seconds < ESTIMATE_SECONDS or not new or arrived == total:
            return
        left = seconds * (total - arrived) / new if total else 0
        estimate = f"{self.name} arrives at {new / 1000 / max(seconds, 1e-9):,.0f} kB/s"
        estimate += f", so the rest takes about {math.ceil(left / 60)} minutes." if left > 60 else "."
        if seconds + left > DEADLINE_SECONDS and not self.patient:
            raise TooSlow(f"{estimate} That is too slow.")
        if left > 60 and not self.has_told:
            self.has_told = True
            print(estimate, file=sys.stderr)


def from_hub(dataset: str, names: Sequence[str], folder: Path, patient: bool = False) -> None:
    """Files of a Hugging Face data set. The hub's own settings apply, such as HF_ENDPOINT and HF_HUB_OFFLINE."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    def watched_bar(watch: _Watch, desc: str, total: int | None, initial: int = 0, **_: object) -> Any:
        bar: Any = progress_bar(desc, total, initial=initial, unit="B", unit_scale=True)
        draw, arrived = bar.update, initial

        def update(count: int) -> None:
            nonlocal arrived
            draw(count)
            watch(arrived := arrived + count, total)

        bar.update = update
        return bar

    for name in names:
        bar: Any = partial(watched_bar, _Watch(Path(name).name, patient))
        try:
            # A download retries for half a minute. A busy hub is worth that, and a missing network is not.
            with suppress(HfHubHTTPError):
                hub.get_hf_file_metadata(hub.hf_hub_url(dataset, name, repo_type="dataset"), timeout=SILENCE_SECONDS)
            hub.hf_hub_download(dataset, name, repo_type="dataset", local_dir=folder, tqdm_class=bar)
        except TooSlow:
            raise
        except Exception as error:  # the hub's errors and its HTTP library's share no narrower class
            raise_if_out_of_resources(error)
            raise CourseError(f"{Path(name).name} did not arrive ({_cause(error)}).") from error


def from_address(url: str, folder: Path, patient: bool = False) -> None:
    """One file. A later call goes on from what has arrived."""
    import gdown

    watch = _Watch(name := url.rpartition("/")[2], patient)

    def progress(arrived: int, total: int | None) -> None:
        bar.total = total
        bar.update(arrived - bar.n)
        watch(arrived, total)

    options: dict[str, Any] = {"quiet": True, "use_cookies": False, "user_agent": "compression-course"}
    fetch = partial(gdown.download, url, str(folder / name), timeout=SILENCE_SECONDS, retries=RETRIES, **options)
    for lesser in sorted(folder.glob(f"{name}*.gdown.part"), key=os.path.getsize)[:-1]:
        lesser.unlink()  # gdown refuses to choose between two
    try:
        with progress_bar(name, None, unit="B", unit_scale=True) as bar:
            try:
                fetch(resume=True, progress=progress)
            except gdown.DownloadError as error:
                if "byte range" not in str(error):
                    raise
                fetch(resume=False, progress=progress)  # this server sends only whole files
    except (OSError, gdown.DownloadError) as error:
        raise_if_out_of_resources(error)
        raise CourseError(f"{name} did not arrive ({_cause(error)}).") from error


def _cause(error: BaseException) -> str:
    """The innermost error says it most plainly, as in "Connection refused"."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error).strip().partition("\n")[0] or type(error).__name__
