"""Language models: loading one, scoring it, letting it write, and storing it packed."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from course_utils._system.devices import default_device, device_of
from course_utils._system.errors import CourseError
from course_utils._system.files import user_path
from course_utils._system.tensor_files import read_tensors, write_tensors
from course_utils.language.model import LanguageModel, import_transformers, load_language_model
from course_utils.language.text import TextSplit, load_text
from course_utils.layers import low_bit
from course_utils.measure import batch_logits, distinct_tensors, evaluating

__all__ = [
    "continue_text",
    "load_language_model",
    "load_packed",
    "load_text",
    "perplexity",
    "save_packed",
    "window_losses",
]

KIND = "language model"
FORMAT = 1


def window_losses(model: nn.Module, split: TextSplit) -> Tensor:
    """Each window's mean cross-entropy."""
    with evaluating(model):
        return split.losses(batch_logits(model, split))


def perplexity(model: nn.Module, split: TextSplit) -> float:
    """Among how many equally likely tokens the model is, in effect, guessing."""
    return window_losses(model, split).double().mean().exp().item()


def continue_text(model: Any, tokenizer: Any, prompt: str, tokens: int = 20) -> str:
    """What the model writes after `prompt`, when it always takes the likeliest token."""
    latest = torch.tensor([tokenizer(prompt, add_special_tokens=False)["input_ids"]], device=device_of(model))
    if not latest.numel():
        raise CourseError("The prompt is empty.\nGive the model a few words to go on from.")
    written, cache = [], None
    with evaluating(model):
        for _ in range(tokens):
            output = model.network(latest, past_key_values=cache, use_cache=True)
            latest, cache = output.logits[:, -1:].argmax(dim=-1), output.past_key_values
            written.append(int(latest))
    return str(tokenizer.decode(written))


def save_packed(model: nn.Module, path: str | Path) -> None:
    """One file with the weights and the architecture of a model from `fp4.pack`. The tokenizer is not in it."""
    layers = low_bit.describe(model)
    if not (isinstance(model, LanguageModel) and layers and all(layer["packed"] for layer in layers.values())):
        raise CourseError("This is not a packed language model.\nSave fp4.pack(fp4.quantize(model)).")
    config = json.loads(model.network.config.to_json_string())
    config.pop("_name_or_path", None)  # may be a private path
    write_tensors(user_path(path), distinct_tensors(model), KIND, FORMAT, {"config": config, "low_bit": layers})


def load_packed(path: str | Path) -> LanguageModel:
    """The model that `save_packed` wrote. Nothing is downloaded."""
    tensors, fields = read_tensors(user_path(path), KIND, FORMAT)
    transformers = import_transformers()
    try:
        config = transformers.AutoConfig.for_model(**fields["config"])
        with torch.random.fork_rng([]):
            network = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
        model = LanguageModel(network)
        low_bit.convert(model, fields["low_bit"])
        wanted: dict[str, Tensor] = distinct_tensors(model)
        if {name: each.shape for name, each in wanted.items()} != {name: each.shape for name, each in tensors.items()}:
            raise ValueError("its tensors do not fit its architecture")
        model.load_state_dict(tensors, strict=False)  # a shared weight is stored under its first name only
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CourseError(
            f"{path} describes a model that cannot be built here ({error}).\n"
            "Upgrade transformers, or make the file anew."
        ) from error
    return model.to(default_device()).eval()
