"""Checkpoints: safetensors files that describe their own architecture, so they open without pickle."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, cast

from torch import nn

from course_utils._system.devices import default_device
from course_utils._system.errors import CourseError
from course_utils._system.files import user_path
from course_utils._system.settings import BUNDLED
from course_utils._system.tensor_files import read_tensors, write_tensors
from course_utils.data.splits import ImageData
from course_utils.layers import factored, low_bit
from course_utils.layers.int8 import Int8Network
from course_utils.layers.own import Factory, OwnNetwork, rebuild
from course_utils.measure import IMAGE_SHAPE
from course_utils.models import ResNet, VisionTransformer
from course_utils.recipes import Recipe
from course_utils.storage.sparse import pack_all, unpack_all

KIND = "checkpoint"
FORMAT = 1
SUFFIX = ".safetensors"
REFERENCE_FOLDER = BUNDLED / "data" / "checkpoints"
_FAMILIES: dict[str, type[nn.Module]] = {
    "resnet": ResNet,
    "vision transformer": VisionTransformer,
    "own": OwnNetwork,
}


@dataclass(frozen=True)
class Checkpoint:
    """A model in evaluation mode, and how it came to be. `record` holds what its maker noted."""

    model: nn.Module = field(repr=False)
    dataset: str
    classes: tuple[str, ...]
    recipe: Recipe | None
    record: dict[str, Any] = field(repr=False)
    sha256: str = field(repr=False)
    image_shape: tuple[int, ...] = IMAGE_SHAPE


def save_checkpoint(
    model: nn.Module,
    path: str | Path,
    data: ImageData,
    *,
    recipe: Recipe | None = None,
    record: Mapping[str, Any] | None = None,
    sparse: bool = False,
) -> None:
    """Write `model`, which was trained on `data`, atomically. `record` is anything that JSON can hold.

    With `sparse`, the file leaves the zeros out.
    """
    architecture = _describe(model)
    if "source" not in architecture:
        # Finding out now that it would not load is better than finding out next week.
        _build(architecture, model.state_dict(), "This model")
    tensors, sparse_shapes = pack_all(model.state_dict()) if sparse else (model.state_dict(), {})
    fields = {
        "architecture": architecture,
        "dataset": data.name,
        "classes": data.classes,
        "image_shape": data.image_shape,
        "recipe": recipe and asdict(recipe),
        "record": dict(record or {}),
        "sparse": sparse_shapes,
    }
    write_tensors(user_path(path), tensors, KIND, FORMAT, fields)


def load_checkpoint(name: str | Path, dataset: str | None = None, *, factory: Factory | None = None) -> Checkpoint:
    """Open a file, or a reference checkpoint such as "baseline".

    With a `dataset`, a checkpoint for any other is refused. Without one, names mean CIFAR-10's.
    A network of your own needs its `factory` again, unless it is one of torchvision's.
    """
    path = _resolve(name, dataset or "cifar10")
    tensors, fields = read_tensors(path, KIND, FORMAT)
    try:
        tensors = unpack_all(tensors, fields.get("sparse", {}))
        checkpoint = Checkpoint(
            model=_build(fields["architecture"], tensors, str(path), factory).to(default_device()).eval(),
            dataset=fields["dataset"],
            classes=tuple(fields["classes"]),
            recipe=fields["recipe"] and Recipe(**fields["recipe"]),
            record=fields["record"],
            sha256=fields["sha256"],
            image_shape=tuple(fields.get("image_shape", IMAGE_SHAPE)),
        )
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CourseError(f"{path} has a damaged description ({error}).\nCopy it again, or make it anew.") from error
    if dataset not in (None, checkpoint.dataset):
        raise CourseError(
            f"{path} was trained on {checkpoint.dataset}, but the data is {dataset}.\n"
            f"Use the data `{checkpoint.dataset}`, or a checkpoint trained on {dataset}."
        )
    return checkpoint


def reference_names(dataset: str) -> list[str]:
    return sorted(path.stem for path in (REFERENCE_FOLDER / dataset).glob(f"*{SUFFIX}"))


def _resolve(name: str | Path, dataset: str) -> Path:
    names = reference_names(dataset)
    if name in names:
        return REFERENCE_FOLDER / dataset / f"{name}{SUFFIX}"
    path = user_path(name)
    if not path.is_file():
        raise CourseError(
            f"{name} is neither a checkpoint file nor a reference checkpoint for {dataset}.\n"
            f"Check the path, or name one of: {', '.join(names)}."
        )
    return path


def _describe(model: nn.Module) -> dict[str, Any]:
    changes = {"factored": factored.describe(model), "low_bit": low_bit.describe(model)}
    if any(changes.values()):
        plain = copy.deepcopy(model)
        low_bit.revert(plain)
        factored.revert(plain)
        return _describe(plain) | changes
    kind = model.float_type if isinstance(model, Int8Network) else type(model)
    for family, known in _FAMILIES.items():
        if issubclass(kind, known):
            if isinstance(model, Int8Network):
                return {"family": f"int8 {family}", **model.float_architecture}
            return {"family": family, **cast(Any, model).architecture()}
    raise CourseError(
        f"A checkpoint cannot describe this {kind.__name__}, only the course's networks and `compress`'s.\n"
        "Save its state_dict() with safetensors or torch.save."
    )


def _build(
    architecture: Mapping[str, Any], tensors: Mapping[str, Any], subject: str, factory: Factory | None = None
) -> nn.Module:
    arguments = dict(architecture)
    family = str(arguments.pop("family"))
    ranks, formats = arguments.pop("factored", {}), arguments.pop("low_bit", {})
    if (kind := _FAMILIES.get(family.removeprefix("int8 "))) is None:
        raise CourseError(f"{subject} holds a {family!r}, which this release cannot build.\nUpgrade the course.")
    model = rebuild(**arguments, factory=factory) if kind is OwnNetwork else kind(**arguments, seed=0)
    factored.convert(model, ranks)
    low_bit.convert(model, formats)
    if family.startswith("int8 "):
        model = Int8Network(model)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise CourseError(
            f"{subject} has tensors that do not fit a plain {family}: {str(error).splitlines()[1].strip()[:200]}\n"
            "Remove any masks, wrappers or replaced layers, then save it."
        ) from error
    return model
