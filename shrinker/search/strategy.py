"""The interface of a search strategy."""

from typing import Protocol

from torch import nn

from shrinker.folders.outputs import Outputs
from shrinker.search.results import Result
from shrinker.search.trials import Trial


class Strategy(Protocol):
    """A search algorithm. It decides which trials to make, and adds them through an `Evaluator`."""

    checkpoint_name: str
    """The name of the file or folder that `write_checkpoint` makes."""

    def run(self) -> None:
        """Search until the time is spent, or until more time would not help. An earlier call's trials count."""

    def write_checkpoint(self, trial: Trial, outputs: Outputs) -> nn.Module:
        """Hand over the trial's network in a form that can be trained, and return it."""

    def advice(self, best: Result, rival: Result | None) -> list[str]:
        """Say what would get further than `best`. `rival` is the nearest result that is cheaper but was rejected."""
