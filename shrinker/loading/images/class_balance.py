"""Finding the rare classes, and drawing images so that they are not overlooked."""

from dataclasses import replace

import torch
from torch import Tensor

from shrinker.loading.images.splits import ImageData, Split

_RARE_BELOW = 0.25
"""A class is rare if it has less than this fraction of the average class's images."""
_REPEATED_TO = 0.5
"""Training repeats a rare class's images until it has this fraction of the average class's."""


def rare_classes(labels: Tensor) -> list[int]:
    """Return the numbers of the classes that have far fewer images than the average class."""
    classes, counts = labels.unique(return_counts=True)
    return classes[counts < _RARE_BELOW * len(labels) / len(classes)].tolist()


def with_rare_classes_repeated(labels: Tensor) -> Tensor:
    """Return the images' indices, with those of rare classes repeated and spread evenly among the others."""
    rare = rare_classes(labels)
    if not rare:
        return torch.arange(len(labels))
    classes = labels.unique().tolist()
    wanted = round(_REPEATED_TO * len(labels) / len(classes))
    indices, positions = [], []
    for label in classes:
        members = (labels == label).nonzero().flatten()
        if label in rare:
            members = members[torch.arange(wanted) % len(members)]
        indices.append(members)
        positions.append(torch.arange(len(members)) / len(members))
    return torch.cat(indices)[torch.cat(positions).argsort(stable=True)]


def with_rare_classes_protected(data: ImageData) -> ImageData:
    """Return `data` with the rare classes' training images repeated, so that calibration and training see them."""
    if not rare_classes(data.train.labels):
        return data
    order = with_rare_classes_repeated(data.train.labels)
    return replace(data, train=Split(data.train.images[order], data.train.labels[order]))


def in_turns(labels: Tensor) -> Tensor:
    """Return the images' indices with the classes taking turns, so that the first of them are a balanced sample."""
    turns = torch.empty_like(labels)
    for label in labels.unique():
        turns[labels == label] = torch.arange(int((labels == label).sum()))
    return turns.argsort(stable=True)


def representative_sample(split: Split, count: int) -> Tensor:
    """Return `count` images in [0, 1], in which no class is very rare. If there are too few, they repeat."""
    order = with_rare_classes_repeated(split.labels)
    return split.images[order[torch.arange(count) % len(order)]] / 255
