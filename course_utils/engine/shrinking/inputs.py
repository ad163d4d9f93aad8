"""What `shrink` takes beyond `run`: loaders, and images without labels. Its model must be trained."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from course_utils._system import CourseError
from course_utils.data import ImageData, from_loaders
from course_utils.data._readers.loaders import from_unlabelled_loaders
from course_utils.engine.images import Images
from course_utils.engine.normalization import Normalization, given_normalization
from course_utils.engine.original_checks import affordable_images, checked_start, logits_for, require_better_than_chance
from course_utils.engine.shrinking.output_kinds import require_class_scores
from course_utils.engine.starting_point import StartingPoint, starting_point
from course_utils.engine.weights import Weights
from course_utils.layers.low_bit import refuse_rounded
from course_utils.layers.own import OwnNetwork
from course_utils.models import ResNet, VisionTransformer
from course_utils.profiles import Settings
from course_utils.storage.factories import Factory


def trained_start(
    settings: Settings,
    model: Factory | Path | nn.Module,
    data: ImageData | str | Path | Iterable[Any] | None,
    weights: Weights | None,
    factory: Factory | None,
    normalize: str | Normalization | None,
    image_size: int | None,
    classes: Sequence[str] | None,
) -> StartingPoint:
    if model is None:
        raise CourseError("There is no model to shrink.\nName a trained one, such as baseline.")
    given = None if data is None or isinstance(data, str | Path) else _in_memory(data, normalize, classes)
    if given is not data and given is not None:
        normalize = None  # the loaders' normalisation has gone into the data set
    if isinstance(model, nn.Module):
        refuse_rounded(model, "shrink")
    if isinstance(model, ResNet | VisionTransformer | OwnNetwork):
        normalize = normalize or "none"  # the course's networks hold theirs
    images = Images(settings, given, image_size, classes, may_lack_labels=True)
    start = starting_point(images, model, weights, factory, normalize)
    if not start.trained:
        lack = "weights are for other classes" if start.pretrained else "weights are not given"
        raise CourseError(
            f"This model's {lack}, and `shrink` needs a trained one.\n"
            "Name its own with --weights, or train it with `run` and shrink that run's baseline.safetensors."
        )
    if start.guesses_normalization and not start.data.classes:
        raise CourseError(
            "Without labels, nothing would show that the images are normalised as the network expects.\n"
            "Say how with --normalize: imagenet, half, none, data, or three means and three deviations."
        )
    if classes and not start.data.classes:
        if len(classes) != len(start.labels):
            raise CourseError(
                f"{len(classes)} classes are named, but the model has {len(start.labels)} outputs.\n"
                "Name one class for each output, in the model's order."
            )
        start = replace(start, labels=tuple(map(str, classes)))
    return replace(start, framing=start.data.framing or start.framing)


def checked_original(start: StartingPoint) -> tuple[StartingPoint, list[str]]:
    """Refuse an original against which no loss can be measured. Returns it with notes for the user."""
    if start.data.classes:
        start, notes = checked_start(start)
        require_better_than_chance(start)
        return start, notes
    outputs = logits_for(start.model, start.data.train.head(affordable_images(start)))
    has_class_names = start.labels != tuple(map(str, range(len(start.labels))))
    require_class_scores(outputs, getattr(start.model, "source", "the model"), has_class_names)
    return start, []


def _in_memory(data: Any, normalize: str | Normalization | None, classes: Sequence[str] | None) -> ImageData:
    if isinstance(data, ImageData):
        return data
    are_splits = isinstance(data, tuple | list) and 0 < len(data) <= 3 and not any(map(_is_batch, data))
    train, *others = data if are_splits else [data]
    if isinstance(train, Tensor | Mapping) or not isinstance(train, Iterable):
        raise CourseError(
            f"The data is a {type(train).__name__}.\n"
            "Give a folder, a DataLoader, or a tuple of loaders: training, validation and test."
        )
    mean, std = given_normalization("none" if normalize in (None, "data") else normalize)
    first = list(islice(train, 1))
    if isinstance(train, Iterator):  # it can be read only once, so its first batch is put back
        train = chain(first, train)
    if first and _is_batch(first[0]) and (isinstance(first[0], Tensor) or len(first[0]) == 1):
        return from_unlabelled_loaders([train, *(loader for loader in others if loader is not None)], mean, std)
    return from_loaders(train, *others, classes=classes, mean=mean, std=std)


def _is_batch(item: object) -> bool:
    return isinstance(item[0] if isinstance(item, tuple | list) and item else item, Tensor)
