"""Matching a model's outputs to the data's classes: by their names, or by what the model predicts."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from shrinker.core import CourseError
from shrinker.loading.images.splits import ImageData, Split

_SIGNIFICANT_Z = 3
"""Another order must be better by this many standard deviations, in McNemar's test."""
_TIE_BREAKER = 0.5  # less than one image


def with_labels_of(name: str, labels: Sequence[str], data: ImageData) -> ImageData:
    """Return `data` renumbered as the model `name` numbers its `labels`. A folder may have any synonym of a label."""
    outputs = []
    for class_name in data.classes:
        matches = _matching_outputs(class_name, labels)
        if len(matches) == 1:
            outputs.append(matches[0])
        elif data.classes == tuple(map(str, range(len(labels)))):  # a loader's labels, which have no names
            return replace(data, classes=tuple(labels))
        else:
            raise CourseError(
                f"{name} has {len(labels):,} classes, such as {' and '.join(map(repr, labels[:2]))}, "
                f"and {'several are' if matches else 'none is'} called {class_name!r}.\n"
                "Name the folders after its classes, list all of them in its order with --classes, "
                "or first train it on yours."
            )
    output_of_class = torch.tensor(outputs)

    def renumbered(split: Split) -> Split:
        return Split(split.images, output_of_class[split.labels])

    return replace(
        data,
        classes=tuple(labels),
        train=renumbered(data.train),
        validation=renumbered(data.validation),
        test=renumbered(data.test),
    )


def _matching_outputs(class_name: str, labels: Sequence[str]) -> list[int]:
    """Return the outputs whose label is `class_name`, or else those that list it among synonyms with commas."""
    wanted = _simplified(class_name)
    if exact := [output for output, label in enumerate(labels) if _simplified(label) == wanted]:
        return exact
    return [output for output, label in enumerate(labels) if wanted in map(_simplified, label.split(","))]


def _simplified(text: str) -> str:
    """Return `text` in lower case with single spaces, so that Red_Fox matches red fox."""
    words = text.casefold().replace("_", " ").replace("-", " ").split()
    return " ".join(words)


def better_order(predictions: Tensor, labels: Tensor, classes: int) -> Tensor | None:
    """Return the label of each output, if that order is significantly more accurate than the data's own.

    Any order that is fitted to some images suits them, so it is found on one half and tested on the other.
    """
    first_half = torch.zeros(len(labels), dtype=torch.bool)
    first_half[labels.argsort(stable=True)[::2]] = True  # every second image of each class
    gained = 0
    lost = 0
    for fitting in (first_half, ~first_half):
        order = _best_order(predictions[fitting], labels[fitting], classes)
        was_correct = (predictions == labels)[~fitting]
        is_correct = (order[predictions] == labels)[~fitting]
        gained += int((is_correct & ~was_correct).sum())
        lost += int((was_correct & ~is_correct).sum())
    if gained - lost > _SIGNIFICANT_Z * math.sqrt(gained + lost):
        return _best_order(predictions, labels, classes)
    return None


def _best_order(predictions: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Return the label for each output that makes the most predictions correct, by solving an assignment problem."""
    # Only the classes that occur take part, since a model may have thousands.
    used = torch.cat([predictions, labels]).unique()
    confusion = _TIE_BREAKER * torch.eye(len(used))  # a tie keeps the data's order
    cells = (torch.searchsorted(used, predictions), torch.searchsorted(used, labels))
    confusion.index_put_(cells, torch.ones(len(labels)), accumulate=True)
    _, assigned = linear_sum_assignment(confusion.numpy(), maximize=True)
    order = torch.arange(classes)
    order[used] = used[assigned]
    return order
