"""From the user's network and images to the model and the data that a job starts with."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from shrinker.core.tensor_files import digest
from shrinker.loading.classifiers.factories import Factory, build, names_pretrained, source_of
from shrinker.loading.classifiers.normalization import Normalization, chosen_normalization
from shrinker.loading.classifiers.own_network import with_labels_of, wrapped
from shrinker.loading.classifiers.pretrained import load_pretrained, named_as_in
from shrinker.loading.classifiers.pretrained_checks import checked_classifier, class_names, folder_framing
from shrinker.loading.classifiers.weights import Weights, count_classes, load_weights, read_weights
from shrinker.loading.images.image_files import CENTRAL_SQUARE, Framing
from shrinker.loading.images.source import ImageSource
from shrinker.loading.images.splits import ImageData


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
    factory: Factory | None = None
    labels: tuple[str, ...] = ()
    """The model's own names for its classes, which matter when the data has none."""
    framing: Framing = CENTRAL_SQUARE
    guesses_normalization: bool = False


def from_network(
    model: Factory | nn.Module,
    weights: Weights | None,
    normalize: str | Normalization | None,
    images: ImageSource,
    seed: int,
) -> StartingPoint:
    """Start from a module, a function that builds one, "file.py:function", or a name in torchvision or on the hub."""
    tensors = None if weights is None else read_weights(weights)
    if names_pretrained(model):
        return _from_pretrained(str(model), tensors, normalize, images)
    if isinstance(model, str):
        build(model, 2)  # a wrong name is refused before the data is read
    data, framing = images.read()
    factory = _copier(model) if isinstance(model, nn.Module) else model
    count = len(data.classes) or (tensors and count_classes(build(factory, 2), tensors)) or 2
    network = build(factory, count, seed)
    start = _own(network, factory, isinstance(model, nn.Module), tensors, chosen_normalization(normalize, data), data)
    return replace(start, framing=framing, guesses_normalization=normalize is None and not data.normalization)


def read_for_checkpoint(
    images: ImageSource, name: str, image_shape: Sequence[int], classes: tuple[str, ...], factory: Factory | None
) -> tuple[ImageData, Framing]:
    """Read a folder for a checkpoint. One that was made from a timm or transformers model keeps that one's crop."""
    height, width = image_shape[1:]
    if not names_pretrained(factory):
        return images.read(width, classes)
    side = images.side if images.side is not None or height != width else width
    side, framing = folder_framing(str(factory), load_pretrained(str(factory)), side)
    data, framing = images.read(side, framing=framing)
    if data.classes and data.classes != classes:
        data = with_labels_of(name, classes, data)
    return data, framing


def _from_pretrained(
    name: str, tensors: dict[str, Any] | None, normalize: str | Normalization | None, images: ImageSource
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
    return StartingPoint(data, own, name, has_weights and whole, has_weights and not whole, factory, labels)
