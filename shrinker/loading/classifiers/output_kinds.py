"""Telling from a model's outputs that it is no classifier. Without labels, nothing else would show it."""

import torch
from torch import Tensor

from shrinker.core import CourseError
from shrinker.loading.images.loaders import ONLY_CLASSIFIERS

_TOLERANCE = 1e-3
_FEWEST_FEATURES = 16
"""An embedding has at least this many."""
_LEAST_CONFIDENCE = 0.2
"""A trained classifier gives its top class more than this probability, on average, on images that it is made for."""


def require_class_scores(outputs: Tensor, source: str, has_class_names: bool) -> None:
    """Refuse `outputs` (images x numbers) if the largest number of an image does not stand for its class.

    Some quantities look just like logits. So the search also requires the outputs themselves to stay close.
    """
    kind = None if has_class_names else _other_kind(outputs)
    if kind:
        raise CourseError(
            f"The {outputs.shape[1]:,} outputs of {source} {kind}.\n"
            f"{ONLY_CLASSIFIERS} If yours is one, give labelled images, or name its classes with --classes."
        )
    if len(outputs.argmax(dim=1).unique()) == 1:
        raise CourseError(
            f"The same output of {source} is the largest for all of {len(outputs):,} images. Its outputs may be "
            "quantities, as in regression, and then the largest one says nothing about their error.\n"
            f"{ONLY_CLASSIFIERS} If yours is one, give images of all its classes, and check its weights and "
            "--normalize."
        )


def _other_kind(outputs: Tensor) -> str | None:
    """Describe what the outputs are, if they are neither logits nor the probabilities of exclusive classes."""
    ones = torch.ones(len(outputs))
    are_never_negative = bool(outputs.min() >= 0)
    if are_never_negative and torch.allclose(outputs.sum(dim=1), ones, atol=_TOLERANCE):
        return None
    if torch.allclose(outputs.norm(dim=1), ones, atol=_TOLERANCE):
        return "have the length 1, so they are an embedding"
    if are_never_negative and outputs.max() <= 1:
        return "lie between 0 and 1 and do not add up to 1, as in multi-label classification or regression"
    if are_never_negative:
        return "are never negative, so they look like an embedding or like quantities, as in regression"
    confidence = outputs.softmax(dim=1).amax(dim=1).mean()
    if outputs.shape[1] >= _FEWEST_FEATURES and confidence < _LEAST_CONFIDENCE:
        return "single out no class, so they look like an embedding, from a network without its classifier head"
    return None
