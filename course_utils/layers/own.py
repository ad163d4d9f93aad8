"""The user's own network: built by its factory, behind its normalisation, at whatever widths pruning left it."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from course_utils._system.errors import CourseError
from course_utils._system.files import user_path
from course_utils.models.resnet import Normalize

Factory = str | Callable[..., nn.Module]

_SIZES = ("in_channels", "out_channels", "groups", "in_features", "out_features", "num_features")
_NORM_SIZES = ("num_channels", "num_groups", "normalized_shape")


class OwnNetwork(nn.Module):
    """Takes images in [0, 1], like the course's networks. `source` says which factory makes `network`."""

    def __init__(
        self, network: nn.Module, source: str, classes: int, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__()
        self.source, self.classes = source, classes
        self.normalize = Normalize(mean, std)
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.network(self.normalize(images))
        return logits

    def architecture(self) -> dict[str, Any]:
        """What `rebuild` needs. Read from the layers, so it holds after pruning."""
        sizes = {
            name: {key: getattr(layer, key) for key in (*_SIZES, *_NORM_SIZES) if hasattr(layer, key)}
            for name, layer in self.network.named_modules()
            if next(layer.children(), None) is None
        }
        return {
            "source": self.source,
            "classes": self.classes,
            "sizes": {name: each for name, each in sizes.items() if each},
            "shapes": {name: list(tensor.shape) for name, tensor in self.network.state_dict().items()},
        }


def rebuild(
    source: str,
    classes: int,
    sizes: Mapping[str, Mapping[str, Any]],
    shapes: Mapping[str, Sequence[int]],
    factory: Factory | None = None,
) -> OwnNetwork:
    """An untrained network of a stored shape. Only the caller's `factory` is run, never code that a file names."""
    if factory is None and not is_torchvision_name(source):
        raise CourseError(
            f"This checkpoint holds a network of your own, which {source} made.\n"
            "Name that function again: --factory FILE.py:FUNCTION on the command line, or factory= in Python."
        )
    network = build(factory or source, classes)
    if set(shapes) != set(network.state_dict()):
        raise CourseError(
            f"The factory makes other layers than the checkpoint holds.\nName the one that made it: {source}."
        )
    for name, attributes in sizes.items():
        for key, value in attributes.items():
            if key in (*_SIZES, *_NORM_SIZES):
                setattr(network.get_submodule(name), key, tuple(value) if isinstance(value, list) else value)
    for name, tensor in network.state_dict(keep_vars=True).items():
        if list(tensor.shape) != list(shapes[name]):
            tensor.data = tensor.new_ones(tuple(shapes[name]))
    return OwnNetwork(network, source, classes, (0.0,) * 3, (1.0,) * 3)


def is_torchvision_name(name: str) -> bool:
    from torchvision import models

    return name in models.list_models(models)


def source_of(factory: Factory) -> str:
    """A name for messages and checkpoints, without the folders of this computer."""
    return (
        factory.replace("\\", "/").rpartition("/")[2]
        if isinstance(factory, str)
        else f"{getattr(factory, '__name__', 'a function')}()"
    )


def build(factory: Factory, classes: int, seed: int = 0) -> nn.Module:
    """Call a function, a torchvision name or "file.py:function", with `num_classes` if it takes that."""
    function = _function(factory) if isinstance(factory, str) else factory
    try:
        takes = inspect.signature(function).parameters.values()
        wants_classes = any(each.name == "num_classes" or each.kind is each.VAR_KEYWORD for each in takes)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            network = function(num_classes=classes) if wants_classes else function()
    except Exception as error:  # the user's own code
        raise CourseError(
            f"{source_of(factory)} raised {type(error).__name__}: {error}\n"
            "Have it build the network with no arguments, or with num_classes alone."
        ) from error
    if not isinstance(network, nn.Module):
        raise CourseError(f"{source_of(factory)} returned a {type(network).__name__}.\nHave it return an nn.Module.")
    return network.module if isinstance(network, nn.DataParallel) else network


def _function(name: str) -> Callable[..., nn.Module]:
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
    found = getattr(_imported(user_path(file)), function, None)
    if not callable(found):
        raise CourseError(f"{file} has no function or class {function!r}.\nName the one that builds your network.")
    factory: Callable[..., nn.Module] = found
    return factory


def _imported(path: Path) -> object:
    if not path.is_file():
        raise CourseError(f"There is no file at {path}.\nCheck the path.")
    spec = importlib.util.spec_from_file_location(f"own_network_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(path.resolve().parent))  # it may import its neighbours
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # a cached copy could miss a quick edit
    except Exception as error:  # the user's own code
        raise CourseError(
            f"{path} raised {type(error).__name__}: {error}\nMend it until Python can import it."
        ) from error
    finally:
        with suppress(ValueError):
            sys.path.remove(folder)
    return module
