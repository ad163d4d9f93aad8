"""Pruning criteria. Each scores a model's weights or channels on batches of (inputs, labels). High means keep."""

import copy
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from course_utils.measure import cross_entropy, weighted_layers
from shrinker.core import CourseError
from shrinker.core.devices import device_of
from shrinker.core.hooks import watching
from shrinker.core.memory_format import ChannelsLastGuard
from shrinker.core.modules import evaluating
from shrinker.layers.channel_groups import channel_groups
from shrinker.layers.low_bit import LowBit, refuse_rounded

__all__ = ["ablation", "activation", "hessian_diagonal", "magnitude", "obd", "random", "snip", "taylor"]

Batches = Iterable[tuple[Tensor, Tensor]]
Scores = dict[str, Tensor]
Criterion = Callable[[nn.Module, Batches], Scores]


def random(model: nn.Module, batches: Batches = ()) -> Scores:
    """Score weights at random, as a control. It draws from PyTorch's global generator."""
    return {name: torch.rand(weight.shape).to(weight.device) for name, weight in _weights(model).items()}


def magnitude(model: nn.Module, batches: Batches = ()) -> Scores:
    """Score weights by |w|. It needs no data."""
    return {name: weight.detach().abs() for name, weight in _weights(model).items()}


def taylor(model: nn.Module, batches: Batches) -> Scores:
    """Score weights by |w g|, the first-order estimate of the change in loss without w, averaged over the batches."""
    return _first_order(_differentiable_copy(model).eval(), batches)


def snip(model: nn.Module, batches: Batches) -> Scores:
    """Score weights by |w g| in training mode, for an untrained network (Lee et al., 2019)."""
    return _first_order(_differentiable_copy(model).train(), batches)


def _first_order(model: nn.Module, batches: Batches) -> Scores:
    """Return |w| times the mean of |g| over the batches."""
    weights = _weights(model)

    def absolute_gradients(inputs: Tensor, labels: Tensor) -> list[Tensor]:
        gradients = _gradients(cross_entropy(model(inputs), labels), weights)
        return [gradient.abs() for gradient in gradients.values()]

    means = _mean(weights, (absolute_gradients(inputs, labels) for inputs, labels in _on_device(model, batches)))
    return {name: weight.detach().abs() * means[name] for name, weight in weights.items()}


def obd(model: nn.Module, batches: Batches) -> Scores:
    """Score weights by h w² / 2, Optimal Brain Damage's estimate of the rise in loss (LeCun et al., 1989)."""
    curvature = hessian_diagonal(model, batches)
    return {name: curvature[name] * weight.detach() ** 2 / 2 for name, weight in _weights(model).items()}


def hessian_diagonal(model: nn.Module, batches: Batches, *, exact: bool = False) -> Scores:
    """Return the second derivative of the mean cross-entropy in each weight, by the Gauss-Newton formula.

    For ReLU networks that is the Hessian's diagonal itself. `exact` takes a backward pass for each image and
    class. Otherwise each image gets one, with random signs, which is right on average.
    """
    model = _differentiable_copy(model).eval()
    weights = _weights(model)

    def squared_gradients(image: Tensor) -> list[Tensor]:
        logits = model(image[None])[0]
        if logits.ndim != 1:
            raise CourseError("The Hessian's diagonal needs one prediction for each input.\nUse magnitude or taylor.")
        p = logits.detach().softmax(dim=0)
        # The loss's Hessian in the logits is diag(p) - p pᵀ, which is rootᵀ root.
        root = p.sqrt()[:, None] * (torch.eye(len(p), device=p.device) - p)
        if not exact:
            signs = 2.0 * torch.randint(2, (1, len(p))).to(p.device) - 1
            root = signs @ root
        passes = [_gradients(logits @ row, weights) for row in root]
        return [torch.stack([gradients[name] for gradients in passes]).square().sum(dim=0) for name in weights]

    images = [image for batch, _ in _on_device(model, batches) for image in batch]
    return _mean(weights, map(squared_gradients, images))


def activation(model: nn.Module, batches: Batches) -> Scores:
    """Score channels by their mean absolute activation, where it enters the next layer."""
    consumers = {name: model.get_submodule(group.consumers[-1]) for name, group in channel_groups(model).items()}
    batch_means: dict[str, list[Tensor]] = {name: [] for name in consumers}
    for images, _ in _on_device(model, batches):
        with watching(consumers, lambda x, _: x.abs()) as seen, evaluating(model):
            model(images)
        for name, (x,) in seen.items():
            channel_axis = -1 if isinstance(consumers[name], nn.Linear) else 1
            batch_means[name].append(x.movedim(channel_axis, 0).flatten(1).mean(dim=1))
    return {name: torch.stack(means).mean(dim=0) for name, means in batch_means.items()}


def ablation(model: nn.Module, batches: Batches) -> Scores:
    """Score channels by the mean squared change in the logits without them. Each takes a pass over the batches."""
    model = _differentiable_copy(model)
    inputs = [images for images, _ in _on_device(model, batches)]

    def logits() -> Tensor:
        return torch.cat([model(images) for images in inputs])

    def change_without(channel: int, consumers: list[Tensor]) -> Tensor:
        columns = [weight[:, channel].clone() for weight in consumers]
        for weight in consumers:
            weight[:, channel] = 0
        change = F.mse_loss(logits(), original_logits)
        for weight, column in zip(consumers, columns, strict=True):
            weight[:, channel] = column
        return change

    weights = _weights(model)
    groups = channel_groups(model)
    scores = {}
    with evaluating(model):
        original_logits = logits()
        for name, group in groups.items():
            consumers = [weights[layer] for layer in group.consumers]
            channels = range(consumers[0].shape[1])
            scores[name] = torch.stack([change_without(channel, consumers) for channel in channels])
    return scores


def _weights(model: nn.Module) -> Scores:
    return {name: layer.weight for name, layer in weighted_layers(model).items()}


def _differentiable_copy(model: nn.Module) -> nn.Module:
    """Return a copy whose weights all have gradients, so that the caller's model stays as it is."""
    if any(isinstance(layer, LowBit) for layer in model.modules()):  # its weight is made anew at each use
        refuse_rounded(model, "score")
    return copy.deepcopy(model).requires_grad_(True)


def _gradients(value: Tensor, weights: Scores) -> Scores:
    gradients = torch.autograd.grad(value, list(weights.values()), retain_graph=True, materialize_grads=True)
    return dict(zip(weights, gradients, strict=True))


def _on_device(model: nn.Module, batches: Batches) -> list[tuple[Tensor, Tensor]]:
    device = device_of(model)
    moved = [(images.to(device), labels.to(device)) for images, labels in batches]
    if not moved:
        raise CourseError("This criterion needs data, and got none.\nPass data.train.head(512).batches(32), say.")
    return moved


def _mean(weights: Scores, samples: Iterator[list[Tensor]]) -> Scores:
    """Return the mean of `samples`, each of which has a tensor for every weight."""
    means = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    with torch.enable_grad(), ChannelsLastGuard():  # `samples` is lazy, so the backward passes run here
        for count, sample in enumerate(samples, 1):
            for mean, value in zip(means.values(), sample, strict=True):
                mean.lerp_(value, 1 / count)
    return means
