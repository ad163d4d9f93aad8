"""Finding out what a user's network takes and gives, by running it."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shrinker.core import CourseError
from shrinker.core.devices import device_of, seeded
from shrinker.core.errors import cause_of, raise_if_out_of_resources
from shrinker.core.modules import evaluating
from shrinker.layers.own import OwnNetwork
from shrinker.loading.classifiers.normalization import Normalization
from shrinker.loading.images.loaders import ONLY_CLASSIFIERS
from shrinker.loading.images.splits import ImageData

_USUAL_SIDES = (28, 32, 48, 64, 96, 100, 112, 128, 150, 160, 180, 192, 224, 227, 240, 256, 288, 299, 384, 448, 512)
_PROBE_BATCH = 2
_FIX_FORWARD = "Have its forward pass take one batch, N x 3 x H x W or N x 1 x H x W, and return N rows of logits."


def wrapped(network: nn.Module, source: str, normalization: Normalization, data: ImageData) -> OwnNetwork:
    """Return `network` behind its normalisation, after checking that it classifies images of the data's size.

    It must give one logit for each of the data's classes. Data without labels takes any number.
    """
    model = OwnNetwork(network, source, len(data.classes), *normalization).eval()
    logits = _output_or_error(model, data.image_shape)
    if isinstance(logits, Exception):
        side = _working_side(model)
        advice = f"It runs on {side} pixels: pass --image-size {side}." if side else _FIX_FORWARD
        raise CourseError(f"{source} fails on images of {data.image_shape}: {cause_of(logits)}.\n{advice}")
    if not isinstance(logits, Tensor):
        raise CourseError(f"{source} returns a {type(logits).__name__}, and no logits.\n{_FIX_FORWARD}")
    _require_one_logit_for_each_class(tuple(logits.shape[1:]), source, data)
    model.classes = logits.shape[1]
    model.auxiliary = _has_auxiliary_outputs(model, data.image_shape)
    return model


@contextmanager
def failures_explained(model: nn.Module) -> Iterator[None]:
    """Turn an error of the user's network inside the block into a `CourseError`.

    A network that passed `wrapped` may still fail in training mode, or once it is traced.
    """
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


def _output_or_error(model: OwnNetwork, image_shape: tuple[int, ...]) -> object:
    """Run `model` on RGB images, or else on grey ones, and return its output. This sets `model.grey`.

    If both fail, return the error for the kind of image that its first convolution takes.
    """
    images = torch.full((_PROBE_BATCH, *image_shape), 0.5, device=device_of(model))
    errors: dict[bool, Exception] = {}
    for grey in (False, True):
        model.grey = grey
        try:
            with evaluating(model):
                output = model(images)
        except Exception as error:  # the user's own code
            raise_if_out_of_resources(error)
            errors[grey] = error
            continue
        if not isinstance(output, Tensor) or output.shape[:1] == (_PROBE_BATCH,):
            return output
        # With images of the wrong size, x.view(-1, features) changes the number of rows and raises nothing.
        errors[grey] = CourseError(f"for {_PROBE_BATCH} images its logits have the shape {tuple(output.shape)}")
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    takes_grey = bool(convolutions) and convolutions[0].in_channels == 1
    return errors[takes_grey]


def _working_side(model: OwnNetwork) -> int | None:
    """Return the smallest of the usual image sizes at which `model` runs, or None."""
    for side in _USUAL_SIDES:
        if not isinstance(_output_or_error(model, (3, side, side)), Exception):
            return side
    return None


def _require_one_logit_for_each_class(shape: tuple[int, ...], source: str, data: ImageData) -> None:
    """Refuse any other `shape` of the output for one image."""
    if shape in ((), (1,)):
        raise CourseError(
            f"{source} gives a single number for each image, as in regression, or a single logit for two classes.\n"
            f"{ONLY_CLASSIFIERS} For two classes, have it return torch.cat([0 * logit, logit], dim=1), "
            "which gives the same predictions."
        )
    if len(shape) > 1 and math.prod(shape[1:]) > 1:
        raise CourseError(
            f"{source} gives a map of the shape {shape} for each image, as in segmentation or detection.\n"
            f"{ONLY_CLASSIFIERS} If yours is one, include its pooling and its classifier head."
        )
    classes = len(data.classes) or shape[0]
    if shape != (classes,):
        fix = "Give its last layer that many outputs. A factory can take the argument num_classes."
        if len(shape) > 1:
            fix = "Flatten them, with logits.flatten(1)."
        wanted = f"{data.name} has {classes} classes" if data.classes else "one row is needed"
        raise CourseError(f"{source} gives logits of shape {shape}, but {wanted}.\n{fix}")


def _has_auxiliary_outputs(model: OwnNetwork, image_shape: tuple[int, ...]) -> bool:
    """Return whether the network gives further outputs in training mode, as Inception does."""
    network = copy.deepcopy(model.network).eval()
    channels = 1 if model.grey else 3
    images = torch.zeros(_PROBE_BATCH, channels, *image_shape[1:], device=device_of(network))
    with evaluating(network), seeded():
        in_evaluation = network(images)
        network.training = True  # only the top module, which decides what it returns
        try:
            in_training = network(images)
        except Exception as error:  # an auxiliary head may need larger images, or labels
            raise_if_out_of_resources(error)
            return True
    return type(in_training) is not type(in_evaluation) or len(in_training) != len(in_evaluation)
