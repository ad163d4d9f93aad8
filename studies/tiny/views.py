"""Augmented copies of the training images, made once, so that a teacher has to answer each only once."""

import torch
from torch import Tensor
from torch.nn import functional as F

from course_utils.data import ImageData
from shrinker.core.devices import seeded
from shrinker.loading.images.augmentation import augment
from shrinker.loading.images.splits import Split


def labelled_views(data: ImageData, copies: int) -> Split:
    """Return `copies` augmented views of every training image, with class probabilities as labels.

    The first half are shifted, mirrored and colour-jittered. The second half each mix two such images, and their labels
    are mixed in the same proportion.
    """
    images = data.train.images / 255
    labels = F.one_hot(data.train.labels, len(data.classes)).float()
    pixels = torch.empty(copies, *images.shape, dtype=torch.uint8)
    targets = labels.repeat(copies, 1, 1)
    with seeded():
        for copy in range(copies):
            views = _relit(augment(images, shift=3))
            if copy >= copies // 2:
                weights = _blend(views) if copy % 2 else _patch(views)
                other = torch.randperm(len(views))
                views.lerp_(views[other], weights)
                targets[copy].lerp_(labels[other], weights.mean(dim=(1, 2, 3))[:, None])
            pixels[copy] = views.mul_(255).round_()
    return Split(pixels.flatten(0, 1), targets.flatten(0, 1))


def _relit(images: Tensor) -> Tensor:
    """Apply random brightness, contrast and saturation, in place."""
    brightness, contrast, saturation = 0.8 + 0.4 * torch.rand(3, len(images), 1, 1, 1)
    images.lerp_(images.mean(dim=1, keepdim=True), 1 - saturation)
    return images.lerp_(images.mean(dim=(1, 2, 3), keepdim=True), 1 - contrast).mul_(brightness).clamp_(0, 1)


def _blend(images: Tensor) -> Tensor:
    """Return the other image's weight for mixup (Zhang et al., 2018): up to a half, everywhere."""
    return torch.rand(len(images), 1, 1, 1) / 2


def _patch(images: Tensor) -> Tensor:
    """Return the other image's weight for CutMix (Yun et al., 2019): 1 in a square, which may cross the edge."""
    count, _, _, side = images.shape
    area, *centres = torch.rand(3, count, 1)
    places = (torch.arange(side) + 0.5) / side
    rows, columns = ((places - centre).abs() < area.sqrt() / 2 for centre in centres)
    return (rows[:, None, :, None] & columns[:, None, None, :]).float()
