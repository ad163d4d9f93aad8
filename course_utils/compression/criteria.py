"""Ways to score what a network needs. Each takes a model and batches of (inputs, labels). A high score means keep."""

import copy
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from course_utils.compression.channels import channel_groups
from course_utils.measure import cross_entropy, weighted_layers
from shrinker.core import CourseError
from shrinker.core.devices import device_of, views_may_copy
from shrinker.core.hooks import watching
from shrinker.core.modules import evaluating
from shrinker.layers.low_bit import LowBit, refuse_rounded

__all__ = ["ablation", "activation", "hessian_diagonal", "magnitude", "obd", "random", "snip", "taylor"]

Batches = Iterable[tuple[Tensor, Tensor]]
Scores = dict[str, Tensor]
Criterion = Callable[[nn.Module, Batches], Scores]


def random(model: nn.Module, batches: Batches = ()) -> Scores:
    """The control. It draws from PyTorch's global generator."""
    return {name: torch.rand(weight.shape).to(weight.device) for name, weight in _weights(model).items()}


def magnitude(model: nn.Module, batches: Batches = ()) -> Scores:
    """|w|. It needs no data."""
    return {name: weight.detach().abs() for name, weight in _weights(model).items()}


def taylor(model: nn.Module, batches: Batches) -> Scores:
    """|w g|, the first-order estimate of how much the loss changes without w, averaged over the batches."""
    return _first_order(_own_copy(model).eval(), batches)


def snip(model: nn.Module, batches: Batches) -> Scores:
    """|w g| in training mode, for a network whose BatchNorm has no statistics yet (Lee et al., 2019)."""
    return _first_order(_own_copy(model).train(), batches)


def _first_order(model: nn.Module, batches: Batches) -> Scores:
    weights = _weights(model)
    gradients = (_gradients(cross_entropy(model(x), y), weights).values() for x, y in _on_device(model, batches))
    sizes = _mean(weights, ([gradient.abs() for gradient in each] for each in gradients))
    return {name: weight.detach().abs() * sizes[name] for name, weight in weights.items()}


def obd(model: nn.Module, batches: Batches) -> Scores:
    """h w² / 2: Optimal Brain Damage's second-order estimate of the rise in loss (LeCun, Denker and Solla, 1989)."""
    curvature = hessian_diagonal(model, batches)
    return {name: curvature[name] * weight.detach() ** 2 / 2 for name, weight in _weights(model).items()}


def hessian_diagonal(model: nn.Module, batches: Batches, *, exact: bool = False) -> Scores:
    """The second derivative of the mean cross-entropy in each weight, by the Gauss-Newton formula.

    For ReLU networks that is the Hessian's diagonal itself. `exact` takes a backward pass for each image and
    class. Otherwise each image gets one, with random signs, which is right on average.
    """
    model = _own_copy(model).eval()
    weights = _weights(model)

    def squared_gradients(image: Tensor) -> list[Tensor]:
        logits = model(image[None])[0]
        if logits.ndim != 1:
            raise CourseError("The Hessian's diagonal needs one prediction for each input.\nUse magnitude or taylor.")
        p = logits.detach().softmax(dim=0)
        # The loss's Hessian in the logits is diag(p) - p pᵀ, which is rootᵀ root.
        root = p.sqrt()[:, None] * (torch.eye(len(p), device=p.device) - p)
        directions = root if exact else (2.0 * torch.randint(2, (1, len(p))).to(p.device) - 1) @ root
        passes = [_gradients(logits @ direction, weights) for direction in directions]
        return [torch.stack([each[name] for each in passes]).square().sum(dim=0) for name in weights]

    return _mean(weights, (squared_gradients(image) for images, _ in _on_device(model, batches) for image in images))


def activation(model: nn.Module, batches: Batches) -> Scores:
    """For channels: the mean size of what each one hands to the next layer."""
    readers = {name: model.get_submodule(group.readers[-1]) for name, group in channel_groups(model).items()}
    sizes: dict[str, list[Tensor]] = {name: [] for name in readers}
    for images, _ in _on_device(model, batches):
        with watching(readers, lambda x, _: x.abs()) as seen, evaluating(model):
            model(images)
        for name, (x,) in seen.items():
            sizes[name].append(x.movedim(-1 if isinstance(readers[name], nn.Linear) else 1, 0).flatten(1).mean(dim=1))
    return {name: torch.stack(each).mean(dim=0) for name, each in sizes.items()}


def ablation(model: nn.Module, batches: Batches) -> Scores:
    """For channels: the mean squared change in the logits without each one. It takes a pass apiece."""
    model = _own_copy(model)
    images = [images for images, _ in _on_device(model, batches)]

    def logits() -> Tensor:
        return torch.cat([model(each) for each in images])

    def damage(readers: list[Tensor], channel: int) -> Tensor:
        columns = [weight[:, channel].clone() for weight in readers]
        for weight in readers:
            weight[:, channel] = 0
        moved = F.mse_loss(logits(), before)
        for weight, column in zip(readers, columns, strict=True):
            weight[:, channel] = column
        return moved

    weights = _weights(model)
    readers = {name: [weights[each] for each in group.readers] for name, group in channel_groups(model).items()}
    with evaluating(model):
        before = logits()
        return {name: torch.stack([damage(each, c) for c in range(each[0].shape[1])]) for name, each in readers.items()}


def _weights(model: nn.Module) -> Scores:
    return {name: layer.weight for name, layer in weighted_layers(model).items()}


def _own_copy(model: nn.Module) -> nn.Module:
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
    """The mean of `samples`, each of which has a tensor for every weight."""
    means = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    with torch.enable_grad(), views_may_copy():  # the samples are computed only now
        for count, sample in enumerate(samples, 1):
            for mean, value in zip(means.values(), sample, strict=True):
                mean.lerp_(value, 1 / count)
    return means
