"""The checks on a classifier and its images that only a search needs. It also takes loaders, and unlabelled images."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from torch import Tensor

from shrinker.core import CourseError
from shrinker.loading.classifiers.normalization import Normalization, given_normalization
from shrinker.loading.classifiers.original_checks import (
    affordable_images,
    checked_start,
    logits_for,
    require_better_than_chance,
)
from shrinker.loading.classifiers.output_kinds import require_class_scores
from shrinker.loading.classifiers.starting_point import StartingPoint
from shrinker.loading.images.loaders import from_unlabelled_loaders, read_loaders
from shrinker.loading.images.splits import ImageData


def images_from_loaders(
    loaders: Any, normalize: str | Normalization | None, classes: Sequence[str] | None
) -> ImageData:
    """Read one loader, or a tuple of them: training, validation and test. Their batches may lack labels."""
    are_splits = isinstance(loaders, tuple | list) and 0 < len(loaders) <= 3 and not any(map(_is_batch, loaders))
    train, *others = loaders if are_splits else [loaders]
    if isinstance(train, Tensor | Mapping) or not isinstance(train, Iterable):
        raise CourseError(
            f"The data is a {type(train).__name__}.\n"
            "Give a folder, a DataLoader, or a tuple of loaders: training, validation and test."
        )
    mean, std = given_normalization("none" if normalize in (None, "data") else normalize)
    first = list(islice(train, 1))
    if isinstance(train, Iterator):  # it can be read only once, so its first batch is put back
        train = chain(first, train)
    if first and _is_unlabelled_batch(first[0]):
        return from_unlabelled_loaders([train, *(loader for loader in others if loader is not None)], mean, std)
    return read_loaders(train, *others, classes=classes, mean=mean, std=std)


def checked_original(start: StartingPoint, classes: Sequence[str] | None) -> tuple[StartingPoint, list[str]]:
    """Refuse an original against which no loss can be measured. Return it with notes for the user.

    `classes` are the user's names for the outputs, which matter if the images have no labels.
    """
    if not start.trained:
        problem = "weights are for other classes" if start.pretrained else "weights are not given"
        raise CourseError(
            f"This model's {problem}, and `shrink` needs a trained one.\n"
            "Name its own with --weights, or train it with `run` and shrink that run's baseline.safetensors."
        )
    start = replace(start, framing=start.data.framing or start.framing)
    if not start.data.classes:
        return _checked_without_labels(start, classes), []
    start, notes = checked_start(start)
    require_better_than_chance(start)
    return start, notes


def _checked_without_labels(start: StartingPoint, classes: Sequence[str] | None) -> StartingPoint:
    """Refuse a guessed normalisation, and outputs that are not class scores. Give the outputs the user's names."""
    if start.guesses_normalization:
        raise CourseError(
            "Without labels, nothing would show that the images are normalised as the network expects.\n"
            "Say how with --normalize: imagenet, half, none, data, or three means and three deviations."
        )
    if classes:
        if len(classes) != len(start.labels):
            raise CourseError(
                f"{len(classes)} classes are named, but the model has {len(start.labels)} outputs.\n"
                "Name one class for each output, in the model's order."
            )
        start = replace(start, labels=tuple(map(str, classes)))
    outputs = logits_for(start.model, start.data.train.head(affordable_images(start)))
    has_class_names = start.labels != tuple(map(str, range(len(start.labels))))
    require_class_scores(outputs, getattr(start.model, "source", "the model"), has_class_names)
    return start


def _is_unlabelled_batch(item: Any) -> bool:
    return _is_batch(item) and (isinstance(item, Tensor) or len(item) == 1)


def _is_batch(item: object) -> bool:
    """Return whether `item` is a tensor, or a sequence that starts with one."""
    first = item[0] if isinstance(item, tuple | list) and item else item
    return isinstance(first, Tensor)
