"""Building a user's network from a function, a torchvision name, "file.py:function", the hub or a folder."""

import inspect
from collections.abc import Callable, Collection
from contextlib import ExitStack
from difflib import get_close_matches

from torch import nn
from torch.nn.utils import prune

from shrinker.core import CourseError, user_path
from shrinker.core.devices import seeded
from shrinker.core.errors import cause_of, raise_if_out_of_resources
from shrinker.loading.classifiers.pretrained import HUB, load_pretrained
from shrinker.loading.classifiers.user_modules import imported

Factory = str | Callable[..., nn.Module]


def is_torchvision_name(name: str) -> bool:
    from torchvision import models

    return name in models.list_models(models)


def source_of(factory: Factory) -> str:
    """A name for messages and checkpoints, without the folders of this computer."""
    if not isinstance(factory, str):
        return f"{getattr(factory, '__name__', 'a function')}()"
    if names_pretrained(factory):
        return factory if factory.startswith(HUB) else f"{user_path(factory).resolve().name}/"
    return factory.replace("\\", "/").rpartition("/")[2]


def names_pretrained(name: object) -> bool:
    """Whether it is "hf:OWNER/NAME" or a folder."""
    return (
        isinstance(name, str) and not is_torchvision_name(name) and (name.startswith(HUB) or user_path(name).is_dir())
    )


def build(factory: Factory, classes: int, seed: int = 0) -> nn.Module:
    """Call a function, a torchvision name or "file.py:function", with `num_classes` if it takes that."""
    if names_pretrained(factory):
        return load_pretrained(str(factory)).network
    with ExitStack() as open_files:
        function = _function(factory, open_files) if isinstance(factory, str) else factory
        try:
            takes = inspect.signature(function).parameters.values()
            wants_classes = any(taken.name == "num_classes" or taken.kind is taken.VAR_KEYWORD for taken in takes)
            with seeded(seed):
                network = function(num_classes=classes) if wants_classes else function()
        except Exception as error:  # the user's own code
            raise_if_out_of_resources(error)
            raise CourseError(
                f"{source_of(factory)} raised {cause_of(error)}\n"
                "Have it build the network with no arguments, or with num_classes alone."
            ) from error
    if not isinstance(network, nn.Module):
        raise CourseError(f"{source_of(factory)} returned a {type(network).__name__}.\nHave it return an nn.Module.")
    for layer in network.modules():
        for name in masked_names(
            dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
        ):
            prune.remove(layer, name)
    return (network.module if isinstance(network, nn.DataParallel) else network).float()


def masked_names(tensors: Collection[str]) -> list[str]:
    """The weights that `torch.nn.utils.prune` has split into NAME_orig and NAME_mask."""
    return [name.removesuffix("_mask") for name in tensors if name.endswith("_mask") and f"{name[:-5]}_orig" in tensors]


def _function(name: str, open_files: ExitStack) -> Callable[..., nn.Module]:
    """Return the function of that name. It can import the neighbours of its file until `open_files` closes."""
    from torchvision import models

    if is_torchvision_name(name):
        builder: Callable[..., nn.Module] = models.get_model_builder(name)
        return builder
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        close = get_close_matches(name, models.list_models(models), 1)
        raise CourseError(
            f"{name} is neither a checkpoint file, a reference checkpoint, a torchvision model nor FILE.py:FUNCTION.\n"
            f"Check the path, or name one such as {close[0] if close else 'baseline or resnet18'}."
        )
    found = getattr(open_files.enter_context(imported(user_path(file))), function, None)
    if not callable(found):
        raise CourseError(f"{file} has no function or class {function!r}.\nName the one that builds your network.")
    factory: Callable[..., nn.Module] = found
    return factory
