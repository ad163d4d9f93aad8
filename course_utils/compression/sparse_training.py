"""Training a network that is sparse from the start, or that becomes sparse on the way."""

import copy
import math
from dataclasses import replace

from torch import nn

from course_utils.compression.criteria import magnitude
from course_utils.compression.sparsity import ByLayer, apply_masks, keep_pruned, select
from course_utils.recipes import Recipe
from course_utils.training import TrainingResult, train
from shrinker.core import CourseError
from shrinker.loading.images.splits import ImageData

__all__ = ["cubic_sparsity", "prune_gradually", "train_masked", "train_with_snapshot"]


def train_masked(model: nn.Module, masks: ByLayer, data: ImageData, recipe: Recipe, *, seed: int = 0) -> TrainingResult:
    """Train only the weights that `masks` keep."""
    return train(apply_masks(model, masks), data, recipe, seed=seed, after_step=keep_pruned(model, masks))


def cubic_sparsity(progress: float, target: float, start: float = 0.1, end: float = 0.7) -> float:
    """Return the sparsity at the fraction `progress` of training, by Zhu and Gupta's (2017) cubic schedule."""
    if not 0 <= start < end <= 1:
        raise CourseError(f"Pruning cannot start at {start} and end at {end}.\nGive 0 <= start < end <= 1.")
    done = min(1, max(0, (progress - start) / (end - start)))
    return target * (1 - (1 - done) ** 3)


def prune_gradually(
    model: nn.Module, data: ImageData, sparsity: float, recipe: Recipe, *, cuts: int = 50, seed: int = 0
) -> TrainingResult:
    """Train a copy of `model`, and prune it by magnitude to `cubic_sparsity` at `cuts` evenly spaced steps.

    Only the last step is checked, because the best check could otherwise be an earlier, denser network.
    """
    select(magnitude(model), sparsity)  # an impossible target is refused before any training
    if cuts < 1:
        raise CourseError(f"Pruning cannot have {cuts} cuts.\nAsk for at least one.")
    total_steps = recipe.steps(len(data.train))
    cut_steps = {math.ceil(total_steps * cut / cuts) for cut in range(1, cuts + 1)}
    masks = select(magnitude(model), 0)
    zero_pruned = keep_pruned(model, masks)

    def after_step(model: nn.Module, step: int) -> None:
        nonlocal masks, zero_pruned
        if step in cut_steps:
            masks = select(magnitude(model), cubic_sparsity(step / total_steps, sparsity), previous=masks)
            zero_pruned = keep_pruned(model, masks)
        zero_pruned(model, step)

    return train(model, data, replace(recipe, check_every=recipe.epochs), seed=seed, after_step=after_step)


def train_with_snapshot(
    model: nn.Module, data: ImageData, recipe: Recipe, *, seed: int = 0
) -> tuple[TrainingResult, nn.Module, Recipe]:
    """Train as usual. Also returns the network as it was when the warm-up ended, and the recipe from there on."""
    warmup_steps = round(recipe.warmup * recipe.steps(len(data.train)))
    early = copy.deepcopy(model)

    def after_step(model: nn.Module, step: int) -> None:
        if step == warmup_steps:
            early.load_state_dict(model.state_dict())

    result = train(model, data, recipe, seed=seed, after_step=after_step)
    return result, early, replace(recipe, epochs=recipe.epochs * (1 - recipe.warmup), warmup=0)
