"""Finding out what a user's network takes and gives, by running it."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shrinker.core import CourseError
from shrinker.core.devices import device_of, seeded
from shrinker.core.errors import cause_of, raise_if_out_of_resources
from shrinker.core.modules import evaluating
from shrinker.layers.own import OwnNetwork
from shrinker.loading.classifiers.normalization import Normalization
from shrinker.loading.images.loaders import ONLY_CLASSIFIERS
from shrinker.loading.images.splits import ImageData, Split

_USUAL_SIDES = (28, 32, 48, 64, 96, 100, 112, 128, 150, 160, 180, 192, 224, 227, 240, 256, 288, 299, 384, 448, 512)


def wrapped(network: nn.Module, source: str, normalization: Normalization, data: ImageData) -> OwnNetwork:
    """With as many classes as the network has logits. Those must be the data's, unless it has no labels."""
    own = OwnNetwork(network, source, len(data.classes), *normalization).eval()
    logits = _outcome(own, data.image_shape)
    if isinstance(logits, Exception):
        side = next((side for side in _USUAL_SIDES if not isinstance(_outcome(own, (3, side, side)), Exception)), None)
        advice = f"It runs on {side} pixels: pass --image-size {side}." if side else _FORWARD
        raise CourseError(f"{source} fails on images of {data.image_shape}: {cause_of(logits)}.\n{advice}")
    if not isinstance(logits, Tensor):
        raise CourseError(f"{source} returns a {type(logits).__name__}, and no logits.\n{_FORWARD}")
    _require_one_logit_for_each_class(tuple(logits.shape[1:]), source, data)
    own.classes, own.auxiliary = logits.shape[1], _has_training_outputs(own, data.image_shape)
    return own


def _require_one_logit_for_each_class(shape: tuple[int, ...], source: str, data: ImageData) -> None:
    if shape in ((), (1,)):
        raise CourseError(
            f"{source} gives a single number for each image, as in regression, or a single logit for two classes.\n"
            f"{ONLY_CLASSIFIERS} For two classes, have it return torch.cat([0 * logit, logit], dim=1), "
            "which gives the same answers."
        )
    if len(shape) > 1 and math.prod(shape[1:]) > 1:
        raise CourseError(
            f"{source} gives a map of the shape {shape} for each image, as in segmentation or detection.\n"
            f"{ONLY_CLASSIFIERS} If yours is one, include its pooling and its classifier head."
        )
    if shape != (len(data.classes) or shape[0],):
        fix = "Give its last layer that many outputs. A factory can take the argument num_classes."
        if len(shape) > 1:
            fix = "Flatten them, with logits.flatten(1)."
        wanted = f"{data.name} has {len(data.classes)} classes" if data.classes else "one row is needed"
        raise CourseError(f"{source} gives logits of shape {shape}, but {wanted}.\n{fix}")


_FORWARD = "Have its forward pass take one batch, N x 3 x H x W or N x 1 x H x W, and return N rows of logits."


def _outcome(own: OwnNetwork, image_shape: tuple[int, ...]) -> object:
    """The output, with `own.grey` set as the network needs. If it runs in neither way, the error in colour."""
    errors: list[Exception] = []
    for own.grey in (False, True):
        try:
            with evaluating(own):
                output = own(torch.full((2, *image_shape), 0.5, device=device_of(own)))
            if not isinstance(output, Tensor) or output.shape[:1] == (2,):
                return output
            errors.append(CourseError(f"for 2 images its logits have the shape {tuple(output.shape)}"))  # x.view(-1, n)
        except Exception as error:  # the user's own code
            raise_if_out_of_resources(error)
            errors.append(error)
    first = next((layer for layer in own.modules() if isinstance(layer, nn.Conv2d)), None)
    return errors[first is not None and first.in_channels == 1]


def _has_training_outputs(own: OwnNetwork, image_shape: tuple[int, ...]) -> bool:
    network = copy.deepcopy(own.network).eval()
    images = torch.zeros(2, 1 if own.grey else 3, *image_shape[1:], device=device_of(network))
    with evaluating(network), seeded():
        usual = network(images)
        network.training = True
        try:
            extended = network(images)
        except Exception as error:  # an auxiliary head may need larger images, or labels
            raise_if_out_of_resources(error)
            return True
    return type(extended) is not type(usual) or len(extended) != len(usual)


@contextmanager
def failures_explained(model: nn.Module) -> Iterator[None]:
    """A network that runs as it is may still fail in training mode, or once it is traced."""
    try:
        yield
    except (CourseError, OSError):
        raise
    except Exception as error:  # the user's own code
        raise_if_out_of_resources(error)
        if not isinstance(model, OwnNetwork):
            raise
        raise CourseError(
            f"{model.source} fails in this stage: {cause_of(error)}.\n"
            "Fix its forward pass, or use `shrink`, which skips the steps that do not fit a network."
        ) from error


def with_labels_of(name: str, labels: Sequence[str], data: ImageData) -> ImageData:
    """`data`, numbered as the model numbers its classes. A folder may be named by any one of a label's synonyms."""

    def plain(text: str) -> str:
        return " ".join(text.casefold().replace("_", " ").replace("-", " ").split())

    def numbers_of(folder: str) -> list[int]:
        exact = [number for number, label in enumerate(labels) if plain(label) == plain(folder)]
        return exact or [number for number, label in enumerate(labels) if plain(folder) in map(plain, label.split(","))]

    found = {folder: numbers_of(folder) for folder in data.classes}
    if unclear := [folder for folder, numbers in found.items() if len(numbers) != 1]:
        if data.classes == tuple(map(str, range(len(labels)))):  # a loader's labels, which have no names
            return replace(data, classes=tuple(labels))
        raise CourseError(
            f"{name} has {len(labels):,} classes, such as {' and '.join(map(repr, labels[:2]))}, "
            f"and {'several are' if found[unclear[0]] else 'none is'} called {unclear[0]!r}.\n"
            "Name the folders after its classes, list all of them in its order with --classes, "
            "or first train it on yours."
        )
    numbers = torch.tensor([each[0] for each in found.values()])
    splits: Any = {
        key: Split(split.images, numbers[split.labels]) for key, split in vars(data).items() if isinstance(split, Split)
    }
    return replace(data, classes=tuple(labels), **splits)
