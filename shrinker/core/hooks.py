"""Looking at what goes into layers and comes out of them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import nn

Note = TypeVar("Note")


@contextmanager
def watching(layers: Mapping[str, nn.Module], note: Callable[[Any, Any], Note]) -> Iterator[dict[str, list[Note]]]:
    """By layer, `note(input, output)` of each call that is made inside the block."""
    notes: dict[str, list[Note]] = {name: [] for name in layers}

    def hook(name: str, _layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        notes[name].append(note(arguments[0] if arguments else None, output))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
        yield notes
