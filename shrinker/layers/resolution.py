"""A network that works on fewer pixels than it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from shrinker.layers.normalize import Normalize


class Resampled(Normalize):
    """Takes the place of a network's first step, so that its callers go on passing the same images."""

    def __init__(self, normalize: Normalize, size: Sequence[int]) -> None:
        super().__init__(normalize.mean.flatten().tolist(), normalize.std.flatten().tolist())
        self.size = list(size)
        self.to(normalize.mean.device).train(normalize.training)

    def extra_repr(self) -> str:
        return f"size={self.size}"

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(F.interpolate(images, self.size, mode="bilinear"))


@dataclass(frozen=True)
class _ResizeInput:
    """A hook that does the same for a network with no such step. It leaves the network's class and layers alone."""

    size: list[int]

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if args:
            return (F.interpolate(args[0], self.size, mode="bilinear"), *args[1:]), kwargs
        name = next(name for name, value in kwargs.items() if isinstance(value, Tensor) and value.ndim == 4)
        return args, kwargs | {name: F.interpolate(kwargs[name], self.size, mode="bilinear")}


def describe(model: nn.Module) -> dict[str, list[int]]:
    """Return the height and width to which `model` resizes, by the name of the layer that does it."""
    sizes = {name: layer.size for name, layer in model.named_modules() if isinstance(layer, Resampled)}
    return sizes | {
        name: layer.resized_input.size for name, layer in model.named_modules() if hasattr(layer, "resized_input")
    }


def convert(model: nn.Module, sizes: Mapping[str, Sequence[int]]) -> None:
    """Give `model`, in place, the resolution that `describe` gave."""
    for name, size in sizes.items():
        layer: Any = model.get_submodule(name)
        network: Any = layer
        if isinstance(layer, Normalize):
            model.set_submodule(name, Resampled(layer, size))
            network = getattr(model, "network", None)
        else:
            layer.resized_input = _ResizeInput(list(size))
            layer.register_forward_pre_hook(layer.resized_input, with_kwargs=True, prepend=True)
        if hasattr(network, "set_input_size"):  # timm's transformers interpolate their position embeddings here
            network.set_input_size(img_size=tuple(size))
