"""From the names that `run` and `shrink` take, such as `baseline` and `cifar10`, to a model and its images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from course_utils._system.settings import BUILT_IN, CIFAR10, DATA_NAMES
from course_utils.data._readers.cifar10_files import holds_cifar10_files
from course_utils.data.sources import as_own, is_own_folder, load_data
from course_utils.models import ResNet
from course_utils.profiles import Settings
from course_utils.recipes import Recipe
from course_utils.storage.checkpoints import load_checkpoint, reference_names
from shrinker.core import CourseError, user_path
from shrinker.layers.low_bit import refuse_rounded
from shrinker.loading.classifiers.factories import Factory, source_of
from shrinker.loading.classifiers.foreign_files import refuse_foreign_model
from shrinker.loading.classifiers.normalization import Normalization, chosen_normalization
from shrinker.loading.classifiers.starting_point import StartingPoint, from_network, read_for_checkpoint
from shrinker.loading.classifiers.weights import Weights
from shrinker.loading.images.folder_layout import has_classes
from shrinker.loading.images.source import ImageSource
from shrinker.loading.images.splits import ImageData


@dataclass(frozen=True)
class Start(StartingPoint):
    """A starting point, with the recipe that its model was trained with, if that is known."""

    recipe: Recipe | None = None


def image_source(
    settings: Settings, given: ImageData | None, side: int | None, classes: Sequence[str] | None, may_lack_labels: bool
) -> ImageSource:
    """Return the source of `given`, or else of the data that `settings` name."""
    limits = settings.profile.images
    if given is not None:
        return ImageSource(lambda: given, side, classes, True, lambda data: data.subset(*limits))
    folder = user_path(settings.data)
    is_folder = settings.data not in DATA_NAMES and folder.is_dir()
    is_unlabelled = may_lack_labels and is_folder and not holds_cifar10_files(folder) and not has_classes(folder)
    if is_unlabelled or is_own_folder(settings.data):
        return ImageSource(folder, side, classes, not is_unlabelled, lambda data: as_own(data).subset(*limits))
    load = partial(load_data, settings.data, images=limits, home=settings.home, image_size=side, classes=classes)
    return ImageSource(load, side, classes, True, lambda data: data)


def starting_point(
    images: ImageSource,
    model: Factory | Path | nn.Module | None,
    weights: Weights | None,
    factory: Factory | None,
    normalize: str | Normalization | None,
    seed: int,
) -> Start:
    """Open a checkpoint or the user's own network. Without a `model`, start from a new ResNet20."""
    if isinstance(model, Path):
        model = str(model.absolute() if model.is_dir() else model)
    if isinstance(model, str) and model.endswith(".py"):
        raise CourseError(f"{model} names a file but no function.\nWrite {model}:FUNCTION.")
    is_reference = model in reference_names(CIFAR10)
    is_file = isinstance(model, str) and not is_reference and user_path(model).is_file()
    if is_file:
        refuse_foreign_model(user_path(str(model)))
    if model is not None and not (is_reference or is_file):
        return Start(**vars(from_network(model, weights, normalize, images, seed)))
    if weights is not None or normalize is not None:
        raise CourseError(
            "Weights and a normalisation belong to a network of your own.\n"
            "Name its architecture with --model (a torchvision name or FILE.py:FUNCTION), or leave them out."
        )
    if model is not None:
        return _from_checkpoint(str(model), images, factory)
    data, framing = images.read()
    statistics: dict[str, Any] = {}
    if data.name not in BUILT_IN:
        statistics["mean"], statistics["std"] = chosen_normalization(None, data)
    resnet = ResNet(classes=len(data.classes), seed=seed, **statistics)
    return Start(data, resnet, "resnet20", trained=False, framing=framing)


def title_of(model: Factory | Path | nn.Module) -> str:
    """Return the name that the user knows the model by, without the folders of this computer."""
    if isinstance(model, nn.Module):
        return type(model).__name__
    return source_of(str(model) if isinstance(model, Path) else model)


def _from_checkpoint(name: str, images: ImageSource, factory: Factory | None) -> Start:
    """Open a checkpoint, and read images of its size and classes."""
    if images.in_folder:
        given = load_checkpoint(name, factory=factory)
        data, framing = read_for_checkpoint(images, name, given.image_shape, given.classes, factory)
    else:
        data, framing = images.read()
        given = load_checkpoint(name, data.name if data.name in BUILT_IN else None, factory=factory)
    refuse_rounded(given.model, "prune")
    if (given.classes, given.image_shape) != (data.classes or given.classes, data.image_shape):
        raise CourseError(
            f"{name} is for {given.image_shape} images of {list(given.classes)}, "
            f"but {data.name} has {data.image_shape} images of {list(data.classes)}.\n"
            "Use data like the checkpoint's, or a model that can be trained on yours."
        )
    options: dict[str, Any] = {"recipe": given.recipe, "factory": factory, "labels": given.classes, "framing": framing}
    return Start(data, given.model, given.sha256[:16], trained=True, **options)
