"""The network that teaches beside `baseline`, and how their answers are joined."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from course_utils._system.devices import seeded
from course_utils.data import ImageData
from course_utils.models.resnet import CIFAR10_MEAN, CIFAR10_STD, Normalize
from studies.head_start import pass_through, whiten

WIDTHS = (24, 64, 256, 256)


def wide_network(data: ImageData) -> nn.Module:
    """Shallow and wide, with the layout of airbench's (Jordan, 2024). That keeps a CPU's multipliers busy."""
    with seeded():
        normalize, stem = Normalize(CIFAR10_MEAN, CIFAR10_STD), nn.Conv2d(3, WIDTHS[0], 2)
        whiten(stem, normalize(data.train.head(2000).images / 255))
        stem.weight.requires_grad_(False)
        stages = [_stage(*widths) for widths in pairwise(WIDTHS)]
        head = nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(WIDTHS[-1], len(data.classes))
    return nn.Sequential(normalize, stem, nn.GELU(), *stages, *head)


def _stage(inputs: int, width: int) -> nn.Module:
    first, second = (nn.Conv2d(each, width, 3, padding=1, bias=False) for each in (inputs, width))
    for layer in (first, second):
        pass_through(layer)
    return nn.Sequential(
        first, nn.MaxPool2d(2), nn.BatchNorm2d(width), nn.GELU(), second, nn.BatchNorm2d(width), nn.GELU()
    )


class Ensemble(nn.ModuleList):
    """The mean of its members' logits."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([member(images) for member in self]).float().mean(dim=0)
