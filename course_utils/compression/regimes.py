"""Pruning in one shot or in rounds, with retraining after each (Janusz et al., 2025)."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from numbers import Integral, Real

import numpy as np
from torch import Tensor, nn

from course_utils._system.settings import checked_seed
from course_utils.compression.criteria import Criterion, magnitude
from course_utils.compression.sparsity import (
    apply_masks,
    checked_sparsity,
    keep_pruned,
    per_channel,
    select,
    sparsity_of,
)
from course_utils.data.protocol import Data
from course_utils.measure import weighted_layers
from course_utils.recipes import Recipe
from course_utils.storage.training_state import Check
from course_utils.training import train
from shrinker.core import CourseError
from shrinker.core.devices import seeded

__all__ = ["REGIMES", "PruningResult", "prune", "schedule"]

REGIMES = ("one_shot", "constant", "geometric", "hybrid")
_LONG_ROUND = 3  # a long round has this many times the steps and the patience of a short one


def schedule(regime: str, sparsity: float, rounds: int = 5, first_share: float = 0.7) -> list[float]:
    """Return the sparsity after each round. A hybrid's first round removes the fraction `first_share` of the target."""
    sparsity = checked_sparsity(sparsity)
    if regime not in REGIMES:
        raise CourseError(f"There is no regime {regime!r}.\nChoose one of: {', '.join(REGIMES)}.")
    fewest = 2 if regime == "hybrid" else 1
    if not isinstance(rounds, Integral) or rounds < fewest:
        raise CourseError(f"{regime} pruning cannot have {rounds!r} rounds.\nGive a whole number from {fewest} up.")
    if not (isinstance(first_share, Real) and 0 < first_share < 1):
        raise CourseError(f"first_share={first_share!r} cannot be used.\nGive a fraction between 0 and 1, such as 0.7.")
    if regime == "one_shot":
        return [sparsity]
    if regime == "constant":
        return [sparsity * done / rounds for done in range(1, rounds)] + [sparsity]
    first = [first_share * sparsity] if regime == "hybrid" else []
    density = 1 - sum(first)
    rounds_left = rounds - len(first)
    kept_per_round = ((1 - sparsity) / density) ** (1 / rounds_left)
    return first + [1 - density * kept_per_round**done for done in range(1, rounds_left)] + [sparsity]


@dataclass(frozen=True)
class Round:
    """One round's sparsity, and the checks of its retraining. Their steps count from the round's start."""

    sparsity: float
    history: tuple[Check, ...]


@dataclass(frozen=True)
class PruningResult:
    """The masked model at the last round's best check. The costs count every step, also those after a best."""

    model: nn.Module = field(repr=False)
    masks: dict[str, Tensor] = field(repr=False)
    rounds: tuple[Round, ...] = field(repr=False)
    sparsity: float
    validation_accuracy: float
    steps: int
    images_seen: int
    seconds: float


def prune(
    model: nn.Module,
    data: Data,
    sparsity: float,
    recipe: Recipe,
    *,
    regime: str = "geometric",
    rounds: int = 5,
    first_share: float = 0.7,
    criterion: Criterion = magnitude,
    unit: str = "weights",
    scope: str = "global",
    skip: Collection[str] = (),
    score_images: int = 1024,
    seed: int = 0,
) -> PruningResult:
    """Mask the fraction `sparsity` of a copy's "weights" or "channels", and retrain it. Layers in `skip` stay whole.

    `recipe.epochs` caps the retraining of all rounds together. The last round is long, and so is a hybrid's first.
    With `recipe.patience`, a round may stop early and leave its steps to the later ones. Short rounds have a third
    of that patience. `criterion` scores the model anew in each round, on `score_images` training images
    or windows of text.
    """
    started = time.perf_counter()
    seed = checked_seed(seed)
    targets = schedule(regime, sparsity, rounds, first_share)
    if unit not in ("weights", "channels"):
        raise CourseError(f'There is no unit {unit!r}.\nChoose "weights" or "channels".')
    skip = {skip} if isinstance(skip, str) else set(skip)
    if unknown := sorted(skip - set(weighted_layers(model))):
        raise CourseError(f"There is no layer {unknown[0]!r} to skip.\nName some of measure.weighted_layers(model).")
    lengths = [1] * (len(targets) - 1) + [_LONG_ROUND]
    if regime == "hybrid":
        lengths[0] = _LONG_ROUND
    steps_per_epoch = math.ceil(len(data.train) / recipe.batch_size)
    max_steps = recipe.steps(len(data.train))
    if max_steps < len(targets):
        raise CourseError(
            f"{recipe.epochs:g} epochs are {max_steps} steps, too few for {len(targets)} rounds.\n"
            "Give the recipe more epochs, or use fewer rounds."
        )
    batches = list(data.train.head(score_images).batches(data.train.gradient_batch))

    masks: dict[str, Tensor] | None = None
    done: list[Round] = []
    steps = images_seen = 0
    for index, target in enumerate(targets):
        round_seed = int(np.random.SeedSequence([seed, index]).generate_state(1)[0])
        with seeded(round_seed):
            scores = _in_units(model, criterion(model, batches), unit)
        scores = {name: layer_scores for name, layer_scores in scores.items() if name not in skip}
        if masks is None and len(targets) > 1:
            select(scores, sparsity, scope=scope)  # an impossible target is refused before any training
        masks = select(scores, target, scope=scope, previous=masks)
        del scores  # as large as the model
        round_steps = max(1, (max_steps - steps) * lengths[index] // sum(lengths[index:]))
        patience = recipe.patience and max(1, recipe.patience * lengths[index] // _LONG_ROUND)
        this_round = replace(recipe, epochs=round_steps / steps_per_epoch, patience=patience)
        zero_pruned = keep_pruned(model, masks)
        model = apply_masks(model, masks)
        label = f"{regime}, {target:.0%} sparse"
        result = train(model, data, this_round, seed=round_seed, after_step=zero_pruned, label=label)
        model = result.model
        steps += result.history[-1].step
        images_seen += result.images_seen
        done.append(Round(sparsity_of(masks), result.history))
        accuracy = result.best.validation_accuracy
        del result  # or it would keep this round's model in memory during the next
    assert masks is not None
    seconds = time.perf_counter() - started
    return PruningResult(model, masks, tuple(done), done[-1].sparsity, accuracy, steps, images_seen, seconds)


def _in_units(model: nn.Module, scores: dict[str, Tensor], unit: str) -> dict[str, Tensor]:
    """Return a criterion's scores for the `unit` that is pruned: weights' scores are averaged for channels."""
    scores_channels = all(layer_scores.ndim == 1 for layer_scores in scores.values())
    if scores and scores_channels and unit == "weights":
        raise CourseError('This criterion scores channels, not single weights.\nPass unit="channels", or use another.')
    return per_channel(model, scores) if unit == "channels" and not scores_channels else scores
