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
    rare_below = _RARE_BELOW * len(labels) / len(classes)
    return classes[counts < rare_below].tolist()


def with_rare_classes_repeated(labels: Tensor) -> Tensor:
    """Return the images' indices, with those of rare classes repeated and spread evenly among the others."""
    rare = rare_classes(labels)
    if not rare:
        return torch.arange(len(labels))
    classes = labels.unique().tolist()
    repeated_count = round(_REPEATED_TO * len(labels) / len(classes))
    indices = []
    positions = []  # from 0 to 1 within each class, so that sorting by them interleaves the classes
    for label in classes:
        members = (labels == label).nonzero().flatten()
        if label in rare:
            members = members[torch.arange(repeated_count) % len(members)]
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
    rank_in_class = torch.empty_like(labels)
    for label in labels.unique():
        is_member = labels == label
        rank_in_class[is_member] = torch.arange(int(is_member.sum()))
    return rank_in_class.argsort(stable=True)


def representative_sample(split: Split, count: int) -> Tensor:
    """Return `count` images in [0, 1], in which no class is very rare. If there are too few, they repeat."""
    order = with_rare_classes_repeated(split.labels)
    chosen = order[torch.arange(count) % len(order)]
    return split.images[chosen] / 255
