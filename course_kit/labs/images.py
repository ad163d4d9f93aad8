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
_SEEN_IMAGES = PROFILES["quick"].scan_images


def own_trial(lesson: Lesson, checkpoint: str = "baseline") -> Trial:
    return _trial(checkpoint, lesson.data, slice(_SEEN_IMAGES), lesson.seed, lesson.profile.name != "smoke")


def unseen_trial(seed: int, checkpoint: str = "baseline") -> Trial:
    """On the validation images after those that a notebook loads."""
    if (source := data_source()) == "shapes":
        return _trial(checkpoint, load_data(source, images=PROFILES["smoke"].images), slice(None), seed, False)
    return _trial(checkpoint, load_data(source), slice(_SEEN_IMAGES, None), seed, True)


def _trial(checkpoint: str, data: ImageData, part: slice, seed: int, in_full: bool) -> Trial:
    held_out = type(data.validation)(data.validation.images[part], data.validation.labels[part])
    model = load_checkpoint(checkpoint, data.name).model.cpu()
    return Trial(model, data.train, held_out, seed, counts=in_full and data.name == CIFAR10)


def training_images(trial: Trial, count: int) -> tuple[Tensor, Tensor]:
    """So many at random, in [0, 1], and their labels."""
    train: Any = trial.train
    chosen = torch.randperm(len(train))[:count]
    return train.images[chosen] / 255, train.labels[chosen]


def training_batches(trial: Trial, count: int, size: int) -> list[tuple[Tensor, Tensor]]:
    pictures, labels = training_images(trial, count * size)
    pictures = pictures.contiguous(memory_format=torch.channels_last)
    return list(zip(pictures.split(size), labels.split(size), strict=True))


def as_if_trained(module: Module) -> Module:
    """A new BatchNorm does nothing, so an answer that forgot it would pass. These keep every channel alive."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            state = layer.state_dict()
            state["weight"].uniform_(0.5, 1.5)[::3] *= -1
            state["bias"].uniform_(0.3, 0.8)
            state["running_mean"].uniform_(-0.2, 0.2)
            state["running_var"].uniform_(0.3, 3)
    return module.eval()


def small_blocks() -> list[tuple[ResidualBlock, Tensor]]:
    """With their inputs. The second halves the picture."""
    plain, halving = as_if_trained(ResidualBlock(4, 8, 4, 1)), as_if_trained(ResidualBlock(4, 6, 8, 2))
    return [(plain, torch.randn(12, 4, 7, 7)), (halving, torch.randn(16, 4, 12, 12))]


def small_network(depth: int = 8) -> ResNet:
    model = ResNet(depth, (4, 8, 12))
    nn.init.normal_(model.linear.bias)
    return as_if_trained(model)
