"""From what the user names to the data and the model that a run starts with."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from course_utils._system import CourseError, user_path
from course_utils._system.settings import BUILT_IN, CIFAR10
from course_utils._system.tensor_files import digest
from course_utils.data import ImageData
from course_utils.data._readers.image_files import CENTRAL_SQUARE, Framing
from course_utils.engine.images import Images
from course_utils.engine.normalization import Normalization, chosen_normalization
from course_utils.engine.own_network import with_labels_of, wrapped
from course_utils.engine.pretrained_checks import checked_classifier, class_names, folder_framing
from course_utils.engine.weights import Weights, count_classes, load_weights, read_weights
from course_utils.layers.low_bit import refuse_rounded
from course_utils.models import ResNet
from course_utils.recipes import Recipe
from course_utils.storage.checkpoints import Checkpoint, load_checkpoint, reference_names
from course_utils.storage.factories import Factory, build, names_pretrained, source_of
from course_utils.storage.foreign_files import refuse_foreign_model
from course_utils.storage.pretrained import load_pretrained, named_as_in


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
    labels: tuple[str, ...] = ()
    """The model's own names for its classes, which matter when the data has none."""
    framing: Framing = CENTRAL_SQUARE
    guesses_normalization: bool = False


def starting_point(
    images: Images,
    model: Factory | Path | nn.Module | None,
    weights: Weights | None,
    factory: Factory | None,
    normalize: str | Normalization | None,
) -> StartingPoint:
    if isinstance(model, Path):
        model = str(model.absolute() if model.is_dir() else model)
    is_checkpoint = isinstance(model, str) and (model in reference_names(CIFAR10) or user_path(model).is_file())
    if isinstance(model, str) and model.endswith(".py"):
        raise CourseError(f"{model} names a file but no function.\nWrite {model}:FUNCTION.")
    if is_checkpoint and model not in reference_names(CIFAR10):
        refuse_foreign_model(user_path(str(model)))
    if (is_checkpoint or model is None) and (weights is not None or normalize is not None):
        raise CourseError(
            "Weights and a normalisation belong to a network of your own.\n"
            "Name its architecture with --model (a torchvision name or FILE.py:FUNCTION), or leave them out."
        )
    if is_checkpoint:
        return _from_checkpoint(str(model), images, factory)
    seed, tensors = images.settings.seed, None if weights is None else read_weights(weights)
    if names_pretrained(model):
        return _from_pretrained(str(model), tensors, normalize, images)
    if isinstance(model, str):
        build(model, 2)  # a wrong name is refused before the data is read
    data, framing = images.read()
    if model is None:
        statistics: dict[str, Any] = {}
        if data.name not in BUILT_IN:
            statistics["mean"], statistics["std"] = chosen_normalization(None, data)
        resnet = ResNet(classes=len(data.classes), seed=seed, **statistics)
        return StartingPoint(data, resnet, "resnet20", trained=False, framing=framing)
    factory = _copier(model) if isinstance(model, nn.Module) else model
    count = len(data.classes) or (tensors and count_classes(build(factory, 2), tensors)) or 2
    network = build(factory, count, seed)
    start = _own(network, factory, isinstance(model, nn.Module), tensors, chosen_normalization(normalize, data), data)
    return replace(start, framing=framing, guesses_normalization=normalize is None and not data.normalization)


def _from_checkpoint(name: str, images: Images, factory: Factory | None) -> StartingPoint:
    if images.in_folder:
        given = load_checkpoint(name, factory=factory)
        data, framing = _read_for(given, name, images, factory)
    else:
        data, framing = images.read()
        given = load_checkpoint(name, data.name if data.name in BUILT_IN else None, factory=factory)
    refuse_rounded(given.model, "prune")
    if (given.classes, given.image_shape) != (data.classes or given.classes, data.image_shape):
        raise CourseError(
            f"{name} is for {given.image_shape} images of {list(given.classes)}, "
            f"but {data.name} has {data.image_shape} images of {list(data.classes)}.\n"
            "Use data like the checkpoint's, or a model that can be trained on yours."
        )
    start = StartingPoint(data, given.model, given.sha256[:16], trained=True, recipe=given.recipe, factory=factory)
    return replace(start, labels=given.classes, framing=framing)


def _read_for(given: Checkpoint, name: str, images: Images, factory: Factory | None) -> tuple[ImageData, Framing]:
    """Read a folder for a checkpoint. One that was made from a timm or transformers model keeps that one's crop."""
    height, width = given.image_shape[1:]
    if not names_pretrained(factory):
        return images.read(width, given.classes)
    side = images.side if images.side is not None or height != width else width
    side, framing = folder_framing(str(factory), load_pretrained(str(factory)), side)
    data, framing = images.read(side, framing=framing)
    if data.classes and data.classes != given.classes:
        data = with_labels_of(name, given.classes, data)
    return data, framing


def _from_pretrained(
    name: str, tensors: dict[str, Any] | None, normalize: str | Normalization | None, images: Images
) -> StartingPoint:
    brought = checked_classifier(name, has_weights=tensors is not None)
    has_own_order = len(images.classes or ()) == brought.outputs
    labels = () if has_own_order else class_names(name, brought)
    if images.in_folder:
        side, framing = folder_framing(name, brought, images.side)
        data, framing = images.read(side, framing=framing)
    else:
        data, _ = images.read()
        _, height, width = data.image_shape
        is_own_size = (height, width) == brought.preprocessing.size
        fits = is_own_size or height == width
        framing = brought.preprocessing.framing(None if is_own_size else width) if fits else CENTRAL_SQUARE
    if data.classes and labels:
        data = with_labels_of(name, labels, data)
    normalization = brought.preprocessing.normalization if normalize is None else chosen_normalization(normalize, data)
    weights = None if tensors is None else named_as_in(brought.network, tensors)
    start = _own(brought.network, name, True, weights, normalization, data)
    if has_own_order:
        labels = tuple(images.classes or ())
    return replace(start, labels=labels or start.labels, framing=framing)


def _copier(model: nn.Module) -> Factory:
    def factory() -> nn.Module:
        # Under torch.nn.utils.prune, a layer's weight is a product, which deepcopy refuses.
        products = (each for layer in model.modules() for each in vars(layer).values() if isinstance(each, Tensor))
        return copy.deepcopy(model, {id(each): each.detach().clone() for each in products}).cpu()

    factory.__name__ = type(model).__name__
    return factory


def _own(
    network: nn.Module,
    factory: Factory,
    is_trained: bool,
    tensors: dict[str, Any] | None,
    normalization: Normalization,
    data: ImageData,
) -> StartingPoint:
    has_weights = is_trained or tensors is not None
    whole = tensors is None or load_weights(network, tensors)
    own = wrapped(network, source_of(factory), normalization, data)
    name = f"{own.source} {digest(own.state_dict())[:16]}"
    labels = tuple(map(str, range(own.classes)))
    return StartingPoint(data, own, name, has_weights and whole, has_weights and not whole, None, factory, labels)
