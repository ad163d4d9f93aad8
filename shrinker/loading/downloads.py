"""Downloading data files. The caller verifies what arrives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from shrinker.core import CourseError, progress_bar
from shrinker.core.errors import raise_if_out_of_resources

CONNECT_SECONDS = 5.0
"""The wait for a first answer. It is short, because a firewall may drop requests without refusing them."""
SILENCE_SECONDS = 20.0
"""The wait for the next bytes of a file."""
_CHUNK_BYTES = 2**16


def download_from_hub(dataset: str, names: Sequence[str], folder: Path) -> None:
    """Download files of a Hugging Face data set into `folder`. The hub's settings apply, such as HF_HUB_OFFLINE."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    for name in names:
        url = hub.hf_hub_url(dataset, name, repo_type="dataset")
        with _failures_explained(Path(name).name):
            # A download retries for half a minute. That helps with a busy hub, but not without a network, so ask first.
            with suppress(HfHubHTTPError):
                hub.get_hf_file_metadata(url, timeout=CONNECT_SECONDS)
            hub.hf_hub_download(dataset, name, repo_type="dataset", local_dir=folder)


def download_file(url: str, folder: Path) -> Path:
    """Download one file into `folder`, unless it is there already, and return its path."""
    import pooch

    pooch.get_logger().setLevel("WARNING")  # it would print the file's path and hash
    name = url.rpartition("/")[2]
    # Pooch sets the bar's real total. It needs one above zero to begin with.
    with _failures_explained(name), progress_bar(name, total=1, unit="B", unit_scale=True) as bar:
        timeout = (CONNECT_SECONDS, SILENCE_SECONDS)
        downloader = pooch.HTTPDownloader(progressbar=bar, chunk_size=_CHUNK_BYTES, timeout=timeout)
        return Path(pooch.retrieve(url, known_hash=None, fname=name, path=folder, downloader=downloader))


@contextmanager
def _failures_explained(name: str) -> Iterator[None]:
    """Turn any failure of a download into a `CourseError` that names the file."""
    try:
        yield
    except Exception as error:  # the hub's errors and those of the HTTP libraries share no narrower class
        raise_if_out_of_resources(error)
        raise CourseError(f"{name} did not arrive ({_root_cause(error)}).") from error


def _root_cause(error: BaseException) -> str:
    """Return the first line of the innermost error, which is the plainest, such as "Connection refused"."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error).strip().partition("\n")[0] or type(error).__name__
