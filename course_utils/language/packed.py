"""Saving a packed language model as one file, and loading it."""

from pathlib import Path

import torch
from torch import nn

from course_utils.measure import distinct_tensors
from course_utils.storage.checkpoints import NETWORK_CHANGES
from course_utils.storage.migrations import language_model_fields
from shrinker.core import CourseError, user_path
from shrinker.core.devices import default_device, seeded
from shrinker.core.tensor_files import read_tensors, write_tensors
from shrinker.layers import low_bit
from shrinker.layers.changes import record_of, replay_changes
from shrinker.loading.language.model import LanguageModel, import_transformers

KIND = "language model"
FORMAT = 2


def save_packed(model: nn.Module, path: str | Path) -> None:
    """Write the weights and the architecture of a model from `fp4.pack` to one file, without the tokenizer."""
    layers = low_bit.describe(model)
    if not (isinstance(model, LanguageModel) and layers and all(layer["packed"] for layer in layers.values())):
        raise CourseError("This is not a packed language model.\nSave fp4.pack(fp4.quantize(model)).")
    record = record_of(model)
    fields = {"config": record.original["config"], "changes": record.changes}
    write_tensors(user_path(path), distinct_tensors(model), KIND, FORMAT, fields)


def load_packed(path: str | Path) -> LanguageModel:
    """Return the model that `save_packed` wrote. Nothing is downloaded."""
    tensors, fields = read_tensors(user_path(path), KIND, FORMAT)
    transformers = import_transformers()
    try:
        config = transformers.AutoConfig.for_model(**fields["config"])
        with seeded():
            network = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
        original = {"family": LanguageModel.FAMILY, "config": fields["config"]}
        model = replay_changes(
            LanguageModel(network), original, language_model_fields(fields)["changes"], NETWORK_CHANGES
        )
        expected_shapes = {name: tensor.shape for name, tensor in distinct_tensors(model).items()}
        if expected_shapes != {name: tensor.shape for name, tensor in tensors.items()}:
            raise ValueError("its tensors do not fit its architecture")
        model.load_state_dict(tensors, strict=False)  # a shared weight is stored under its first name only
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CourseError(
            f"{path} describes a model that cannot be built here ({error}).\n"
            "Upgrade transformers, or make the file anew."
        ) from error
    assert isinstance(model, LanguageModel)
    return model.to(default_device()).eval()
