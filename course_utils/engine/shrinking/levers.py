"""The ways to cut a network. Each lists the places where it fits, and for each place cuts of growing depth."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from course_utils._system.devices import device_of
from course_utils._system.errors import raise_if_out_of_resources
from course_utils._system.hooks import watching
from course_utils.compression.guided import factoring, narrowing
from course_utils.compression.guided.statistics import Statistics, layer_statistics, plain_layers, sharing_tensors
from course_utils.data import Split
from course_utils.data.class_balance import with_rare_classes_repeated
from course_utils.engine.shrinking.layer_times import Call, calls_of
from course_utils.layers import resolution, sizes
from course_utils.layers.changes import recorded
from course_utils.layers.factored import Factored, Rank
from course_utils.measure import evaluating, weighted_layers

CHANNELS, BLOCKS, LOW_RANK, RESOLUTION = "channel pruning", "block removal", "low rank", "lower resolution"
_MULTIPLE = 16
"""Integer kernels work on 16 channels at a time, so fewer cost no less."""


@dataclass(frozen=True)
class Cut:
    lever: str
    place: str
    setting: Any
    calls: Mapping[str, Sequence[Call]]
    """The layers that it changes, as they would then run."""
    error: float | None = None
    """Proportional to the divergence among the cuts of one place, so that trying one of them tells about all."""


@dataclass(frozen=True)
class Subject:
    """A network to cut, and batches of images that it should go on answering in the same way."""

    model: nn.Module
    batches: Sequence[Tensor]
    """The first is for trying cuts. Only the others fit them, or a cut would look better than it is."""

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.batches[0].shape[1:])

    @cached_property
    def calls(self) -> dict[str, list[Call]]:
        return calls_of(self.model, self.image_shape)

    @cached_property
    def statistics(self) -> dict[str, Statistics]:
        return layer_statistics(self.model, self.batches[1:])


def sample_batches(split: Split, size: int) -> list[Tensor]:
    """For a `Subject`. If the images are too few, they repeat."""
    order = with_rare_classes_repeated(split.labels)
    return [split.images[batch] / 255 for batch in order[torch.arange(5 * size) % len(order)].split(size)]


Place = Callable[[], list[Cut]]


def channel_places(subject: Subject) -> Iterator[tuple[Sequence[str], Place]]:
    """With each place come the names of its layers. Its cuts are worked out only when there is time for it."""
    for group in narrowing.coupled_groups(subject.model, subject.batches[0][:2]):
        yield [part.name for part in group.parts], lambda group=group: _channel_cuts(subject, group)  # type: ignore[misc]


def _channel_cuts(subject: Subject, group: narrowing.Group) -> list[Cut]:
    multiple = max(1, _MULTIPLE // group.unit_width)
    kept = {_rounded(group.size * share, multiple) for share in (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)}
    counts = sorted(group.size - each for each in kept if each < group.size)
    cuts = []
    for units, error in narrowing.elimination(subject.model, group, subject.statistics, counts):
        calls = {part.name: subject.calls[part.name] for part in group.parts if part.name in subject.calls}
        for part in group.parts:
            if part.name in calls:
                calls[part.name] = [_narrower(call, part.axis, len(part.of(units))) for call in calls[part.name]]
        cuts.append(Cut(CHANNELS, group.name, (group, units), calls, error))
    return cuts


def _narrower(call: Call, axis: str | int, by: int) -> Call:
    if 1 < call.groups == call.outputs:
        return call._replace(inputs=call.inputs - by, outputs=call.outputs - by, groups=call.groups - by)
    return call._replace(inputs=call.inputs - by) if axis == "in" else call._replace(outputs=call.outputs - by)


def _rounded(size: float, multiple: int = _MULTIPLE) -> int:
    return multiple * max(1, round(size / multiple))


def block_places(subject: Subject) -> Iterator[tuple[Sequence[str], Place]]:
    """A block is an entry of a list of layers that has several of its own, and keeps its input's shape."""
    model = subject.model
    blocks = {
        f"{name}.{key}".lstrip("."): block
        for name, parent in model.named_modules()
        if isinstance(parent, nn.Sequential | nn.ModuleList)
        for key, block in parent.named_children()
        if len(weighted_layers(block)) > 1 and not isinstance(block, Factored)
    }

    def keeps_shape(given: object, made: object) -> bool:
        return isinstance(given, Tensor) and isinstance(made, Tensor) and given.shape == made.shape

    with watching(blocks, keeps_shape) as kept, evaluating(model):
        model(subject.batches[0][:1].to(device_of(model)))
    for name in blocks:
        inside: dict[str, list[Call]] = {layer: [] for layer in subject.calls if layer.startswith(f"{name}.")}
        if kept[name] == [True]:
            yield list(inside), lambda cut=Cut(BLOCKS, name, None, inside): [cut]  # type: ignore[misc]


def rank_places(subject: Subject) -> Iterator[tuple[Sequence[str], Place]]:
    parts = {part for layer in subject.model.modules() if isinstance(layer, Factored) for part in layer}
    for name, layer in plain_layers(subject.model).items():
        is_standard = type(layer) in (nn.Conv2d, nn.Linear) and layer not in parts  # pruning lowers a factor's rank
        if is_standard and len(subject.calls.get(name, ())) == 1 and min(layer.weight.shape[:2]) >= 2 * _MULTIPLE:
            yield [name], lambda name=name: _rank_cuts(subject, name)  # type: ignore[misc]


def _rank_cuts(subject: Subject, name: str) -> list[Cut]:
    (call,), layer = subject.calls[name], plain_layers(subject.model)[name]
    if subject.statistics[name].moments.ndim == 1:
        return []
    decomposition = factoring.Decomposition(layer, subject.statistics[name])
    options: dict[Rank, list[Call]] = {}
    for share in (0.625, 0.5, 0.375, 0.25):
        point: Any = {"kernel": (1, 1), "stride": (1, 1)} if call.kernel else {}
        if layer.weight[0, 0].numel() == 1:
            rank = _rounded(share * call.inputs * call.outputs / (call.inputs + call.outputs))
            options[rank] = [call._replace(outputs=rank), call._replace(inputs=rank, size=call.output_size, **point)]
        else:
            outputs, inputs = _rounded(share * call.outputs), _rounded(share * call.inputs)
            options[outputs, inputs] = [
                call._replace(outputs=inputs, **point),
                call._replace(inputs=inputs, outputs=outputs),
                call._replace(inputs=outputs, size=call.output_size, **point),
            ]
    return [
        Cut(LOW_RANK, name, (rank, decomposition), {name: calls}, decomposition.error(rank))
        for rank, calls in options.items()
    ]


def resolution_places(subject: Subject) -> Iterator[tuple[Sequence[str], Place]]:
    def cuts() -> list[Cut]:
        now = resolution.describe(subject.model).get("normalize", subject.image_shape[1:])
        multiple = 16 if min(now) > 64 else 4
        found, faults = [], []
        for size in dict.fromkeys(tuple(_rounded(side * n / 8, multiple) for side in now) for n in (7, 6, 5, 4)):
            if 16 <= min(size) < min(now):
                try:
                    calls = calls_of(_resampled(subject.model, size), subject.image_shape)
                    found.append(Cut(RESOLUTION, "input", size, calls))
                except Exception as error:  # the network may take only some sizes, such as whole patches
                    raise_if_out_of_resources(error)
                    faults.append(error)
        if faults and not found:
            raise faults[0]
        return found

    yield list(subject.calls), cuts


def _resampled(model: nn.Module, size: Sequence[int]) -> nn.Module:
    smaller = sharing_tensors(model)
    resolution.convert(smaller, {"normalize": size})
    return recorded("resolution", model, smaller)


PLACES = {RESOLUTION: resolution_places, BLOCKS: block_places, CHANNELS: channel_places, LOW_RANK: rank_places}


def with_cuts(subject: Subject, cuts: Sequence[Cut]) -> nn.Module:
    """At most one cut for each place. The result shares tensors with the subject's model."""
    model = subject.model
    of = {lever: [cut for cut in cuts if cut.lever == lever] for lever in PLACES}
    if of[CHANNELS]:
        model = narrowing.narrow(model, [cut.setting for cut in of[CHANNELS]], subject.statistics)
    if of[LOW_RANK]:
        model = factoring.factor(model, _factors(subject, model, of[LOW_RANK]))
    if of[BLOCKS]:
        shorter = sharing_tensors(model)
        sizes.remove(shorter, dict.fromkeys(sorted((cut.place for cut in of[BLOCKS]), reverse=True), True))
        model = recorded("remove", model, shorter)
    for cut in of[RESOLUTION]:
        model = _resampled(model, cut.setting)
    return model


def _factors(subject: Subject, model: nn.Module, cuts: Sequence[Cut]) -> dict[str, Factored]:
    """A layer that has been narrowed meanwhile is decomposed again, and left whole if its rank no longer saves."""
    layers, factors = plain_layers(model), {}
    stale = [cut.place for cut in cuts if layers[cut.place].weight.shape != cut.setting[1].layer.weight.shape]
    statistics = layer_statistics(model, subject.batches[1:], stale) if stale else {}
    for cut in cuts:
        (rank, decomposition), layer = cut.setting, layers[cut.place]
        if sum(call.weights for call in cut.calls[cut.place]) < 0.8 * layer.weight.numel():
            if cut.place in statistics:
                decomposition = factoring.Decomposition(layer, statistics[cut.place])
            factors[cut.place] = decomposition.at(rank)
    return factors
