"""Checks that a timm or transformers model is a trained classifier, and that we run it as its library does."""

import copy
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shrinker.core import CourseError
from shrinker.core.errors import cause_of, raise_if_out_of_resources
from shrinker.layers.own import OwnNetwork
from shrinker.loading.classifiers.preprocessing import probe_pictures
from shrinker.loading.classifiers.pretrained import (
    ADAPTER,
    MERGE_ADAPTER,
    Pretrained,
    library_logits,
    load_pretrained,
    read_config,
)
from shrinker.loading.hub import HUB, model_file
from shrinker.loading.images.image_files import Framing
from shrinker.loading.images.own_images import require_usable_side
from shrinker.loading.images.splitting import SIDES

_MOST_PIXEL_GAP = 0.03
"""The mean difference between our input and the library's, in standard deviations. Grey is rounded at another step."""
_MOST_LOGIT_GAP = 0.01
"""The largest difference between our logits and the library's, as a fraction of the largest logit."""

_NAME_A_CLASSIFIER = "Name a classifier that has one output for each class, and chooses one class for each image."
_BY_HAND = "Build the network in a function, and give it as --model FILE.py:FUNCTION with --weights and --normalize."
_OTHER_TASKS = {
    "multi_label_classification": "a multi-label model, so an image may have several of its classes",
    "regression": "a regression model, so its outputs are amounts and not classes",
}


def checked_classifier(name: str, has_weights: bool) -> Pretrained:
    """Load a model, or refuse it with the cause. With `has_weights`, the user's own will replace all of its weights."""
    config = read_config(name)
    if task := _OTHER_TASKS.get(str(config.get("problem_type"))):
        raise CourseError(f"{name} is {task}.\n{_NAME_A_CLASSIFIER}")
    if not name.startswith(HUB) and model_file(name, ADAPTER):
        raise CourseError(
            f"{name} holds both a model and a PEFT adapter, and nothing says whether the adapter is merged in.\n"
            f"If it is, move the adapter_* files away. If not: {MERGE_ADAPTER}"
        )
    model = load_pretrained(name)
    if model.outputs == 0:
        raise CourseError(f"{name} has no classification head, so its outputs are features.\n{_NAME_A_CLASSIFIER}")
    if model.outputs == 1:
        raise CourseError(
            f"{name} has a single output, which is a score and not a choice of class.\n{_NAME_A_CLASSIFIER}"
        )
    if model.channels not in (1, 3):
        raise CourseError(f"{name} takes images of {model.channels} channels.\nName a model for RGB or grey images.")
    if model.missing and not has_weights:
        raise CourseError(
            f"The weights of {name} lack {model.missing[0]} ({len(model.missing)} in all), which would be untrained.\n"
            "Name a model that was saved whole, with its trained classification head, or give --weights that are whole."
        )
    with torch.no_grad():
        library_input = _require_same_input(name, model)
        _require_same_logits(name, model, library_input)
    return model


def _require_same_input(name: str, model: Pretrained) -> Tensor:
    """Compare our normalised pixels with the library's, for one picture. Return the library's, as a batch."""
    preprocessing = model.preprocessing
    picture = probe_pictures()[0]
    try:
        resized = preprocessing.processor(None).run(picture)
        pixels = torch.from_numpy(resized.copy())[None] / 255
        library_input = preprocessing.model_input(picture)[None]
        mean, std = preprocessing.normalization
    except Exception as error:  # the two libraries' errors share no narrower class
        raise_if_out_of_resources(error)
        raise CourseError(f"The preprocessing of {name} fails ({cause_of(error)}).\n{_BY_HAND}") from error

    normalize = OwnNetwork(nn.Identity(), name, 0, mean, std, grey=preprocessing.reads_grey)
    our_input = normalize(pixels)
    if preprocessing.blue_first:
        our_input = our_input.flip(1)
    gap = (our_input - library_input).abs().mean() / library_input.std()
    if not gap <= _MOST_PIXEL_GAP:  # NaN fails too
        raise CourseError(
            f"The preprocessing of {name} does more than resize, crop and normalise: "
            f"our pixels differ from its own by {gap:.2g} standard deviations.\n{_BY_HAND}"
        )
    return library_input


def _require_same_logits(name: str, model: Pretrained, library_input: Tensor) -> None:
    """Compare the logits of our wrapped network with those of the library's model."""
    # Our pixels are computed back from the library's input, since a network may magnify any rounding between the two.
    mean, std = model.preprocessing.normalization
    rgb_input = library_input.flip(1) if model.preprocessing.blue_first else library_input
    pixels = rgb_input * torch.tensor(std).view(1, 3, 1, 1) + torch.tensor(mean).view(1, 3, 1, 1)
    is_grey = model.channels == 1
    if is_grey and library_input.shape[1] == 3:  # the library has no conversion of its own for this case
        to_grey = OwnNetwork(nn.Identity(), name, 0, (0.0,), (1.0,), grey=True)
        library_input = to_grey(library_input)

    network = copy.deepcopy(model.network).eval()  # some networks adapt themselves to the size of their input
    try:
        expected = library_logits(network, library_input)
    except Exception as error:  # the two libraries' errors share no narrower class
        raise_if_out_of_resources(error)
        return  # the library cannot run it at its processor's size, so there is nothing to compare with
    try:
        logits = OwnNetwork(network, name, model.outputs, mean, std, grey=is_grey)(pixels)
    except Exception as error:  # the two libraries' errors share no narrower class
        raise_if_out_of_resources(error)
        raise CourseError(f"{name} runs in its library, but fails here ({cause_of(error)}).\n{_BY_HAND}") from error

    if not expected.isfinite().all():
        raise CourseError(f"{name} gives NaN or infinite logits.\nUse an earlier checkpoint of that training.")
    gap = (logits - expected).abs().max()
    largest = expected.abs().max()
    if not gap <= _MOST_LOGIT_GAP * largest:  # NaN fails too
        raise CourseError(
            f"The logits of {name} differ here from its library's by up to {gap:.3g}, "
            f"where the largest is {largest:.3g}.\n{_BY_HAND}"
        )


def class_names(name: str, model: Pretrained) -> tuple[str, ...]:
    """Return the names of the model's outputs, in their order. Empty if its maker named none."""
    by_number = model.labels if isinstance(model.labels, Mapping) else dict(enumerate(model.labels))
    labels = {str(number): str(label) for number, label in by_number.items()}
    if all(re.fullmatch(r"LABEL_\d+", label) for label in labels.values()):  # transformers' placeholders
        return ()
    numbers = [str(number) for number in range(model.outputs)]
    fix = "Fix the labels in its config.json, or list all the classes in the model's order with --classes."
    if not isinstance(model.labels, Mapping) and len(labels) != model.outputs:
        raise CourseError(f"{name} has {model.outputs:,} outputs, but {len(labels):,} labels.\n{fix}")
    if out_of_range := sorted(labels.keys() - set(numbers)):
        raise CourseError(
            f"{name} has a label with the number {out_of_range[0]!r}, but its outputs are numbered "
            f"from 0 to {model.outputs - 1}.\n{fix}"
        )
    return tuple(labels.get(number, f"output {number}") for number in numbers)


def folder_framing(name: str, model: Pretrained, side: int | None) -> tuple[int, Framing]:
    """Return the longer side and the framing with which to read a folder. `side` is the user's, if they gave one."""
    require_usable_side(side)
    own_size = model.preprocessing.size
    size = (side, side) if side else own_size
    if size is None:
        raise CourseError(
            f"The preprocessing of {name} gives each picture another size, and the exported model takes only one.\n"
            "Choose the side of a square with --image-size, such as --image-size 224."
        )
    if not all(length in SIDES for length in size):
        raise CourseError(
            f"{name} takes images of {size[0]} x {size[1]} pixels, and the limits are {SIDES[0]} and {SIDES[-1]}.\n"
            "Choose another size with --image-size."
        )
    resized_side = None if size == own_size else side
    if own_size and model.preprocessing.processor(resized_side).size != size:
        raise CourseError(f"The preprocessing of {name} cannot make images of {side} pixels.\nLeave --image-size out.")
    return max(size), model.preprocessing.framing(resized_side)
