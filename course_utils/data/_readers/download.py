"""Downloads. The caller verifies what arrives."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from course_utils._system import CourseError, progress_bar

SILENCE_SECONDS = 20.0
DEADLINE_SECONDS = 15 * 60.0
RETRIES = 2


def from_hub(dataset: str, names: Sequence[str], folder: Path) -> None:
    """Files of a Hugging Face data set. The hub's own settings apply, such as HF_ENDPOINT and HF_HUB_OFFLINE."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    def bar(desc: str, total: int | None, **_: object) -> Any:
        return progress_bar(desc, total, unit="B", unit_scale=True)

    options: dict[str, Any] = {"repo_type": "dataset", "local_dir": folder, "tqdm_class": bar}
    for name in names:
        try:
            # A download retries for half a minute. A busy hub is worth that, and a missing network is not.
            with suppress(HfHubHTTPError):
                hub.get_hf_file_metadata(hub.hf_hub_url(dataset, name, repo_type="dataset"), timeout=SILENCE_SECONDS)
            hub.hf_hub_download(dataset, name, **options)
        except Exception as error:  # the hub's errors and its HTTP library's share no narrower class
            raise CourseError(f"{Path(name).name} did not arrive ({_cause(error)}).") from error


def from_address(url: str, folder: Path) -> None:
    """One file. A later call goes on from what has arrived."""
    import gdown

    name, deadline = url.rpartition("/")[2], time.monotonic() + DEADLINE_SECONDS

    def progress(arrived: int, total: int | None) -> None:
        bar.total = total
        bar.update(arrived - bar.n)
        if time.monotonic() > deadline:
            raise TimeoutError("the server is too slow")

    options: dict[str, Any] = {"quiet": True, "use_cookies": False, "user_agent": "compression-course"}
    fetch = partial(gdown.download, url, str(folder / name), timeout=SILENCE_SECONDS, retries=RETRIES, **options)
    for lesser in sorted(folder.glob("*.gdown.part"), key=os.path.getsize)[:-1]:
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
        raise CourseError(f"{name} did not arrive ({_cause(error)}).") from error


def _cause(error: BaseException) -> str:
    """The innermost error says it most plainly, as in "Connection refused"."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error).strip().partition("\n")[0] or type(error).__name__
