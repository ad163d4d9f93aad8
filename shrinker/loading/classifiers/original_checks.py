"""Checks on a trained model before any work starts. A loss cannot be measured against an original that is wrong.

Call `checked_start` first, since it may change the model's normalisation, and then `require_better_than_chance`.
"""

import copy
import math
import shlex
from dataclasses import replace
from typing import TypeVar

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional as F

from shrinker.core import CourseError
from shrinker.core.devices import device_of
from shrinker.core.modules import evaluating
from shrinker.core.tensor_files import digest
from shrinker.layers.calls import calls_of
from shrinker.layers.normalize import Normalize
from shrinker.layers.own import OwnNetwork
from shrinker.loading.classifiers.normalization import NORMALIZATIONS, chosen_normalization, describe_normalization
from shrinker.loading.classifiers.starting_point import StartingPoint
from shrinker.loading.images.class_balance import in_turns
from shrinker.loading.images.splits import ImageData, Split

AnyStart = TypeVar("AnyStart", bound=StartingPoint)

_FLOPS_FOR_A_SAMPLE = 5e11
_FEWEST_IMAGES, _MOST_IMAGES = 60, 500
_OPTIONS = ("data", *NORMALIZATIONS)
_FAR_BETTER = 0.05
"""The gain in accuracy at which another normalisation than the given one is pointed out."""


def checked_start(start: AnyStart) -> tuple[AnyStart, list[str]]:
    """Return `start` with the normalisation that suits it, if none was given, and notes that name the choice.

    The model must be trained, and the data labelled. This refuses nothing.
    """
    if not isinstance(start.model, OwnNetwork):
        return start, []
    count = affordable_images(start)
    given = f"The model's input is normalised with {describe_normalization(start.model.normalize)}."
    if not start.guesses_normalization and count == _FEWEST_IMAGES:
        return start, [given]  # a large network is not run five times over for the sake of a hint
    sample = _sample(start.data, count)
    trial = copy.deepcopy(start.model).cpu()
    logits = {"given": logits_for(trial, sample)}
    for name in _OPTIONS:
        trial.normalize = Normalize(*chosen_normalization(name, start.data))
        logits[name] = logits_for(trial, sample)
    for name, values in logits.items():
        # A wrong class order is refused later. It must not make the best normalisation look like the worst.
        if (order := _better_order(values.argmax(dim=1), sample.labels, values.shape[1])) is not None:
            logits[name] = values[:, order.argsort()]
    right = {name: (values.argmax(dim=1) == sample.labels).double() for name, values in logits.items()}
    scores = {name: float(answers.mean()) for name, answers in right.items()}
    losses = {name: F.cross_entropy(values, sample.labels, reduction="none") for name, values in logits.items()}
    best = max(_OPTIONS, key=lambda name: (scores[name], -losses[name].mean()))
    if not start.guesses_normalization:
        hint = f"With --normalize {best} it scores about {scores[best]:.0%}, against {scores['given']:.0%}."
        is_far_better = scores[best] > scores["given"] + _FAR_BETTER and len(sample) >= 50
        return start, [given, hint] if is_far_better else [given]

    is_better = _is_clear_gain(right[best] - right["data"]) or _is_clear_gain(losses["data"] - losses[best])
    chosen = best if is_better else "data"
    trial.normalize = Normalize(*chosen_normalization(chosen, start.data)).eval()
    note = (
        f"No normalisation was given, so four were tried on {len(sample):,} images "
        f"({', '.join(f'{name} {scores[name]:.0%}' for name in _OPTIONS)}). "
        f"The files use {describe_normalization(trial.normalize, chosen)}. If you know better, pass --normalize."
    )
    return replace(start, model=trial, name=f"{trial.source} {digest(trial.state_dict())[:16]}"), [note]


def _is_clear_gain(gains: Tensor) -> bool:
    """Return whether the mean of the images' gains is over two standard errors."""
    return len(gains) > 1 and bool(gains.mean() > 2 * gains.std() / math.sqrt(len(gains)))


def require_better_than_chance(start: StartingPoint) -> None:
    """Refuse a trained model that numbers its classes otherwise than the data does, or that scores near chance.

    `run` leaves this out for a folder that it has already begun, so that a stored run still opens.
    """
    sample = _sample(start.data, affordable_images(start))
    labels = sample.labels
    answers = logits_for(start.model, sample).argmax(dim=1)
    right = (answers == labels).double()
    if (order := _better_order(answers, labels, len(start.data.classes))) is not None:
        names = [start.data.classes[label] for label in order.tolist()]
        flag = f"--classes {shlex.join(names)}" if len(names) <= 20 else "--classes"
        reordered = (order[answers] == labels).double().mean()
        raise CourseError(
            f"The model scores {right.mean():.0%} on your images, and {reordered:.0%} if its outputs are read in "
            "another order. It was probably trained with another class order.\n"
            f"Give that order with {flag}. With loaders, number the labels as in training."
        )

    # Each class counts equally. Otherwise always naming the largest class would look like a good score.
    sizes = labels.bincount()
    weights = 1 / (sizes[labels] * (sizes > 0).sum()).double()
    accuracy = float(weights @ right)
    chance = float(weights @ torch.isin(answers, labels).double()) / int((sizes > 0).sum())
    standard_error = math.sqrt(chance * (1 - chance) * float(weights.square().sum()))
    if accuracy - chance <= max(2 * standard_error, min(0.1 * (1 - chance), chance)):
        raise CourseError(
            f"The model scores {accuracy:.0%} on your images, averaged over the classes, which is near chance "
            f"({max(chance, 1 / len(start.data.classes)):.0%}). No loss can be measured against that.\n"
            "Check that the weights are the trained ones, and check --normalize, --image-size and the order of "
            "--classes. To train a network first, give `run` its factory without weights."
        )


def _better_order(answers: Tensor, labels: Tensor, classes: int) -> Tensor | None:
    """Return the label of each output, if that order is clearly better than the data's own.

    Any order that is fitted to some images suits them, so it is found on one half and tested on the other.
    """
    first_half = torch.zeros(len(labels), dtype=torch.bool)
    first_half[labels.argsort(stable=True)[::2]] = True
    gained = lost = 0
    for fitting in (first_half, ~first_half):
        order = _best_order(answers[fitting], labels[fitting], classes)
        was_right = (answers == labels)[~fitting]
        is_right = (order[answers] == labels)[~fitting]
        gained += int((is_right & ~was_right).sum())
        lost += int((was_right & ~is_right).sum())
    return _best_order(answers, labels, classes) if gained - lost > 3 * math.sqrt(gained + lost) else None


def _best_order(answers: Tensor, labels: Tensor, classes: int) -> Tensor:
    used = torch.cat([answers, labels]).unique()
    confusion = 0.5 * torch.eye(len(used))  # a tie keeps the data's order
    cells = (torch.searchsorted(used, answers), torch.searchsorted(used, labels))
    confusion.index_put_(cells, torch.ones(len(labels)), accumulate=True)
    order = torch.arange(classes)
    order[used] = used[linear_sum_assignment(confusion.numpy(), maximize=True)[1]]
    return order


def affordable_images(start: StartingPoint) -> int:
    """Return how many images a check may use. It goes by FLOPs and not by time, so that every call decides alike."""
    calls = calls_of(start.model, start.data.image_shape)
    flops = max(1, 2 * sum(call.macs for layer in calls.values() for call in layer))
    return max(_FEWEST_IMAGES, min(_MOST_IMAGES, int(_FLOPS_FOR_A_SAMPLE / flops)))


def logits_for(model: nn.Module, split: Split) -> Tensor:
    """Return the logits for `split`, from small batches, since a user's network may be large."""
    with evaluating(model):
        return torch.cat([model(images.to(device_of(model))).float().cpu() for images, _ in split.batches(20)])


def _sample(data: ImageData, count: int) -> Split:
    """Return validation images with the classes taking turns, and training images if those are too few."""
    first = in_turns(data.validation.labels)[:count]
    rest = in_turns(data.train.labels)[: count - len(first)]
    images = torch.cat([data.validation.images[first], data.train.images[rest]])
    return Split(images, torch.cat([data.validation.labels[first], data.train.labels[rest]]))
