"""A small network with no shortcuts: a student that shares nothing with its teacher's design."""

from collections.abc import Sequence

from torch import nn

from course_utils.models.resnet import CIFAR10_MEAN, CIFAR10_STD
from shrinker.core.devices import seeded
from shrinker.layers.normalize import Normalize


def plain_cnn(widths: Sequence[int] = (16, 32, 64, 64), *, classes: int = 10, seed: int = 0) -> nn.Sequential:
    """Build a CNN with one 3x3 convolution for each width. The image is halved before each one that widens."""
    layers: list[nn.Module] = [Normalize(CIFAR10_MEAN, CIFAR10_STD)]
    with seeded(seed):
        for index, (in_width, width) in enumerate(zip([3, *widths], widths, strict=False)):
            if index and width > in_width:
                layers.append(nn.MaxPool2d(2))
            layers += [
                nn.Conv2d(in_width, width, 3, padding=1, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
            ]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes))
