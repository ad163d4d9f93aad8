"""A state dict that the user brings, from a file or from the Hugging Face hub."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor, nn

from shrinker.core import CourseError, user_path
from shrinker.core.errors import raise_if_out_of_resources
from shrinker.loading.classifiers.factories import masked_names
from shrinker.loading.classifiers.foreign_files import refuse_other_formats
from shrinker.loading.classifiers.pretrained import HUB
from shrinker.loading.hub import hub_file

Weights = str | Path | Mapping[str, Tensor]

_WRAPPERS = ("module.", "_orig_mod.")  # DataParallel and torch.compile


def read_weights(weights: Weights) -> dict[str, Tensor]:
    """From a state dict, a safetensors or torch.save file, or "hf:OWNER/MODEL"."""
    stored = weights if isinstance(weights, Mapping) else _read(weights)
    for key in ("state_dict", "model_state_dict", "model", "net"):  # a training script's checkpoint
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    if not (isinstance(stored, Mapping) and stored and all(isinstance(each, Tensor) for each in stored.values())):
        raise CourseError("The weights are not a state dict.\nSave them with torch.save(model.state_dict(), path).")
    tensors = dict(stored)
    while wrapper := next((each for each in _WRAPPERS if all(name.startswith(each) for name in tensors)), None):
        tensors = {name.removeprefix(wrapper): tensor for name, tensor in tensors.items()}
    for name in masked_names(tensors):
        tensors[name] = tensors.pop(f"{name}_orig") * tensors.pop(f"{name}_mask")
    if broken := [name for name, tensor in tensors.items() if tensor.isnan().any()]:
        raise CourseError(f"The weights hold NaN, in {broken[0]}.\nUse an earlier checkpoint of that training.")
    return tensors


def _read(weights: str | Path) -> object:
    name = str(weights)
    path = hub_file(name.removeprefix(HUB), "model.safetensors") if name.startswith(HUB) else user_path(weights)
    if not path.is_file():
        raise CourseError(f"There is no file of weights at {path}.\nCheck the path, or name a model as hf:OWNER/MODEL.")
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        return load(path.read_bytes()) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except PermissionError as error:
        raise CourseError(f"Cannot read {path}: {error.strerror}.\nCheck its permissions.") from error
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise_if_out_of_resources(error)
        refuse_other_formats(path)
        raise CourseError(
            f"{path} is damaged, or holds more than tensors, such as a whole pickled model.\n"
            "Save it with torch.save(model.state_dict(), path), or as safetensors."
        ) from error


def count_classes(network: nn.Module, tensors: Mapping[str, Tensor]) -> int | None:
    """The outputs that these weights give the last layer."""
    return next((len(tensors[key]) for name in _head(network) if (key := f"{name}.weight") in tensors), None)


def _head(network: nn.Module) -> list[str]:
    return [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1:]


def load_weights(network: nn.Module, tensors: Mapping[str, Tensor]) -> bool:
    """Load `tensors`, and return whether all fitted.

    If only the last layer has another number of classes, it keeps its new weights.
    """
    wanted = network.state_dict()
    head = _head(network)
    missing = [name for name in wanted if name not in tensors and not name.endswith("num_batches_tracked")]
    extra = [name for name in tensors if name not in wanted]
    misfits = [name for name in wanted if name in tensors and tensors[name].shape != wanted[name].shape]
    wrong = [n for n in misfits if n.rpartition(".")[0] not in head or tensors[n].shape[1:] != wanted[n].shape[1:]]
    if missing and not wrong and all(name.rpartition(".")[0] in head for name in missing):
        others = f", and have {extra[0]} in its place" if extra else ""
        raise CourseError(
            f"The weights lack the classification head ({missing[0]}){others}, so it would be untrained.\n"
            "Give the weights of the whole trained classifier, and name the architecture that they were trained in."
        )
    causes = {"lack": missing, "have no place for": extra, "have another shape for": wrong}
    if found := [f"{verb} {names[0]} ({len(names)} in all)" for verb, names in causes.items() if names]:
        raise CourseError(
            f"The weights do not fit the network: they {', and '.join(found)}.\n"
            "Name the architecture that they were trained in."
        )
    network.load_state_dict({name: each for name, each in tensors.items() if name not in misfits}, strict=False)
    return not misfits
