"""Measuring BatchNorm's statistics again, after the layers before it have changed."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from shrinker.core import CourseError
from shrinker.core.devices import device_of
from shrinker.core.hooks import watching
from shrinker.core.modules import autocast, channels_last, evaluating, sharing_tensors

# Given fewer, Model Optimizer skips recalibration with only a warning, and accuracy collapses.
CALIBRATION_BATCHES = 50


Loader = Iterable[Tensor | Sequence[Tensor]]


def recalibrate(model: nn.Module, batches: Sequence[Tensor]) -> nn.Module:
    """A copy whose BatchNorm means and variances are measured on `batches`. No weight changes."""
    batches = images_of(batches, at_most=None)
    model = copy.deepcopy(model)
    momenta = {layer: layer.momentum for layer in model.modules() if isinstance(layer, _BatchNorm)}
    with evaluating(model):
        for layer in momenta:
            layer.reset_running_stats()
            layer.momentum = None  # a plain average of all batches, not a moving one
            layer.train()
        for images in batches:
            model(images.to(device_of(model)))
    for layer, momentum in momenta.items():
        layer.momentum = momentum
    return model


def images_of(loader: Loader, at_most: int | None = CALIBRATION_BATCHES) -> list[Tensor]:
    """The first batches of a loader, without their labels."""
    all_images = (batch if isinstance(batch, Tensor) else batch[0] for batch in loader)
    batches = list(islice((images for images in all_images if len(images)), at_most))
    if not batches:
        raise CourseError("The calibration data is empty.\nPass at least one batch of training images.")
    if isinstance(loader, Tensor) or not batches[0].is_floating_point():
        raise CourseError(
            "The calibration data is not a list of batches of floats.\n"
            "Pass something like data.train.batches(32), or [images] with pixels in [0, 1]."
        )
    return batches


def recalibrated_logits(model: nn.Module, images: Tensor) -> Tensor:
    """With BatchNorm measured on `images` themselves, so that a cut is not blamed for statistics that are stale."""
    with evaluating(model), autocast(model):
        norms = {layer: layer.track_running_stats for layer in model.modules() if isinstance(layer, _BatchNorm)}
        for layer in norms:
            layer.training, layer.track_running_stats = True, False
        try:
            return model(channels_last(images, model)).float()
        finally:
            for layer, tracked in norms.items():
                layer.track_running_stats = tracked


def with_own_statistics(model: nn.Module, batches: Sequence[Tensor]) -> nn.Module:
    """A model with the same logits, whose BatchNorm holds the statistics of `batches`. It shares the other weights.

    Training normalises by the batch. Without this, its first step would already change a network that kept
    the statistics of other images, as a pretrained one does.
    """
    model = sharing_tensors(model).eval()
    norms: Mapping[str, _BatchNorm] = {
        name: layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm) and layer.affine
    }

    def moments(inputs: Tensor, _: Tensor) -> Tensor:
        return torch.stack(torch.var_mean(inputs.float(), dim=(0, *range(2, inputs.ndim))))

    with watching(norms, moments) as seen, evaluating(model), autocast(model):
        for images in batches if norms else ():
            model(channels_last(images, model))
    for name, norm in norms.items():
        if seen[name] and norm.running_mean is not None and norm.running_var is not None:
            variances, means = torch.stack(seen[name], dim=1)
            mean, variance = means.mean(dim=0), variances.mean(dim=0) + means.var(dim=0, correction=0)
            slope = norm.weight.data / (norm.running_var + norm.eps).sqrt()
            norm.bias.data = norm.bias.data + slope * (mean - norm.running_mean)
            norm.weight.data = slope * (variance + norm.eps).sqrt()
            norm.running_mean, norm.running_var = mean, variance
    return model
