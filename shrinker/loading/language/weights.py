"""The weight files in a model's folder, and a LoRA adapter that lies beside them."""

import json
from pathlib import Path

from safetensors.torch import load_file

from shrinker.core import CourseError
from shrinker.loading.classifiers.pretrained import ADAPTER, MERGE_ADAPTER
from shrinker.loading.language.parts import Llama

_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_MERGED_TOLERANCE = 0.5  # around 1. An adapter that was never merged gives 0, and one that was merged twice 2


def weight_files(folder: Path, name: str) -> list[Path]:
    """Return the files that transformers would read."""
    if (folder / _SINGLE_FILE).exists():
        return [folder / _SINGLE_FILE]
    if (folder / _SHARD_INDEX).exists():
        index = json.loads((folder / _SHARD_INDEX).read_bytes())
        return [folder / shard for shard in sorted(set(index["weight_map"].values()))]
    if (folder / ADAPTER).exists():
        raise CourseError(f"{name} holds a PEFT adapter, and no {_SINGLE_FILE} with the whole model.\n{MERGE_ADAPTER}")
    raise CourseError(f"{name} has no {_SINGLE_FILE}.\nLoad it in transformers, and save it with save_pretrained.")


def check_adapter(folder: Path, model: Llama) -> list[str]:
    """Refuse an adapter beside the weights unless they contain it already. Return a note if they do."""
    if not (folder / ADAPTER).exists():
        return []
    if abs(_merged_fraction(folder, model) - 1) < _MERGED_TOLERANCE:
        return ["The weights already contain the adapter that lies beside them, so it was not applied again."]
    raise CourseError(
        f"{folder} holds an adapter beside the weights, and the weights do not seem to contain it.\n"
        f"{MERGE_ADAPTER} If it is merged already, move {ADAPTER} out of the folder."
    )


def _merged_fraction(folder: Path, model: Llama) -> float:
    """Project the weights onto the adapter's update. The result is near 1 after merging, and near 0 before."""
    if not (folder / _ADAPTER_WEIGHTS).exists():
        return 0
    settings = json.loads((folder / ADAPTER).read_bytes())
    tensors = load_file(folder / _ADAPTER_WEIGHTS)
    rank_exponent = 0.5 if settings.get("use_rslora") else 1
    dot_product = 0.0
    squared_norm = 0.0
    for key, lora_a in tensors.items():
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        if ".lora_A" in key and name in model.shapes:
            lora_b = tensors[key.replace(".lora_A", ".lora_B")]
            scale = settings["lora_alpha"] / len(lora_a) ** rank_exponent
            update = scale * lora_b.float() @ lora_a.float()
            dot_product += float((model.float_weight(name) * update).sum())
            squared_norm += float(update.square().sum())
    return dot_product / squared_norm if squared_norm else 0
