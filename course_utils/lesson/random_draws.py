"""Makes a notebook's cell draw the same random numbers each time that it is run."""

import sys
from typing import Any

import torch
from torch import Tensor

from course_utils.profiles import Settings

_EVENT = "pre_run_cell"


class _GeneratorRewinder:
    """Before a cell is run again, puts PyTorch's generators back to where they were before its first run.

    Seeding before every cell would be simpler, but all cells would then draw the same numbers.
    """

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.started_with = settings, device
        self._generators = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
        self._first_states: dict[tuple[str, int], list[Tensor]] = {}

    def before_cell(self, info: Any) -> None:
        """Save the generators' states at a cell's first run, and restore them at later ones."""
        cell = getattr(info, "cell_id", None) or info.raw_cell  # Colab's IPython has no cell ids
        key = cell, torch.initial_seed()  # so that a learner's own `torch.manual_seed` takes effect
        current = [generator.get_rng_state() for generator in self._generators]
        first = self._first_states.setdefault(key, current)
        for generator, state in zip(self._generators, first, strict=True):
            generator.set_rng_state(state)


def repeat_random_draws(settings: Settings, device: torch.device) -> None:
    """From now on, give a cell that is run again its first random numbers. Outside IPython, do nothing."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return
    for callback in list(shell.events.callbacks[_EVENT]):
        earlier = getattr(callback, "__self__", None)
        if isinstance(earlier, _GeneratorRewinder):  # the set-up cell has been run before
            if earlier.started_with == (settings, device):
                return
            shell.events.unregister(_EVENT, callback)
    shell.events.register(_EVENT, _GeneratorRewinder(settings, device).before_cell)
