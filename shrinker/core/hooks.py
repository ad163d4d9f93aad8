"""Recording the inputs and outputs of layers, with forward hooks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import nn

Note = TypeVar("Note")


@contextmanager
def watching(layers: Mapping[str, nn.Module], note: Callable[[Any, Any], Note]) -> Iterator[dict[str, list[Note]]]:
    """Call `note(input, output)` whenever one of `layers` runs inside the block, and collect the results by layer."""
    notes: dict[str, list[Note]] = {name: [] for name in layers}

    def hook(name: str, _layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        first_input = arguments[0] if arguments else None
        notes[name].append(note(first_input, output))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
        yield notes
