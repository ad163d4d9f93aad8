"""The network that teaches beside `baseline`, and how their answers are joined."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from course_utils.data import ImageData
from course_utils.models.resnet import CIFAR10_MEAN, CIFAR10_STD
from shrinker.core.devices import seeded
from shrinker.layers.normalize import Normalize

WIDTHS = (24, 64, 256, 256)


def wide_network(data: ImageData) -> nn.Module:
    """Return a shallow, wide network, which a CPU runs efficiently.

    The layout and the initialisation are airbench's (Jordan, 2024).
    """
    with seeded():
        normalize = Normalize(CIFAR10_MEAN, CIFAR10_STD)
        stem = nn.Conv2d(3, WIDTHS[0], 2)
        whiten(stem, normalize(data.train.head(2000).images / 255))
        stem.weight.requires_grad_(False)
        stages = [_stage(*widths) for widths in pairwise(WIDTHS)]
        head = nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(WIDTHS[-1], len(data.classes))
    return nn.Sequential(normalize, stem, nn.GELU(), *stages, *head)


def _stage(inputs: int, width: int) -> nn.Module:
    first = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
    second = nn.Conv2d(width, width, 3, padding=1, bias=False)
    for layer in (first, second):
        pass_through(layer)
    return nn.Sequential(
        first, nn.MaxPool2d(2), nn.BatchNorm2d(width), nn.GELU(), second, nn.BatchNorm2d(width), nn.GELU()
    )


@torch.no_grad()
def whiten(layer: nn.Conv2d, inputs: Tensor) -> None:
    """Set the filters to the principal components of the patches of `inputs`, each scaled to a variance of 1.

    Each comes with both signs, so that the activation function loses nothing.
    """
    patches = F.unfold(inputs, layer.kernel_size).transpose(0, 1).flatten(1)
    variances, components = torch.linalg.eigh(patches.cov())
    filters = (components / (variances + 5e-4).sqrt()).T[-layer.out_channels // 2 :]
    layer.weight.copy_(torch.cat([filters, -filters]).view_as(layer.weight))


@torch.no_grad()
def pass_through(layer: nn.Conv2d) -> None:
    """Initialise the layer's first filters to copy one input channel each."""
    nn.init.dirac_(layer.weight[: layer.in_channels])


class Ensemble(nn.ModuleList):
    """The mean of its members' logits."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([member(images) for member in self]).float().mean(dim=0)
