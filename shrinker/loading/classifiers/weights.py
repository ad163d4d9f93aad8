"""Reading a state dict that the user brings, from a file or from the Hugging Face Hub, and loading it."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from shrinker.core import CourseError, user_path
from shrinker.core.errors import raise_if_out_of_resources
from shrinker.core.modules import weighted_layers
from shrinker.loading.classifiers.factories import masked_names
from shrinker.loading.classifiers.foreign_files import refuse_other_formats
from shrinker.loading.hub import HUB, hub_file, place_of

Weights = str | Path | Mapping[str, Tensor]

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")  # in the checkpoints of training scripts
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # from DataParallel and torch.compile
_SAFETENSORS_LENGTH_BYTES = 8  # such a file starts with the length of its JSON header


def read_weights(weights: Weights) -> dict[str, Tensor]:
    """Return a plain state dict from a state dict, a safetensors or torch.save file, or "hf:OWNER/MODEL".

    The prefixes of wrappers are removed, and the masks of `torch.nn.utils.prune` are applied.
    """
    stored = weights if isinstance(weights, Mapping) else _read_file(weights)
    for key in _STATE_DICT_KEYS:
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    if not (isinstance(stored, Mapping) and stored and all(isinstance(value, Tensor) for value in stored.values())):
        raise CourseError("The weights are not a state dict.\nSave them with torch.save(model.state_dict(), path).")
    tensors = _without_wrapper_prefixes(dict(stored))
    for name in masked_names(tensors):
        tensors[name] = tensors.pop(f"{name}_orig") * tensors.pop(f"{name}_mask")
    for name, tensor in tensors.items():
        if tensor.isnan().any():
            raise CourseError(f"The weights hold NaN, in {name}.\nUse an earlier checkpoint of that training.")
    return tensors


def count_classes(network: nn.Module, tensors: Mapping[str, Tensor]) -> int | None:
    """Return the number of outputs that `tensors` give the network's last layer, or None if they lack it."""
    weight = tensors.get(f"{_head_name(network)}.weight")
    return None if weight is None else len(weight)


def load_weights(network: nn.Module, tensors: Mapping[str, Tensor]) -> bool:
    """Load `tensors` into `network`, and return whether all of them fitted.

    If only the last layer has another number of classes, it keeps its own weights. Any other mismatch is refused.
    """
    wanted = network.state_dict()
    head = _head_name(network)

    def is_in_head(name: str) -> bool:
        return name.rpartition(".")[0] == head

    def differs_only_in_classes(name: str) -> bool:
        return is_in_head(name) and tensors[name].shape[1:] == wanted[name].shape[1:]

    missing = [name for name in wanted if name not in tensors and not name.endswith("num_batches_tracked")]
    unexpected = [name for name in tensors if name not in wanted]
    mismatched = [name for name in wanted if name in tensors and tensors[name].shape != wanted[name].shape]
    incompatible = [name for name in mismatched if not differs_only_in_classes(name)]
    if missing and not incompatible and all(map(is_in_head, missing)):
        instead = f", and have {unexpected[0]} in its place" if unexpected else ""
        raise CourseError(
            f"The weights lack the classification head ({missing[0]}){instead}, so it would be untrained.\n"
            "Give the weights of the whole trained classifier, and name the architecture that they were trained in."
        )
    faults = {"lack": missing, "have no place for": unexpected, "have another shape for": incompatible}
    if causes := [f"{verb} {names[0]} ({len(names)} in all)" for verb, names in faults.items() if names]:
        raise CourseError(
            f"The weights do not fit the network: they {', and '.join(causes)}.\n"
            "Name the architecture that they were trained in."
        )
    fitting = {name: tensor for name, tensor in tensors.items() if name not in mismatched}
    network.load_state_dict(fitting, strict=False)
    return not mismatched


def _read_file(weights: str | Path) -> object:
    """Return what a file of weights holds. No code in it is run."""
    name = str(weights)
    path = hub_file(place_of(name), "model.safetensors") if name.startswith(HUB) else user_path(weights)
    if not path.is_file():
        raise CourseError(f"There is no file of weights at {path}.\nCheck the path, or name a model as hf:OWNER/MODEL.")
    try:
        if _is_safetensors(path):
            return safetensors.torch.load(path.read_bytes())
        return torch.load(path, "cpu", weights_only=True)
    except PermissionError as error:
        raise CourseError(f"Cannot read {path}: {error.strerror}.\nCheck its permissions.") from error
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise_if_out_of_resources(error)
        refuse_other_formats(path)
        raise CourseError(
            f"{path} is damaged, or holds more than tensors, such as a whole pickled model.\n"
            "Save it with torch.save(model.state_dict(), path), or as safetensors."
        ) from error


def _is_safetensors(path: Path) -> bool:
    """Tell the format from the file's content, since its name may say anything."""
    with path.open("rb") as file:
        file.seek(_SAFETENSORS_LENGTH_BYTES)
        return file.read(1) == b"{"


def _without_wrapper_prefixes(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove the prefixes that all the names have from wrappers, which may be nested in any order."""
    for prefix in _WRAPPER_PREFIXES:
        if all(name.startswith(prefix) for name in tensors):
            unwrapped = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
            return _without_wrapper_prefixes(unwrapped)
    return tensors


def _head_name(network: nn.Module) -> str | None:
    """Return the name of the last convolution or linear layer, which is taken to be the classification head."""
    names = list(weighted_layers(network))
    return names[-1] if names else None
