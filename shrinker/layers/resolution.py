"""Making a network resize its images first, so that it works on fewer pixels than its callers pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from shrinker.layers.normalize import Normalize


class Resampled(Normalize):
    """Replaces a network's `Normalize`, and resizes the images to `size` before it normalises them."""

    def __init__(self, normalize: Normalize, size: Sequence[int]) -> None:
        super().__init__(normalize.mean.flatten().tolist(), normalize.std.flatten().tolist())
        self.size = list(size)
        self.to(normalize.mean.device)
        self.train(normalize.training)

    def extra_repr(self) -> str:
        return f"size={self.size}"

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(_resize(images, self.size))


@dataclass(frozen=True)
class _ResizeInput:
    """A forward pre-hook that resizes the images of a network without a `Normalize`. Its class and layers stay."""

    size: list[int]

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if args:
            return (_resize(args[0], self.size), *args[1:]), kwargs
        # The images came by keyword, such as `pixel_values`.
        name = next(name for name, value in kwargs.items() if isinstance(value, Tensor) and value.ndim == 4)
        return args, kwargs | {name: _resize(kwargs[name], self.size)}


def describe(model: nn.Module) -> dict[str, list[int]]:
    """Return the height and width to which `model` resizes, by the name of the layer that does it."""
    layers: dict[str, Any] = dict(model.named_modules())
    by_layers = {name: layer.size for name, layer in layers.items() if isinstance(layer, Resampled)}
    by_hooks = {name: layer.resized_input.size for name, layer in layers.items() if hasattr(layer, "resized_input")}
    return by_layers | by_hooks


def convert(model: nn.Module, sizes: Mapping[str, Sequence[int]]) -> None:
    """Make the named layers resize their input, in place. `sizes` is what `describe` returned."""
    for name, size in sizes.items():
        layer: Any = model.get_submodule(name)
        if isinstance(layer, Normalize):
            model.set_submodule(name, Resampled(layer, size))
            _set_input_size(getattr(model, "network", None), size)
        else:
            layer.resized_input = _ResizeInput(list(size))
            layer.register_forward_pre_hook(layer.resized_input, with_kwargs=True, prepend=True)
            _set_input_size(layer, size)


def _set_input_size(network: Any, size: Sequence[int]) -> None:
    """Let a transformer from timm interpolate its position embeddings to the new size."""
    if hasattr(network, "set_input_size"):
        network.set_input_size(img_size=tuple(size))


def _resize(images: Tensor, size: list[int]) -> Tensor:
    return F.interpolate(images, size, mode="bilinear")
