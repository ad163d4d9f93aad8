"""Language models from transformers, in the form that the course's functions expect."""

import importlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from course_utils._system import CourseError, user_path
from course_utils._system.devices import default_device, seeded
from course_utils._system.environment import pip_command
from course_utils._system.notices import hide_known_notices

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
    else:
        network, tokenizer = _pretrained(transformers, str(user_path(name)) if user_path(name).exists() else str(name))
    return LanguageModel(network).to(default_device()).eval(), tokenizer


def _pretrained(transformers: Any, source: str) -> tuple[Any, Any]:
    def load(**where: bool) -> tuple[Any, Any]:
        options = {"trust_remote_code": False, **where}
        # The weights come last, so that a cache which has them is whole.
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options), tokenizer

    try:
        try:
            return load(local_files_only=True)  # a room without a network should not wait for time-outs
        except (OSError, ValueError):
            return load()
    except Exception as error:  # the Hub's client, transformers and safetensors each raise their own
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise CourseError(
            f"The language model {source!r} cannot be downloaded or opened: {cause}\n"
            f'Check its name and your network, or name a folder that holds a copy. "{TINY}" needs neither.'
        ) from error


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
