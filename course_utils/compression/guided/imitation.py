"""Distillation that needs no labels, on altered and mixed views of the images, with the teacher's outputs kept.

The teacher answers each view once, so a large teacher does not slow every step. Both networks see the very same
view (Beyer et al., 2022), and the student matches the features before the last layer too, which tell it far more
about each image than a few logits do. Labels count too, where there are any. Rare classes are shown more often.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from course_utils._system.devices import seeded
from course_utils._system.hooks import watching
from course_utils.compression.distillation import distillation_loss
from course_utils.compression.guided.statistics import TEMPERATURE, channels_last, quickly
from course_utils.data.class_balance import with_rare_classes_repeated
from course_utils.data.splits import Split
from course_utils.measure import evaluating, weighted_layers
from course_utils.recipes import Recipe
from course_utils.training import AfterStep, train

Teacher = Callable[[Tensor], Tensor]
"""From images to what `outputs` gives."""

_BATCH = 32
_AS_IT_IS = torch.tensor([0.0, 0.0, 1.0, 1.0])
_MOST_FEATURES, _FITTING_VIEWS = 256, 384
_FEATURE_WEIGHT, _LABEL_WEIGHT, _OUTPUT_WEIGHT = 4, 2, 8


@dataclass(frozen=True, eq=False)
class Views:
    """Training examples that are drawn from `images` when they are needed."""

    images: Tensor = field(repr=False)
    sources: Tensor = field(repr=False)
    """The two images of each view."""
    frames: Tensor = field(repr=False)
    """For each of the two: its shift down and right, and its stretch down and right. A negative stretch mirrors."""
    blend: Tensor = field(repr=False)
    """The second image's share."""
    targets: Tensor = field(repr=False)
    """The teacher's logits and features, then the two images' labels (or -1) and the blend."""
    layout: ClassVar = torch.channels_last
    gradient_batch: ClassVar = _BATCH

    def __len__(self) -> int:
        return len(self.sources)

    def head(self, count: int | None) -> "Views":
        return Views(self.images, *(each[:count] for each in self.rows()))

    def tail(self, count: int) -> "Views":
        return Views(self.images, *(each[-count:] for each in self.rows()))

    def rows(self) -> tuple[Tensor, ...]:
        return self.sources, self.frames, self.blend, self.targets

    def pixels(self, chosen: Tensor) -> Tensor:
        first, second = (_framed(self.images, self.sources[chosen, at], self.frames[chosen, at]) for at in (0, 1))
        return first.lerp_(second, self.blend[chosen].view(-1, 1, 1, 1))

    def batches(self, batch_size: int = _BATCH) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self.pixels(chosen), self.targets[chosen]) for chosen in torch.arange(len(self)).split(batch_size))

    def training_batch(self, chosen: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
        return self.pixels(chosen), self.targets[chosen]

    def score(self, logits: Iterable[Tensor]) -> float:
        """The percentage of views on which the student gives the teacher's answer."""
        answers = torch.cat([batch.float().cpu() for batch in logits])
        return 100 * float((answers.argmax(1) == self.targets[:, : answers.shape[1]].argmax(1)).float().mean())


def _framed(images: Tensor, sources: Tensor, frames: Tensor) -> Tensor:
    """Whole pixels are picked, so nothing is blurred. What lies outside the image is its mirror image."""
    picked = images[sources]
    for axis in (0, 1):
        side = images.shape[2 + axis]
        centred = torch.arange(side, device=images.device) - (side - 1) / 2
        places = (centred * frames[:, 2 + axis, None] + frames[:, axis, None] * side + (side - 1) / 2).round().abs()
        places = (side - 1 - (side - 1 - places).abs()).long()
        picked = torch.stack([image.index_select(1 + axis, each) for image, each in zip(picked, places, strict=True)])
    return picked.contiguous(memory_format=torch.channels_last) / 255


def with_more_views(
    views: Views | None, teacher: Teacher, split: Split, labelled: bool, numbers: range, seed: int, flip: bool = True
) -> Views:
    """The lowest `numbers` are the images as they are. Of the later views, half are mixed with a second image."""
    count, images, first = len(numbers), split.images, torch.tensor(numbers)
    order = with_rare_classes_repeated(split.labels)
    with seeded(hash((seed, numbers.start)) % 2**31):
        sources = order[torch.stack([first % len(order), torch.randint(len(order), (count,))], dim=1)]
        zoom = 0.3 * (min(images.shape[2:]) >= 64)  # picking pixels would make a small image jagged
        stretch = 1 - zoom * (torch.rand(count, 2, 1) - 0.2 * torch.rand(count, 2, 2))
        if flip:
            stretch[..., 1] *= torch.randint(2, (count, 2)) * 2 - 1
        frames = torch.cat([(torch.rand(count, 2, 2) - 0.5) / 4, stretch], dim=2)
        blend = torch.rand(count) / 2 * (torch.rand(count) < 0.5)
    frames[first < len(images)], blend[first < len(images)] = _AS_IT_IS, 0
    new = Views(images, sources, frames, blend, torch.empty(count, 0))
    targets = torch.cat([teacher(pixels) for pixels, _ in new.batches(2 * _BATCH)])
    labels = split.labels[sources] if labelled else torch.full_like(sources, -1)
    new = replace(new, targets=torch.cat([targets, labels, blend[:, None]], dim=1))
    return Views(images, *map(torch.cat, zip(views.rows(), new.rows(), strict=True))) if views else new


def outputs(model: nn.Module, images: Tensor) -> Tensor:
    """Each image's logits, then its features."""
    with evaluating(model), quickly(model):
        return torch.cat(_logits_and_features(model, channels_last(images, model)), dim=1).cpu()


def _logits_and_features(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """The features are the input of the last layer that runs."""
    inputs: list[Tensor] = []
    layers = weighted_layers(model)
    with watching(layers, lambda given, _: inputs.__setitem__(slice(None), [given])):
        logits = model(images).float()
    return logits, pooled(inputs[0].float() if inputs else logits, logits)


def pooled(features: Tensor, logits: Tensor) -> Tensor:
    """One vector for each image. Where the features are not by image, the logits stand in."""
    if features.ndim > 2:
        features = features.flatten(2).mean(dim=2) if features.ndim > 3 else features.mean(dim=1)
    return features if len(features) == len(logits) else logits


def output_variances(outputs: Tensor) -> Tensor:
    """Return the variance of each output over the images, as the scale of its error.

    Probabilities get one scale for all, because that of a class that never occurs hardly varies.
    """
    variances = outputs.var(dim=0, correction=0)
    are_probabilities = outputs.min() >= 0 and torch.allclose(outputs.sum(dim=1), torch.ones(()), atol=0.05)
    floor = variances.mean() * (1 if are_probabilities else 1e-9)
    return variances.clamp(min=float(floor) + 1e-30)


class _Student(nn.Module):
    """`model`, with a linear map from its features to the teacher's principal components. That starts at its best."""

    def __init__(self, model: nn.Module, views: Views) -> None:
        super().__init__()
        self.model, sample = model, views.tail(min(_FITTING_VIEWS, max(_BATCH, len(views) // 10)))
        with evaluating(model):
            self.classes = model(channels_last(sample.pixels(torch.arange(1)), model)).shape[1]
        theirs = views.tail(4096).targets[:, self.classes : -3]
        self.centre = nn.Buffer(theirs.mean(dim=0))
        self.variances = nn.Buffer(output_variances(views.tail(4096).targets[:, : self.classes]))
        self.has_labels = bool((views.targets[:, -3] >= 0).any())
        with seeded():
            _, values, directions = torch.svd_lowrank(theirs - self.centre, min(_MOST_FEATURES, *theirs.shape))
            self.basis = nn.Buffer(directions * len(theirs) ** 0.5 / values.norm().clamp(min=1e-6))
            ours = torch.cat([outputs(model, pixels) for pixels, _ in sample.batches()])[:, self.classes :]
            self.projection = nn.Linear(ours.shape[1], len(values))
        centred, wanted = ours - ours.mean(dim=0), self.components(sample.targets)
        moments = centred.T @ centred
        moments.diagonal().add_(0.1 * moments.diagonal().mean() + 1e-6)
        self.projection.weight.data = torch.linalg.solve(moments, centred.T @ wanted).T.contiguous()
        self.projection.bias.data = wanted.mean(dim=0) - self.projection.weight.data @ ours.mean(dim=0)

    def components(self, targets: Tensor) -> Tensor:
        """Scaled so that their squares add up to 1 on average."""
        return (targets[:, self.classes : -3] - self.centre) @ self.basis

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images)
        return logits

    def loss(self, images: Tensor, targets: Tensor) -> Tensor:
        logits, features = _logits_and_features(self.model, images)
        with torch.autocast(images.device.type, enabled=False):
            matching = (self.projection(features) - self.components(targets)).square().sum(dim=1).mean()
        theirs = targets[:, : self.classes]
        loss = distillation_loss(logits, theirs, TEMPERATURE) + _FEATURE_WEIGHT * matching
        if self.has_labels:
            return loss + _LABEL_WEIGHT * _label_loss(logits, theirs, targets[:, -3:])
        # Without labels the outputs themselves must stay close, and the softmax does not see a shift of them all.
        return loss + _OUTPUT_WEIGHT * ((logits - theirs).square() / self.variances).mean()


def _label_loss(logits: Tensor, teacher_logits: Tensor, truth: Tensor) -> Tensor:
    """A label counts unless the teacher rules it out: a crop may lose the subject, and a mirrored 2 is no 2."""
    labels, shares = truth[:, :2].long(), torch.stack([1 - truth[:, 2], truth[:, 2]], dim=1)
    places = labels.clamp(min=0)
    counts = (labels >= 0) & (teacher_logits.softmax(dim=1).gather(1, places) > 0.01)
    return -(counts * shares * logits.log_softmax(dim=1).gather(1, places)).sum(dim=1).mean()


@dataclass(frozen=True)
class _Course:
    train: Views
    validation: Views
    name: str = "views"
    classes: tuple[str, ...] = ()


def imitate(
    model: nn.Module, views: Views, recipe: Recipe, seed: int, after_step: AfterStep | None = None
) -> nn.Module:
    """A copy of `model`, trained to give the teacher's outputs. It is the last state: no validation image picks it."""
    student = _Student(model, views).requires_grad_(True)
    recipe = replace(recipe, check_every=recipe.epochs + 1)
    data = _Course(views, views.head(2))
    loss: Any = _Student.loss
    result = train(student, data, recipe, seed=seed, loss=loss, after_step=after_step, label="distilling")
    return result.model.get_submodule("model")
