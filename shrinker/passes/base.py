"""The interface of a pass: it finds the sites in a network where it can cut, and applies the cuts that are chosen."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from shrinker import tuning
from shrinker.layers.calls import Call, calls_of
from shrinker.passes.statistics import Statistics, layer_statistics


@dataclass(frozen=True)
class Cut:
    """One change that makes a network cheaper."""

    technique: str
    """The name of the pass that offers it."""
    site: str
    setting: Any
    """What that pass needs to apply it."""
    calls: Mapping[str, Sequence[Call]]
    """The layers that it changes, as they would then run."""
    error: float | None = None
    """Proportional to the divergence among the cuts of one site, so that trying one of them tells about all."""
    lasting_harm: float = tuning.UNREPAIRED_HARM
    """For a cut without an `error`, the factor on its measured divergence that is expected after distillation."""


class Site(NamedTuple):
    """A place that can be cut. Its cuts, of growing depth, are worked out only if there is time for it."""

    layers: Sequence[str]
    cuts: Callable[[], list[Cut]]


@dataclass
class Context:
    """A network to cut, and batches of examples on which its outputs should stay the same."""

    model: nn.Module
    batches: Sequence[Tensor]
    """The first is for trying cuts. Only the others fit them, or a cut would look better than it is."""
    channel_multiple: int
    """The runtime's kernels work on so many channels at a time, so fewer cost no less."""
    _statistics: dict[str, Statistics] | None = None

    @property
    def example_shape(self) -> tuple[int, ...]:
        return tuple(self.batches[0].shape[1:])

    @cached_property
    def calls(self) -> dict[str, list[Call]]:
        return calls_of(self.model, self.example_shape)

    @property
    def has_statistics(self) -> bool:
        return self._statistics is not None

    @property
    def statistics(self) -> dict[str, Statistics]:
        """The statistics of each layer. They take a backward pass, so they are computed on first use."""
        if self._statistics is None:
            self._statistics = layer_statistics(self.model, self.batches[1:])
        return self._statistics


class Pass(Protocol):
    name: str
    needs_statistics: bool
    probe_examples: int
    """The least number of examples on which one of its cuts is tried."""

    def sites(self, context: Context) -> Iterator[Site]:
        """Yield the places where it can cut."""

    def apply(self, model: nn.Module, cuts: Sequence[Cut], context: Context) -> nn.Module:
        """Return `model` with the cuts, at most one for each site. Other passes may have changed `model` already.

        The result may share tensors with `model`, which stays as it is.
        """

    def describe(self, original: nn.Module, model: nn.Module) -> str | None:
        """Say what this pass has done to `model` in all rounds together, or return None if it has done nothing."""


def nearest_multiple(size: float, multiple: int) -> int:
    """Return the positive multiple that is nearest to `size`."""
    return multiple * max(1, round(size / multiple))
