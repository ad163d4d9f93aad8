"""What techniques did to a network's architecture, as a list that a file can store and replay.

A model carries its record. If it was since changed by hand, or by another library, its layers give it a new one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import nn

from shrinker.core import CourseError
from shrinker.layers import factored, low_bit, resolution, sizes

Model = TypeVar("Model", bound=nn.Module)
ByLayer = Mapping[str, Any]
Replay = Callable[[nn.Module, ByLayer], nn.Module]

_ATTRIBUTE = "_course_record"


class Change(NamedTuple):
    """Such as ("factor", {"linear": 4}). Some kinds concern the whole network, and name only the layers they spared."""

    kind: str
    layers: ByLayer


# For each kind: how to read it off a model's layers, and how to make it in place. A new record has this order.
_OF_LAYERS: dict[str, tuple[Callable[[nn.Module], ByLayer], Callable[[nn.Module, ByLayer], None]]] = {
    "remove": (sizes.removed, sizes.remove),
    "resolution": (resolution.describe, resolution.convert),
    "factor": (factored.describe, factored.convert),
    "resize": (sizes.describe, sizes.resize),
    "low_bit": (low_bit.describe, low_bit.convert),
}


@dataclass(frozen=True)
class Record:
    original: Mapping[str, Any]
    """The network's `family`, and the arguments that build it."""
    changes: tuple[Change, ...]
    layers: Mapping[str, ByLayer]
    """By kind, the layers as the last change left them."""


def recorded(kind: str, before: nn.Module, after: Model, spared: ByLayer | None = None) -> Model:
    """`after`, which a technique made from `before` by a change of this `kind`, with that change on its record."""
    past, layers = record_of(before), _read(after)
    change = Change(kind, spared or _differing(layers.get(kind, {}), past.layers.get(kind, {})))
    setattr(after, _ATTRIBUTE, Record(past.original, (*past.changes, change), layers))
    return after


def record_of(model: nn.Module) -> Record:
    layers = _read(model)
    past = vars(model).get(_ATTRIBUTE)
    # The layers cannot tell that the network was folded, so that part of a record is never given up.
    if past is None or (past.layers != layers and not any(kind in ("fold", "int8") for kind, _ in past.changes)):
        past = _first_record(model, layers)
    by_hand = (Change(kind, _differing(layers[kind], past.layers.get(kind, {}))) for kind in layers)
    return Record(past.original, (*past.changes, *(change for change in by_hand if change.layers)), layers)


def replayed(
    model: nn.Module, original: Mapping[str, Any], changes: Sequence[Change], of_networks: Mapping[str, Replay]
) -> nn.Module:
    """Return the architecture that `changes` make of `model`, which is used up. Its weights are still to be loaded.

    `of_networks` has a function for each kind of change that concerns the whole network.
    """
    for kind, layers in changes:
        if kind in _OF_LAYERS:
            _OF_LAYERS[kind][1](model, layers)
        elif kind in of_networks:
            model = of_networks[kind](model, layers)
        else:
            raise CourseError(f"This release knows no change of the kind {kind!r}.\nUpgrade the course.")
    setattr(model, _ATTRIBUTE, Record(original, tuple(Change(*each) for each in changes), _read(model)))
    return model


def _first_record(model: Any, layers: Mapping[str, ByLayer]) -> Record:
    try:
        original = {"family": model.FAMILY, **model.architecture()}
    except AttributeError:  # not one of the course's, or no longer made of its layers
        original = {"family": "other", "source": type(model).__name__}
    # The course's own networks take their widths as arguments. A user's factory may build others than these.
    accounted_for = () if "source" in original else ("remove", "resize")
    return Record(original, (), {kind: layers[kind] for kind in accounted_for})


def _read(model: nn.Module) -> dict[str, ByLayer]:
    return {kind: describe(model) for kind, (describe, _) in _OF_LAYERS.items()}


def _differing(now: ByLayer, before: ByLayer) -> dict[str, Any]:
    return {name: settings for name, settings in now.items() if before.get(name) != settings}
