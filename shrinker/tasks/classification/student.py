"""The loss with which a classifier learns from its original. It needs no labels, and uses them if there are any.

The student matches the features before the last layer too, which tell it far more about an image than a few logits.
"""

from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shrinker import tuning
from shrinker.core.devices import device_of, seeded
from shrinker.core.modules import autocast, channels_last, evaluating, weighted_layers
from shrinker.passes.distillation import Student
from shrinker.tasks.classification.views import LABEL_COLUMNS, NO_LABEL, TrainingViews

_TINY = 1e-6
_PROBABILITY_SUM_TOLERANCE = 0.05
_LEAST_VARIANCE_FRACTION = 1e-9  # of the mean variance
_LEAST_VARIANCE = 1e-30


def kl_divergence(logits: Tensor, reference: Tensor, temperature: float = 1) -> Tensor:
    """Return the mean KL divergence of the softened probabilities from the reference's, times temperature²."""
    log_reference = F.log_softmax(reference.detach().float() / temperature, dim=-1)
    log_probabilities = F.log_softmax(logits.float() / temperature, dim=-1)
    return temperature**2 * (log_reference.exp() * (log_reference - log_probabilities)).sum(dim=-1).mean()


def logits_with_features(model: nn.Module, images: Tensor) -> Tensor:
    """Return each image's logits and then its features, on the CPU."""
    with evaluating(model), autocast(model):
        logits, features = _forward(model, channels_last(images, model))
    return torch.cat([logits, features], dim=1).cpu()


def pooled(features: Tensor, logits: Tensor) -> Tensor:
    """Return one vector of features for each image. If the features are not by image, return the logits."""
    if features.ndim > 3:
        features = features.flatten(2).mean(dim=2)  # over the pixels
    elif features.ndim == 3:
        features = features.mean(dim=1)  # over the tokens
    return features if len(features) == len(logits) else logits


def output_variances(outputs: Tensor) -> Tensor:
    """Return the variance of each output over the images, as the scale of its error.

    Probabilities get one scale for all, because that of a class that never occurs hardly varies.
    """
    variances = outputs.var(dim=0, correction=0)
    add_up_to_one = torch.allclose(outputs.sum(dim=1), torch.ones(()), atol=_PROBABILITY_SUM_TOLERANCE)
    are_probabilities = add_up_to_one and outputs.min() >= 0
    floor = variances.mean() * (1 if are_probabilities else _LEAST_VARIANCE_FRACTION)
    return variances.clamp(min=float(floor) + _LEAST_VARIANCE)


class ClassifierStudent(Student):
    """A network, with a linear map from its features to the principal components of the teacher's."""

    def __init__(self, model: nn.Module, views: TrainingViews, classes: int) -> None:
        super().__init__()
        self.model = model
        self.classes = classes
        self.has_labels = bool((views.targets[:, -LABEL_COLUMNS] != NO_LABEL).any())
        targets = views.tail(tuning.FEATURE_SAMPLE_VIEWS).targets
        features = targets[:, classes:-LABEL_COLUMNS]
        self.variances = nn.Buffer(output_variances(targets[:, :classes]))
        self.centre = nn.Buffer(features.mean(dim=0))
        with seeded():
            rank = min(tuning.MOST_FEATURES, *features.shape)
            _, singular_values, directions = torch.svd_lowrank(features - self.centre, rank)
            # Scaled so that the squares of an image's components add up to 1 on average.
            self.basis = nn.Buffer(directions * len(features) ** 0.5 / singular_values.norm().clamp(min=_TINY))
            self.projection = self._best_projection(views)
        self.to(device_of(model))

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the loss on a batch of `TrainingViews`."""
        logits, features = _forward(self.model, images)
        teacher_logits = targets[:, : self.classes]
        with torch.autocast(images.device.type, enabled=False):
            feature_loss = (self.projection(features) - self._components(targets)).square().sum(dim=1).mean()
        loss = kl_divergence(logits, teacher_logits, tuning.TEMPERATURE) + tuning.FEATURE_LOSS_WEIGHT * feature_loss
        if self.has_labels:
            return loss + tuning.LABEL_LOSS_WEIGHT * label_loss(logits, teacher_logits, targets[:, -LABEL_COLUMNS:])
        # Without labels the outputs themselves must stay close, and the softmax does not see a shift of them all.
        return loss + tuning.OUTPUT_LOSS_WEIGHT * ((logits - teacher_logits).square() / self.variances).mean()

    def _components(self, targets: Tensor) -> Tensor:
        """Return the principal components of the teacher's features."""
        return (targets[:, self.classes : -LABEL_COLUMNS] - self.centre) @ self.basis

    def _best_projection(self, views: TrainingViews) -> nn.Linear:
        """Return the map by ridge regression, so that it does not pull the network off course in the first steps."""
        count = max(tuning.TRAINING_BATCH, int(tuning.FITTING_VIEWS_FRACTION * len(views)))
        sample = views.tail(min(tuning.MOST_FITTING_VIEWS, count))
        batches = sample.image_batches(tuning.TRAINING_BATCH)
        outputs = torch.cat([logits_with_features(self.model, images) for images in batches])
        features = outputs[:, self.classes :]
        wanted = self._components(sample.targets)
        centred = features - features.mean(dim=0)
        moments = centred.T @ centred
        moments.diagonal().add_(tuning.FITTING_RIDGE * moments.diagonal().mean() + _TINY)
        projection = nn.Linear(features.shape[1], wanted.shape[1])
        projection.weight.data = torch.linalg.solve(moments, centred.T @ wanted).T.contiguous()
        projection.bias.data = wanted.mean(dim=0) - projection.weight.data @ features.mean(dim=0)
        return projection


def label_loss(logits: Tensor, teacher_logits: Tensor, label_columns: Tensor) -> Tensor:
    """Return the cross-entropy of the two blended labels.

    A label counts unless the teacher rules it out: a crop may lose the subject, and a mirrored 2 is no 2.
    """
    labels = label_columns[:, :2].long()
    blend = label_columns[:, 2]
    fractions = torch.stack([1 - blend, blend], dim=1)
    positions = labels.clamp(min=0)
    is_plausible = teacher_logits.softmax(dim=1).gather(1, positions) > tuning.LEAST_LABEL_PROBABILITY
    weights = fractions * (is_plausible & (labels != NO_LABEL))
    return -(weights * logits.log_softmax(dim=1).gather(1, positions)).sum(dim=1).mean()


def _forward(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits, and the pooled input of the last layer that ran."""
    last_input = None

    def note_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal last_input
        last_input = inputs[0] if inputs else last_input

    with ExitStack() as hooks:
        for layer in weighted_layers(model).values():
            hooks.enter_context(layer.register_forward_pre_hook(note_input))
        logits = model(images).float()
    return logits, pooled(logits if last_input is None else last_input.float(), logits)
