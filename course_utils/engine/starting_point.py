"""From what the user names to the data and the model that a run starts with."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from course_utils._system import CourseError, user_path
from course_utils._system.settings import BUILT_IN, CIFAR10
from course_utils._system.tensor_files import digest
from course_utils.data import ImageData, load_data
from course_utils.data.sources import is_own_folder
from course_utils.engine.normalization import NORMALIZATIONS, Normalization, chosen_normalization
from course_utils.engine.weights import Weights, load_weights, read_weights
from course_utils.layers.low_bit import refuse_rounded
from course_utils.layers.own import OwnNetwork
from course_utils.measure import accuracy, predict
from course_utils.models import ResNet
from course_utils.models.resnet import Normalize
from course_utils.profiles import Settings
from course_utils.recipes import Recipe
from course_utils.storage.checkpoints import Checkpoint, load_checkpoint, reference_names
from course_utils.storage.factories import Factory, build, source_of


@dataclass(frozen=True)
class StartingPoint:
    data: ImageData
    model: nn.Module
    name: str
    """Tells this model from any other."""
    trained: bool
    """Whether it needs no baseline training."""
    pretrained: bool = False
    """Whether its weights come from another task."""
    recipe: Recipe | None = None
    factory: Factory | None = None


def starting_point(
    settings: Settings,
    data: ImageData | None,
    model: Factory | Path | nn.Module | None,
    weights: Weights | None,
    factory: Factory | None,
    normalize: str | Normalization | None,
    image_size: int | None,
    classes: Sequence[str] | None,
) -> StartingPoint:
    is_checkpoint = isinstance(model, str | Path) and (model in reference_names(CIFAR10) or user_path(model).is_file())
    if isinstance(model, str | Path) and str(model).endswith(".py"):
        raise CourseError(f"{model} names a file but no function.\nWrite {model}:FUNCTION.")
    if (is_checkpoint or model is None) and (weights is not None or normalize is not None):
        raise CourseError(
            "Weights and a normalisation belong to a network of your own.\n"
            "Name its architecture with --model (a torchvision name or FILE.py:FUNCTION), or leave them out."
        )

    def loaded(side: int | None, order: Sequence[str] | None) -> ImageData:
        if data is not None:
            return data.subset(*settings.profile.images)
        images, home = settings.profile.images, settings.home
        return load_data(settings.data, images=images, home=home, image_size=side, classes=order)

    if is_checkpoint:
        assert isinstance(model, str | Path)
        if data is None and is_own_folder(settings.data):
            given = load_checkpoint(model, factory=factory)
            images = loaded(image_size or given.image_shape[-1], classes or given.classes)
        else:
            images = loaded(image_size, classes)
            given = load_checkpoint(model, images.name if images.name in BUILT_IN else None, factory=factory)
        return _from_checkpoint(str(model), given, images, factory)
    tensors = None if weights is None else read_weights(weights)
    if isinstance(model, Path):
        model = str(model)
    if isinstance(model, str):
        build(model, 2)  # a wrong name is refused before the data is read
    images = loaded(image_size, classes)
    if model is None:
        statistics: dict[str, Any] = {}
        if images.name not in BUILT_IN:
            statistics["mean"], statistics["std"] = chosen_normalization(None, images)
        network = ResNet(classes=len(images.classes), seed=settings.seed, **statistics)
        return StartingPoint(images, network, "resnet20", trained=False)
    return _own(model, tensors, chosen_normalization(normalize, images), images, settings.seed)


def _from_checkpoint(name: str, given: Checkpoint, data: ImageData, factory: Factory | None) -> StartingPoint:
    refuse_rounded(given.model, "prune")
    if (given.classes, given.image_shape) != (data.classes, data.image_shape):
        raise CourseError(
            f"{name} is for {given.image_shape} images of {list(given.classes)}, "
            f"but {data.name} has {data.image_shape} images of {list(data.classes)}.\n"
            "Use data like the checkpoint's, or a model that can be trained on yours."
        )
    return StartingPoint(data, given.model, given.sha256[:16], trained=True, recipe=given.recipe, factory=factory)


def _own(
    model: Factory | nn.Module, tensors: dict[str, Any] | None, normalization: Normalization, data: ImageData, seed: int
) -> StartingPoint:
    factory: Factory = model
    if isinstance(model, nn.Module):

        def factory() -> nn.Module:
            return copy.deepcopy(model).cpu()

        factory.__name__ = type(model).__name__
    network, count = build(factory, len(data.classes), seed), len(data.classes)
    has_weights = tensors is not None or isinstance(model, nn.Module)
    whole = tensors is None or load_weights(network, tensors)
    own = OwnNetwork(network, source_of(factory), count, *normalization)
    try:
        shape = predict(own, data.train.head(2)).shape[1:]
    except Exception as error:  # the user's own code
        raise CourseError(
            f"{own.source} fails on images of {data.image_shape}: {str(error).partition(chr(10))[0]}\n"
            "Set --image-size to what it expects, and have it return one tensor of logits."
        ) from error
    if shape != (count,):
        raise CourseError(
            f"{own.source} gives logits of shape {tuple(shape)}, but {data.name} has {count} classes.\n"
            "Give its last layer that many outputs. A factory can take the argument num_classes."
        )
    name = f"{own.source} {digest(own.state_dict())[:16]}"
    return StartingPoint(data, own.eval(), name, has_weights and whole, has_weights and not whole, factory=factory)


def original_accuracy(start: StartingPoint) -> str:
    """What a trained model scores as it was given, and whether another normalisation suits it far better."""
    data = start.data
    score = accuracy(start.model, data.validation)
    lines = [f"Before any compression, the model scores {score:.2f}% on {len(data.validation):,} validation images."]
    if isinstance(start.model, OwnNetwork):
        lines.append("If you know it to be better, check --normalize, --image-size and the order of --classes.")
        trial, sample, scores = copy.deepcopy(start.model).cpu(), data.validation.head(300), {}
        for name in ("data", *NORMALIZATIONS):
            trial.normalize = Normalize(*chosen_normalization(name, data))
            scores[name] = accuracy(trial, sample)
        best = max(scores, key=scores.__getitem__)
        if scores[best] > accuracy(start.model, sample) + 5:
            lines.append(f"With --normalize {best} it scores about {scores[best]:.0f}%.")
    return "\n".join(lines)
