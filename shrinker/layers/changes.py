"""The record of what techniques did to a network's architecture, which a checkpoint stores and replays.

A model carries its record in an attribute. Changes by hand, or by another library, are inferred from its layers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import nn

from shrinker.core import CourseError
from shrinker.layers import factored, low_bit, resolution, sizes

Model = TypeVar("Model", bound=nn.Module)
ByLayer = Mapping[str, Any]
"""Settings that JSON can hold, by the name of a layer."""
Replay = Callable[[nn.Module, ByLayer], nn.Module]
"""Makes a change that concerns the whole network, and returns the new network."""

_ATTRIBUTE = "_course_record"
_FOLDING_KINDS = ("fold", "int8")


class Change(NamedTuple):
    """One change, such as ("factor", {"linear": 4}). A change of the whole network names the layers that it skips."""

    kind: str
    layers: ByLayer


@dataclass(frozen=True)
class Record:
    """How to build a model's architecture: build the original, and then replay the changes."""

    original: Mapping[str, Any]
    """The network's `family`, and the arguments that build it."""
    changes: tuple[Change, ...]
    layers: Mapping[str, ByLayer]
    """By kind, the settings of the layers after the last change."""


class _LayerKind(NamedTuple):
    """A kind of change to single layers: how to read it from a model, and how to make it in place."""

    describe: Callable[[nn.Module], ByLayer]
    apply: Callable[[nn.Module, ByLayer], None]


_LAYER_KINDS = {  # inferred changes are recorded in this order
    "remove": _LayerKind(sizes.removed, sizes.remove),
    "resolution": _LayerKind(resolution.describe, resolution.convert),
    "factor": _LayerKind(factored.describe, factored.convert),
    "resize": _LayerKind(sizes.describe, sizes.resize),
    "low_bit": _LayerKind(low_bit.describe, low_bit.convert),
}


def record_change(kind: str, before: nn.Module, after: Model, skipped: ByLayer | None = None) -> Model:
    """Give `after` the record of `before` and one more change of this `kind`, and return it.

    A change of the whole network passes the layers that it `skipped`. Any other is found by comparing the two models.
    """
    record = record_of(before)
    layers = _describe_layers(after)
    change = Change(kind, skipped or _differences(layers.get(kind, {}), record.layers.get(kind, {})))
    setattr(after, _ATTRIBUTE, Record(record.original, (*record.changes, change), layers))
    return after


def record_of(model: nn.Module) -> Record:
    """Return the record that builds `model` as it is now, including changes that no technique has recorded."""
    layers = _describe_layers(model)
    record = vars(model).get(_ATTRIBUTE)
    # A change by hand may have undone a recorded one, so the record starts again. But the layers do not show that
    # BatchNorm was folded, so a record which says so is kept.
    if record is None or (record.layers != layers and not _is_folded(record)):
        record = _first_record(model, layers)
    changes = list(record.changes)
    for kind in layers:
        if unrecorded := _differences(layers[kind], record.layers.get(kind, {})):
            changes.append(Change(kind, unrecorded))
    return Record(record.original, tuple(changes), layers)


def replay_changes(
    model: nn.Module, original: Mapping[str, Any], changes: Sequence[Change], network_kinds: Mapping[str, Replay]
) -> nn.Module:
    """Return the architecture that `changes` make of `model`, which is modified. Its weights are still to be loaded.

    `network_kinds` has a function for each kind of change that concerns the whole network.
    """
    for kind, layers in changes:
        if kind in _LAYER_KINDS:
            _LAYER_KINDS[kind].apply(model, layers)
        elif kind in network_kinds:
            model = network_kinds[kind](model, layers)
        else:
            raise CourseError(f"This release knows no change of the kind {kind!r}.\nUpgrade the course.")
    made = tuple(Change(kind, layers) for kind, layers in changes)  # a file holds them as plain lists
    setattr(model, _ATTRIBUTE, Record(original, made, _describe_layers(model)))
    return model


def _first_record(model: Any, layers: Mapping[str, ByLayer]) -> Record:
    """Return a record without changes. Its `layers` hold only what building the original reproduces."""
    try:
        original = {"family": model.FAMILY, **model.architecture()}
    except AttributeError:  # it does not describe itself, or no longer has the layers that its description reads
        original = {"family": "other", "source": type(model).__name__}
    if "source" in original:  # a user's factory may build other sizes than the model has now
        return Record(original, (), {})
    # A network that describes itself takes its blocks and widths as arguments.
    return Record(original, (), {"remove": layers["remove"], "resize": layers["resize"]})


def _is_folded(record: Record) -> bool:
    return any(change.kind in _FOLDING_KINDS for change in record.changes)


def _describe_layers(model: nn.Module) -> dict[str, ByLayer]:
    return {name: kind.describe(model) for name, kind in _LAYER_KINDS.items()}


def _differences(now: ByLayer, before: ByLayer) -> dict[str, Any]:
    """Return the entries of `now` that are new or changed."""
    return {name: settings for name, settings in now.items() if before.get(name) != settings}
