"""Checks that a timm or transformers model is a trained classifier, and that we run it as its library does."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path

import torch

from shrinker.core import CourseError
from shrinker.core.errors import cause_of, raise_if_out_of_resources
from shrinker.layers.own import OwnNetwork
from shrinker.loading.classifiers.preprocessing import probe_pictures
from shrinker.loading.classifiers.pretrained import (
    ADAPTER,
    HUB,
    MERGE_ADAPTER,
    Pretrained,
    library_logits,
    load_pretrained,
    place_of,
    read_config,
)
from shrinker.loading.images.image_files import Framing
from shrinker.loading.images.own_images import require_usable_side
from shrinker.loading.images.splitting import SIDES

_EXCLUSIVE = "Name a classifier that has one output for each class, and chooses one class for each image."
_BY_HAND = "Build the network in a function, and give it as --model FILE.py:FUNCTION with --weights and --normalize."
_OTHER_TASKS = {
    "multi_label_classification": "a multi-label model, so an image may have several of its classes",
    "regression": "a regression model, so its outputs are amounts and not classes",
}


def checked_classifier(name: str, has_weights: bool) -> Pretrained:
    """Load a model, or refuse it with the cause. With `has_weights`, the user's own will replace all of its weights."""
    config = read_config(name)
    if task := _OTHER_TASKS.get(str(config.get("problem_type"))):
        raise CourseError(f"{name} is {task}.\n{_EXCLUSIVE}")
    if not name.startswith(HUB) and Path(place_of(name), ADAPTER).exists():
        raise CourseError(
            f"{name} holds both a model and a PEFT adapter, and nothing says whether the adapter is merged in.\n"
            f"If it is, move the adapter_* files away. If not: {MERGE_ADAPTER}"
        )
    model = load_pretrained(name)
    if model.outputs == 0:
        raise CourseError(f"{name} has no classification head, so its outputs are features.\n{_EXCLUSIVE}")
    if model.outputs == 1:
        raise CourseError(f"{name} has a single output, which is a score and not a choice of class.\n{_EXCLUSIVE}")
    if model.channels not in (1, 3):
        raise CourseError(f"{name} takes images of {model.channels} channels.\nName a model for RGB or grey images.")
    if model.missing and not has_weights:
        raise CourseError(
            f"The weights of {name} lack {model.missing[0]} ({len(model.missing)} in all), which would be untrained.\n"
            "Name a model that was saved whole, with its trained classification head, or give --weights that are whole."
        )
    _require_agreement(name, model)
    return model


@torch.no_grad()
def _require_agreement(name: str, model: Pretrained) -> None:
    """Compare our normalisation and wrapped network with the library's processor and model, on one picture."""
    preprocessing = model.preprocessing
    picture = probe_pictures()[0]
    try:
        pixels = torch.from_numpy(preprocessing.processor(None).run(picture).copy())[None] / 255
        expected_input = preprocessing.model_input(picture)[None]
        normalization = preprocessing.normalization
    except Exception as error:  # the two libraries' errors share no narrower class
        raise_if_out_of_resources(error)
        raise CourseError(f"The preprocessing of {name} fails ({cause_of(error)}).\n{_BY_HAND}") from error

    is_grey = model.channels == 1
    our_input = OwnNetwork(torch.nn.Identity(), name, 0, *normalization, grey=preprocessing.reads_grey)(pixels)
    if preprocessing.blue_first:
        our_input = our_input.flip(1)
    gap = (our_input - expected_input).abs().mean() / expected_input.std()
    if not gap <= 0.03:  # grey pictures are rounded at another step
        raise CourseError(
            f"The preprocessing of {name} does more than resize, crop and normalise: "
            f"our pixels differ from its own by {gap:.2g} standard deviations.\n{_BY_HAND}"
        )

    # Both get the very same values here, since a network may magnify the rounding that was allowed above.
    mean, std = (torch.tensor(values).view(1, 3, 1, 1) for values in normalization)
    pixels = (expected_input.flip(1) if preprocessing.blue_first else expected_input) * std + mean
    if is_grey and expected_input.shape[1] == 3:  # the library has no conversion of its own for this case
        expected_input = OwnNetwork(torch.nn.Identity(), name, 0, (0.0,), (1.0,), grey=True)(expected_input)
    network = copy.deepcopy(model.network).eval()  # some networks adapt themselves to the size of their input
    try:
        expected = library_logits(network, expected_input)
    except Exception as error:  # the two libraries' errors share no narrower class
        raise_if_out_of_resources(error)
        return  # the library cannot run it at its processor's size, so there is nothing to compare with
    try:
        logits = OwnNetwork(network, name, model.outputs, *normalization, grey=is_grey)(pixels)
    except Exception as error:  # the two libraries' errors share no narrower class
        raise_if_out_of_resources(error)
        raise CourseError(f"{name} runs in its library, but fails here ({cause_of(error)}).\n{_BY_HAND}") from error
    if not expected.isfinite().all():
        raise CourseError(f"{name} gives NaN or infinite logits.\nUse an earlier checkpoint of that training.")
    gap, largest = (logits - expected).abs().max(), expected.abs().max()
    if not gap <= 0.01 * largest:
        raise CourseError(
            f"The logits of {name} differ here from its library's by up to {gap:.3g}, "
            f"where the largest is {largest:.3g}.\n{_BY_HAND}"
        )


def class_names(name: str, model: Pretrained) -> tuple[str, ...]:
    """Return the names of the model's outputs, in their order. Empty if its maker named none."""
    by_number = model.labels if isinstance(model.labels, Mapping) else dict(enumerate(model.labels))
    labels = {str(number): str(label) for number, label in by_number.items()}
    if all(re.fullmatch(r"LABEL_\d+", label) for label in labels.values()):
        return ()
    numbers = [str(number) for number in range(model.outputs)]
    fix = "Fix the labels in its config.json, or list all the classes in the model's order with --classes."
    if not isinstance(model.labels, Mapping) and len(labels) != model.outputs:
        raise CourseError(f"{name} has {model.outputs:,} outputs, but {len(labels):,} labels.\n{fix}")
    if beyond := sorted(labels.keys() - set(numbers)):
        raise CourseError(
            f"{name} has a label with the number {beyond[0]!r}, but its outputs are numbered "
            f"from 0 to {model.outputs - 1}.\n{fix}"
        )
    return tuple(labels.get(number, f"output {number}") for number in numbers)


def folder_framing(name: str, model: Pretrained, side: int | None) -> tuple[int, Framing]:
    """Return the longer side and the framing with which to read a folder. `side` is the user's, if they gave one."""
    require_usable_side(side)
    size = (side, side) if side else model.preprocessing.size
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
    own_size = model.preprocessing.size
    resized_side = None if size == own_size else side
    if own_size and model.preprocessing.processor(resized_side).size != size:
        raise CourseError(f"The preprocessing of {name} cannot make images of {side} pixels.\nLeave --image-size out.")
    return max(size), model.preprocessing.framing(resized_side)
