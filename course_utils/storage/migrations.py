"""Files of earlier formats, read as today's. `tests/released` holds such files."""

from typing import Any

from torch import Tensor

Fields = dict[str, Any]

_OPTIMIZER_KEYS = {"momentum": "momentum_buffer", "mean": "exp_avg", "square": "exp_avg_sq", "steps": "step"}


def checkpoint_fields(fields: Fields) -> Fields:
    """Return a checkpoint's fields in today's format. Format 1 kept the changes in its `architecture`."""
    if fields["format"] > 1:
        return fields
    original = dict(fields["architecture"])
    sizes = {f"network.{name}".rstrip("."): size for name, size in original.pop("sizes", {}).items()}
    for name, shape in original.pop("shapes", {}).items():
        layer, _, tensor = f"network.{name}".rpartition(".")
        sizes.setdefault(layer, {})[tensor] = shape
    found = {"resize": sizes, "factor": original.pop("factored", {}), "low_bit": original.pop("low_bit", {})}
    changes = [(kind, layers) for kind, layers in found.items() if layers]  # format 1 applied them in this order
    if original["family"].startswith("int8 "):
        original["family"] = original["family"].removeprefix("int8 ")
        changes.append(("int8", {}))
    return fields | {"architecture": original, "changes": changes}


def language_model_fields(fields: Fields) -> Fields:
    """Return a packed language model's fields in today's format. Format 1 knew only low-bit layers."""
    return fields if fields["format"] > 1 else fields | {"changes": [("low_bit", fields["low_bit"])]}


def training_state_tensors(tensors: dict[str, Tensor], fields: Fields) -> dict[str, Tensor]:
    """Return a resume file's tensors under today's names. Format 1 had its own for the optimizers' state."""

    def renamed(name: str) -> str:
        group, _, parameter = name.partition("/")
        return f"optimizer/{parameter}/{_OPTIMIZER_KEYS[group]}" if group in _OPTIMIZER_KEYS else name

    return tensors if fields["format"] > 1 else {renamed(name): value for name, value in tensors.items()}
