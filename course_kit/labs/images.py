"""What the labs on ResNet20 share: their trials, and small networks for their checks."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from course_kit.labs.lab import Trial
from course_utils._system.settings import CIFAR10, data_source
from course_utils.data import ImageData, load_data
from course_utils.lesson.start import Lesson
from course_utils.models.resnet import ResidualBlock, ResNet
from course_utils.profiles import PROFILES
from course_utils.storage.checkpoints import load_checkpoint

Module = TypeVar("Module", bound=nn.Module)
_NOTEBOOK_IMAGES = PROFILES["quick"].scan_images


def notebook_trial(lesson: Lesson, checkpoint: str = "baseline") -> Trial:
    """Return a trial on the lesson's own data."""
    return _trial(checkpoint, lesson.data, slice(_NOTEBOOK_IMAGES), lesson.seed, lesson.profile.name != "smoke")


def grading_trial(seed: int, checkpoint: str = "baseline") -> Trial:
    """Return a trial on the validation images after those that a notebook loads."""
    source = data_source()
    if source == "shapes":
        return _trial(
            checkpoint, load_data(source, images=PROFILES["smoke"].images), slice(None), seed, is_full_size=False
        )
    return _trial(checkpoint, load_data(source), slice(_NOTEBOOK_IMAGES, None), seed, is_full_size=True)


def _trial(checkpoint: str, data: ImageData, part: slice, seed: int, is_full_size: bool) -> Trial:
    held_out = type(data.validation)(data.validation.images[part], data.validation.labels[part])
    model = load_checkpoint(checkpoint, data.name).model.cpu()
    return Trial(model, data.train, held_out, seed, is_full=is_full_size and data.name == CIFAR10)


def training_images(trial: Trial, count: int) -> tuple[Tensor, Tensor]:
    """Return `count` random training images in [0, 1], and their labels."""
    train: Any = trial.train
    chosen = torch.randperm(len(train))[:count]
    return train.images[chosen] / 255, train.labels[chosen]


def training_batches(trial: Trial, count: int, size: int) -> list[tuple[Tensor, Tensor]]:
    """Return `count` random batches of `size` images, with their labels."""
    images, labels = training_images(trial, count * size)
    images = images.contiguous(memory_format=torch.channels_last)
    return list(zip(images.split(size), labels.split(size), strict=True))


def as_if_trained(module: Module) -> Module:
    """Give every BatchNorm random parameters and statistics, in place, and return the module in evaluation mode.

    A new BatchNorm is the identity, so an answer that forgot it would pass. With these ranges no channel is dead after
    a ReLU.
    """
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            state = layer.state_dict()
            state["weight"].uniform_(0.5, 1.5)[::3] *= -1
            state["bias"].uniform_(0.3, 0.8)
            state["running_mean"].uniform_(-0.2, 0.2)
            state["running_var"].uniform_(0.3, 3)
    return module.eval()


def small_blocks() -> list[tuple[ResidualBlock, Tensor]]:
    """Return two residual blocks with their inputs. The second has a stride of 2."""
    plain = as_if_trained(ResidualBlock(4, 8, 4, 1))
    strided = as_if_trained(ResidualBlock(4, 6, 8, 2))
    return [(plain, torch.randn(12, 4, 7, 7)), (strided, torch.randn(16, 4, 12, 12))]


def small_network(depth: int = 8) -> ResNet:
    """Return a narrow ResNet with random weights, biases and statistics."""
    model = ResNet(depth, (4, 8, 12))
    nn.init.normal_(model.linear.bias)
    return as_if_trained(model)
