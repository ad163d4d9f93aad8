"""Image classifiers from timm and transformers, by hub name or folder, with their preprocessing and labels."""

import importlib
import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shrinker.core import CourseError, user_path
from shrinker.core.environment import pip_command
from shrinker.core.errors import cause_of, raise_if_out_of_resources
from shrinker.core.notices import hide_known_notices
from shrinker.loading.classifiers.preprocessing import Preprocessing, TimmPreprocessing, TransformersPreprocessing
from shrinker.loading.hub import hub_file, hub_folder

HUB = "hf:"
ADAPTER = "adapter_config.json"
MERGE_ADAPTER = "Merge it into its base model with PEFT's merge_and_unload(), and save the result to a new folder."
_SETTINGS_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Pretrained:
    network: nn.Module
    preprocessing: Preprocessing
    channels: int
    outputs: int
    labels: Sequence[Any] | Mapping[Any, Any]
    """As its files give them: in order, or by number. Empty if its maker named none."""
    missing: Sequence[str]
    """The tensors that its files lack, and that the library has filled with random or initial values."""


def place_of(name: str) -> str:
    """Return the repository on the hub, or the folder."""
    return name.removeprefix(HUB) if name.startswith(HUB) else str(user_path(name))


def read_config(name: str) -> dict[str, Any]:
    """Return the model's config.json. Nothing else is downloaded."""
    file = _file(name, "config.json")
    if file is None and _file(name, ADAPTER):
        raise CourseError(f"{name} is a PEFT adapter, which holds only the changes to another model.\n{MERGE_ADAPTER}")
    try:
        return {**json.loads(file.read_bytes() if file else b"")}
    except (OSError, ValueError, TypeError) as error:
        raise CourseError(
            f"{name} has no config.json that can be read.\n"
            "Name a folder that save_pretrained or timm's save_for_hf wrote, or a checkpoint file."
        ) from error


def _file(name: str, file_name: str) -> Path | None:
    """Return one of the model's files, or None if it has no such file."""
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


def load_pretrained(name: str) -> Pretrained:
    """Load a model as its library does. No code from the hub or the folder is run."""
    config = read_config(name)
    is_timm = "architecture" in config and "model_type" not in config
    architectures = [str(kind) for kind in config.get("architectures") or ()]
    if not is_timm and not any("ForImageClassification" in kind for kind in architectures):
        kind = ", ".join(architectures or ["model of no stated architecture"])
        reason = " It has no classification head, so its outputs are features." if kind.endswith("Model") else ""
        raise CourseError(
            f"{name} is a {kind}, and no image classifier.{reason}\n"
            "Name a model with a classification head. `shrink` also takes language models of the Llama family."
        )
    library = _imported("timm" if is_timm else "transformers")
    if "architecture" in config and config.get("model_type") == "timm_wrapper":
        _imported("timm")
    folder = _downloaded(place_of(name)) if name.startswith(HUB) else Path(place_of(name))
    with _failures_explained(f"{name} could not be loaded", "Check that its weights and its preprocessing are there."):
        return _from_timm(library, folder, config) if is_timm else _from_transformers(library, folder, config)


def _downloaded(repository: str) -> Path:
    """Return the model's folder in the cache. Many repositories have their weights twice, and one copy is enough."""
    folder = hub_folder(repository, [*_SETTINGS_FILES, "model*.safetensors", "model.safetensors.index.json"])
    if any(folder.glob("model*.safetensors")):
        return folder
    others = ["pytorch_model*.bin", "pytorch_model.bin.index.json", "open_clip_model.safetensors"]
    return hub_folder(repository, [*_SETTINGS_FILES, *others])


@contextmanager
def _failures_explained(cause: str, fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the two libraries' errors share no narrower class
        raise_if_out_of_resources(error)
        raise CourseError(f"{cause} ({cause_of(error)}).\n{fix}") from error


def _imported(library: str) -> Any:
    hide_known_notices()
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise CourseError(f"This model needs {library}.\nRun: {pip_command(library)}") from error


def _from_timm(timm: Any, folder: Path, config: dict[str, Any]) -> Pretrained:
    missing: list[str] = []
    try:
        network = timm.create_model(f"local-dir:{folder}", pretrained=True)
    except RuntimeError as error:
        # timm has no other way to report them.
        if not (listed := re.search(r"Missing key\(s\) in state_dict: (.*)", str(error))):
            raise
        missing = re.findall(r'"(.+?)"', listed[1])
        network = timm.create_model(f"local-dir:{folder}", pretrained=False)
    stored_outputs = config.get("num_classes", config.get("pretrained_cfg", {}).get("num_classes", network.num_classes))
    if stored_outputs != network.num_classes:  # timm then drops the stored head in silence
        head = {id(parameter) for layer in _layers(network.get_classifier()) for parameter in layer.parameters()}
        missing += [name for name, parameter in network.named_parameters() if id(parameter) in head]

    labels = network.pretrained_cfg.get("label_names") or ()
    if not labels and (subset := timm.data.infer_imagenet_subset(network)):
        known = timm.data.ImageNetInfo(subset)
        labels = [f"{known.label_name_to_description(code)}, {code}" for code in known.label_names()]
    settings = timm.data.resolve_model_data_config(network)
    channels = _timm_channels(config, settings)
    return Pretrained(network, TimmPreprocessing(settings, channels), channels, network.num_classes, labels, missing)


def _layers(head: nn.Module | tuple[nn.Module, ...]) -> tuple[nn.Module, ...]:
    return head if isinstance(head, tuple) else (head,)  # a distilled model has two


def _timm_channels(config: dict[str, Any], settings: dict[str, Any]) -> int:
    return int((config.get("model_args") or {}).get("in_chans") or settings["input_size"][0])


def _from_transformers(transformers: Any, folder: Path, config: dict[str, Any]) -> Pretrained:
    with _quiet(transformers):
        model, found = transformers.AutoModelForImageClassification.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    preprocessing: Preprocessing
    if hasattr(processor, "data_config"):  # a timm network inside transformers
        channels = _timm_channels(config, processor.data_config)
        preprocessing = TimmPreprocessing(processor.data_config, channels)
    else:
        channels = _timm_channels(config, config["pretrained_cfg"]) if "pretrained_cfg" in config else 3
        channels = getattr(model.config, "num_channels", channels)
        preprocessing = TransformersPreprocessing(processor, channels)
    # transformers misreads timm's labels when they are a dictionary.
    labels = config.get("label_names") or model.config.id2label
    missing = sorted(name for name in found["missing_keys"] if not name.endswith("num_batches_tracked"))
    network = _AtAnySize(model, preprocessing.blue_first)
    return Pretrained(network, preprocessing, channels, model.config.num_labels, labels, missing)


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Hide transformers' table of missing weights, which our own message replaces."""
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def library_logits(network: nn.Module, model_input: Tensor) -> Tensor:
    """Return the logits of a loaded network as its library computes them, without our wrapper."""
    logits: Tensor = network.model(model_input).logits if isinstance(network, _AtAnySize) else network(model_input)
    return logits


def named_as_in(network: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict of the library's model under the names that `network` has for its tensors."""
    wanted = network.state_dict().keys()
    if not isinstance(network, _AtAnySize) or tensors.keys() <= wanted:
        return dict(tensors)
    # transformers stores many tensors under older names than they have in memory, and renames them as it loads.
    model: Any = network.model
    fix = "Name weights of the same architecture."
    with _failures_explained("The weights could not be loaded", fix), _quiet(_imported("transformers")):
        loaded, found = type(model).from_pretrained(
            None, config=model.config, state_dict=dict(tensors), output_loading_info=True, ignore_mismatched_sizes=True
        )
    renamed = {name: tensor for name, tensor in loaded.state_dict().items() if name not in found["missing_keys"]}
    # These stand in for tensors that were not loaded, so that `load_weights` sees what does not fit.
    renamed |= {name: torch.empty(shape) for name, shape, _ in found["mismatched_keys"]}
    renamed |= {name: torch.empty(0) for name in sorted(found["unexpected_keys"])}
    return {f"model.{name}": tensor for name, tensor in renamed.items()}


class _AtAnySize(nn.Module):
    """Has a transformer interpolate its position embeddings, so that it can run at a lower resolution."""

    def __init__(self, model: Any, blue_first: bool) -> None:
        super().__init__()
        self.model, self.blue_first = model, blue_first
        size = getattr(model.config, "image_size", None)
        is_square = not isinstance(size, Sequence) or len(set(size)) == 1  # transformers interpolates no other grid
        can_interpolate = is_square and "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if can_interpolate else {}

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.model(x.flip(1) if self.blue_first else x, **self.options).logits
        return logits
