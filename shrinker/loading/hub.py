"""Files of a model on the Hugging Face Hub. The hub's own settings apply, such as HF_TOKEN and HF_HUB_OFFLINE."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from shrinker.core.errors import CourseError, cause_of, raise_if_out_of_resources
from shrinker.core.files import user_path

HUB = "hf:"
"""The prefix that marks a model's name as a repository on the hub. Any other name is a path."""

# How long to wait for a hub that does not answer. With a copy in the cache there is little reason to wait.
SECONDS_IF_CACHED = 3.0
SECONDS_IF_NEW = 30.0
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


def place_of(name: str) -> str:
    """Return the repository that "hf:OWNER/MODEL" names. Any other name is returned as a path, with ~ expanded."""
    return name.removeprefix(HUB) if name.startswith(HUB) else str(user_path(name))


def model_file(name: str, file_name: str) -> Path | None:
    """Return one file of the model "hf:OWNER/MODEL" or of a model's folder, or None if it has no such file."""
    if not name.startswith(HUB):
        path = Path(place_of(name), file_name)
        return path if path.exists() else None
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return hub_file(place_of(name), file_name)
    except CourseError as error:
        if isinstance(error.__cause__, RemoteEntryNotFoundError):
            return None
        raise


def model_folder(name: str, patterns: Sequence[str]) -> Path:
    """Return the folder of a model. For "hf:OWNER/MODEL" that is in the cache, with the files that match `patterns`."""
    return hub_folder(place_of(name), patterns) if name.startswith(HUB) else user_path(name)


def hub_file(repository: str, name: str) -> Path:
    """Return the path of one file in the cache, and download it first if needed."""
    import huggingface_hub as hub

    with _failures_explained(repository, name):
        is_online = _hub_answers(repository, name)
        return Path(hub.hf_hub_download(repository, name, local_files_only=not is_online))


def hub_folder(repository: str, patterns: Sequence[str]) -> Path:
    """Return a folder in the cache with the files that match `patterns`, such as "*.json". It may hold others too.

    Give this folder to transformers or timm, not the repository's name. They then make no request of their own.
    """
    import huggingface_hub as hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    with _failures_explained(repository, "files"):
        is_online = _hub_answers(repository, "config.json")
        wants_weights = any(pattern.endswith(_WEIGHT_SUFFIXES) for pattern in patterns)
        must_download_weights = wants_weights and not _has_cached_weights(repository)
        downloaded = hub.snapshot_download(
            repository,
            allow_patterns=list(patterns),
            local_files_only=not is_online,
            tqdm_class=None if must_download_weights else _hidden_bar_class(),
        )
        folder = Path(downloaded)
        # The cache has a folder for the model as soon as one small file has been downloaded.
        if not is_online and wants_weights and not _holds_weights(folder):
            raise LocalEntryNotFoundError("The cache has no weights")
        return folder


def _holds_weights(folder: Path) -> bool:
    return any(path.suffix in _WEIGHT_SUFFIXES for path in folder.iterdir())


def _has_cached_weights(repository: str) -> bool:
    import huggingface_hub as hub

    config = hub.try_to_load_from_cache(repository, "config.json")
    return isinstance(config, str) and _holds_weights(Path(config).parent)


def _hidden_bar_class() -> Any:
    """Return a progress bar class that shows nothing. The hub would draw its bars even for cached files."""
    from tqdm import tqdm

    class HiddenBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)

    return HiddenBar


def _hub_answers(repository: str, name: str) -> bool:
    """Return whether the hub can be reached. It asks once, where a download would retry each file for 30 seconds."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    is_cached = isinstance(hub.try_to_load_from_cache(repository, name), str)
    url = hub.hf_hub_url(repository, name)
    try:
        hub.get_hf_file_metadata(url, timeout=SECONDS_IF_CACHED if is_cached else SECONDS_IF_NEW)
    except HfHubHTTPError:  # a refusal is an answer, and the download will report it
        return True
    except Exception as error:  # the errors of the hub's HTTP library share no narrower class with its offline mode
        raise_if_out_of_resources(error)
        return False
    return True


@contextmanager
def _failures_explained(repository: str, name: str) -> Iterator[None]:
    """Turn any failure of a download inside the block into a `CourseError`."""
    try:
        yield
    except Exception as error:  # the hub's errors and its HTTP library's share no narrower class
        raise_if_out_of_resources(error)
        raise CourseError(_explanation(error, repository, name)) from error


def _explanation(error: Exception, repository: str, name: str) -> str:
    """Return the cause of a failed download and its fix, in two lines."""
    from huggingface_hub import constants, errors

    # The hub's client reports some refusals as a file that is not in the cache.
    refusal = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
    status = refusal.response.status_code if isinstance(refusal, errors.HfHubHTTPError) else None
    is_gated = isinstance(refusal, errors.GatedRepoError)
    get_access = f"Accept its terms at https://huggingface.co/{repository}, then log in with `hf auth login`."
    if isinstance(refusal, errors.RepositoryNotFoundError) and not is_gated:
        # The hub gives the same answer for both, so that it does not reveal private names.
        return (
            f"The hub has no model {repository}, or the model is private.\n"
            "Check the name. For a private model, log in with `hf auth login`."
        )
    if status == HTTPStatus.FORBIDDEN and not is_gated:
        return (
            f"Access to {repository} was refused. It may be gated or private, or a proxy may forbid it.\n{get_access}"
        )
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"{repository} is gated or private, and you have no access to it yet.\n{get_access}"
    if isinstance(error, errors.HFValidationError):
        return f"{repository!r} is not a valid name on the hub.\nCheck the name. It has the form hf:OWNER/MODEL."
    if status == HTTPStatus.NOT_FOUND:
        return f"{repository} on the hub has no {name}.\nCheck the name, and the model's list of files on the hub."
    if status:
        return f"The hub answered with error {status} for {repository}.\nWait a few minutes, and repeat the command."
    if isinstance(error, errors.LocalEntryNotFoundError) and constants.HF_HUB_OFFLINE:
        return (
            f"{repository} is not in the cache, and HF_HUB_OFFLINE forbids the download.\n"
            "Unset HF_HUB_OFFLINE, or name a folder that holds the model."
        )
    if isinstance(error, errors.LocalEntryNotFoundError):
        return (
            f"{repository} is not in the cache, and the hub cannot be reached.\n"
            "Connect to the network, or download the model elsewhere and name its folder."
        )
    if isinstance(error, PermissionError):
        return f"The hub's cache cannot be written ({error.filename}).\nSet HF_HOME to a folder that you can write to."
    return f"{repository}'s {name} could not be downloaded ({cause_of(error)}).\nCheck the network, and try again."
