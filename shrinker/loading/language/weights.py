"""The weight files in a model's folder, and a LoRA adapter that lies beside them."""

import json
from pathlib import Path

from safetensors.torch import load_file

from shrinker.core import CourseError
from shrinker.loading.classifiers.pretrained import ADAPTER, MERGE_ADAPTER
from shrinker.loading.language.parts import Llama

_SINGLE, _INDEX, _ADAPTER_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"


def weight_files(folder: Path, name: str) -> list[Path]:
    """Return the files that transformers would read."""
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if (folder / _INDEX).exists():
        shards = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
        return [folder / shard for shard in sorted(shards)]
    if (folder / ADAPTER).exists():
        raise CourseError(f"{name} holds a PEFT adapter, and no {_SINGLE} with the whole model.\n{MERGE_ADAPTER}")
    raise CourseError(f"{name} has no {_SINGLE}.\nLoad it in transformers, and save it with save_pretrained.")


def check_adapter(folder: Path, model: Llama) -> list[str]:
    """Refuse an adapter beside the weights unless they contain it already. Returns a note if they do."""
    if not (folder / ADAPTER).exists():
        return []
    if not 0.5 < _merged_fraction(folder, model) < 1.5:
        raise CourseError(
            f"{folder} holds an adapter beside the weights, and the weights do not seem to contain it.\n"
            f"{MERGE_ADAPTER} If it is merged already, move {ADAPTER} out of the folder."
        )
    return ["The weights already contain the adapter that lies beside them, so it was not applied again."]


def _merged_fraction(folder: Path, model: Llama) -> float:
    """Project the weights onto the adapter's update. The result is near 1 after merging, and near 0 before."""
    if not (folder / _ADAPTER_WEIGHTS).exists():
        return 0
    settings, tensors = json.loads((folder / ADAPTER).read_bytes()), load_file(folder / _ADAPTER_WEIGHTS)
    along, length = 0.0, 0.0
    for key, down in tensors.items():
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        if ".lora_A" in key and name in model.shapes:
            scale = settings["lora_alpha"] / len(down) ** (0.5 if settings.get("use_rslora") else 1)
            update = scale * tensors[key.replace(".lora_A", ".lora_B")].float() @ down.float()
            along += float((model.weight(name) * update).sum())
            length += float(update.square().sum())
    return along / length if length else 0
