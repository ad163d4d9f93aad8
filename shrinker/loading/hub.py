"""Files of a model on the Hugging Face Hub. The hub's own settings apply, such as HF_TOKEN and HF_HUB_OFFLINE."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from shrinker.core.errors import CourseError, cause_of, raise_if_out_of_resources

# How long a silent hub is waited for. With a copy in the cache there is little reason to wait.
SECONDS_IF_CACHED, SECONDS_IF_NEW = 3.0, 30.0
_WEIGHTS = (".safetensors", ".bin")


def hub_file(repository: str, name: str) -> Path:
    """Return the path of one file in the cache, and download it first if needed."""
    import huggingface_hub as hub

    with _failures_explained(repository, name):
        return Path(hub.hf_hub_download(repository, name, local_files_only=not _hub_answers(repository, name)))


def hub_folder(repository: str, patterns: Sequence[str]) -> Path:
    """Return a folder in the cache with the files that match `patterns`, such as "*.json". It may hold others too.

    Give this folder to transformers or timm, not the repository's name. They then make no request of their own.
    """
    import huggingface_hub as hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    with _failures_explained(repository, "files"):
        is_online = _hub_answers(repository, "config.json")
        folder = Path(hub.snapshot_download(repository, allow_patterns=list(patterns), local_files_only=not is_online))
        # The cache has a folder for the model as soon as one small file has been downloaded.
        wants_weights = any(pattern.endswith(_WEIGHTS) for pattern in patterns)
        if not is_online and wants_weights and not any(path.suffix in _WEIGHTS for path in folder.iterdir()):
            raise LocalEntryNotFoundError("The cache has no weights")
        return folder


def _hub_answers(repository: str, name: str) -> bool:
    """Ask the hub once. A download would retry for half a minute, for each file."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    is_cached = isinstance(hub.try_to_load_from_cache(repository, name), str)
    url = hub.hf_hub_url(repository, name)
    try:
        hub.get_hf_file_metadata(url, timeout=SECONDS_IF_CACHED if is_cached else SECONDS_IF_NEW)
    except HfHubHTTPError:  # a refusal is an answer, and the download will report it
        return True
    except Exception:  # the errors of the hub's HTTP library share no narrower class with its offline mode
        return False
    return True


@contextmanager
def _failures_explained(repository: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's errors and its HTTP library's share no narrower class
        raise_if_out_of_resources(error)
        raise CourseError(_explanation(error, repository, name)) from error


def _explanation(error: Exception, repository: str, name: str) -> str:
    from huggingface_hub import constants, errors

    # The hub's client reports some refusals as a file that is not in the cache.
    refusal = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
    status = refusal.response.status_code if isinstance(refusal, errors.HfHubHTTPError) else None
    if isinstance(refusal, errors.RepositoryNotFoundError) and not isinstance(refusal, errors.GatedRepoError):
        # The hub gives the same answer for both, so that it does not reveal private names.
        return (
            f"The hub has no model {repository}, or the model is private.\n"
            "Check the name. For a private model, log in with `hf auth login`."
        )
    if status == 403 and not isinstance(refusal, errors.GatedRepoError):
        return (
            f"Access to {repository} was refused. It may be gated or private, or a proxy may forbid it.\n"
            f"Accept its terms at https://huggingface.co/{repository}, then log in with `hf auth login`."
        )
    if status in (401, 403):
        return (
            f"{repository} is gated or private, and you have no access to it yet.\n"
            f"Accept its terms at https://huggingface.co/{repository}, then log in with `hf auth login`."
        )
    if isinstance(error, errors.HFValidationError):
        return f"{repository!r} is not a valid name on the hub.\nCheck the name. It has the form hf:OWNER/MODEL."
    if status == 404:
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
