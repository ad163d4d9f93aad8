"""Language models from transformers, in the form that the course's functions expect."""

import importlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shrinker.core import CourseError, user_path
from shrinker.core.devices import default_device, seeded
from shrinker.core.environment import pip_command
from shrinker.core.errors import OutOfResources, cause_of, raise_if_out_of_resources
from shrinker.core.notices import hide_known_notices
from shrinker.loading.hub import hub_folder
from shrinker.loading.language.folders import SMALL_FILES, WEIGHT_FILES, load_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TINY = "tiny"


class LanguageModel(nn.Module):
    """Takes tokens, N x length, and gives the logits of each one's successor. `network` is transformers' own model."""

    FAMILY = "language model"

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.network(tokens, use_cache=False).logits
        return logits

    def architecture(self) -> dict[str, Any]:
        config = json.loads(self.network.config.to_json_string())
        config.pop("_name_or_path", None)  # may be a private path
        return {"config": config}


def import_transformers() -> Any:
    hide_known_notices()
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise CourseError(f"Language models need transformers.\nRun: {pip_command('transformers')}") from error
    transformers.logging.disable_progress_bar()
    return transformers


def load_language_model(name: str | Path = SMOLLM2) -> tuple[LanguageModel, Any]:
    """A model in float32, and its tokenizer: by its name on the Hugging Face Hub, or from a folder.

    "tiny" is an untrained model of SmolLM2's architecture that reads bytes. It needs no download.
    """
    transformers = import_transformers()
    if name == TINY:
        network, tokenizer = _tiny(transformers), transformers.ByT5Tokenizer(extra_ids=0)
    elif user_path(name).exists():
        network, tokenizer = _from_folder(transformers, user_path(name), str(name))
    else:
        network, tokenizer = _from_hub(transformers, str(name).removeprefix("hf:"))
    return LanguageModel(network).to(default_device()).eval(), tokenizer


def _from_hub(transformers: Any, name: str) -> tuple[Any, Any]:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        cached = try_to_load_from_cache(name, "config.json")
    except HFValidationError as error:
        raise CourseError(
            f"The language model {name!r} is no folder, and no name on the hub.\nCheck the path, or give OWNER/MODEL."
        ) from error
    if isinstance(cached, str):  # a room without a network should not wait for time-outs
        with suppress(CourseError):  # the download was interrupted, or the one below fails in the same way
            return _from_folder(transformers, Path(cached).parent, name)
    try:
        folder = hub_folder(name, [*SMALL_FILES, *WEIGHT_FILES])
        if not any(folder.glob("model*.safetensors")):
            folder = hub_folder(name, ["pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_*"])
    except OutOfResources:
        raise
    except CourseError as error:
        raise CourseError(f'{error} The model "{TINY}" needs no download.') from error.__cause__
    return _from_folder(transformers, folder, name)


def _from_folder(transformers: Any, folder: Path, name: str) -> tuple[Any, Any]:
    try:
        network, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = load_tokenizer(transformers, folder, name)
    except CourseError:
        raise
    except Exception as error:  # transformers and safetensors each raise their own
        raise_if_out_of_resources(error)
        raise CourseError(
            f"The language model {name!r} cannot be opened ({cause_of(error)}).\n"
            "Name a folder that save_pretrained wrote, or copy or download the model again."
        ) from error
    if missing := sorted(loading["missing_keys"]):  # transformers has filled them with random values
        raise CourseError(
            f"The language model {name!r} lacks the weight {missing[0]}.\n"
            "Name a whole model that was saved with its head, as AutoModelForCausalLM."
        )
    if network.get_output_embeddings().weight is not network.get_input_embeddings().weight:
        network.config.tie_word_embeddings = False  # a merged adapter can leave a config that still says "tied"
    return network, tokenizer


def _tiny(transformers: Any) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=259,
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    with seeded(0):
        return transformers.LlamaForCausalLM(config)
