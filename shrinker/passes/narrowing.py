"""Removing the channels that the next layer misses least, and refitting that layer by least squares.

This is the Optimal Brain Surgeon (Hassibi and Stork, 1992) for whole channels, as in He, Zhang and Sun (2017).
Torch-Pruning (Fang et al., 2023) says which channels must go together.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shrinker.core.devices import device_of, views_may_copy
from shrinker.core.modules import sharing_tensors
from shrinker.layers.changes import recorded
from shrinker.layers.sizes import HEAD_COUNTS, HEAD_WIDTHS
from shrinker.passes.statistics import Statistics, by_tap, plain_layers

_RESIZABLE = (nn.Conv2d, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm, nn.PReLU, nn.Parameter)
"""What a checkpoint can build again at another width."""


@dataclass(frozen=True)
class Part:
    """One axis of a layer, or of a lone parameter. Its `places` belong to the group's units that `units` name."""

    name: str
    axis: str | int
    """"in", "out", or a parameter's dimension."""
    places: Tensor
    units: Tensor

    def of(self, removed: Tensor) -> Tensor:
        return self.places[torch.isin(self.units, removed)]


@dataclass(frozen=True)
class Group:
    """Channels that are coupled: `size` units of `unit_width` channels each, such as the heads of `attention`."""

    name: str
    size: int
    unit_width: int
    parts: tuple[Part, ...]
    attention: str | None = None


def coupled_groups(model: nn.Module, images: Tensor) -> list[Group]:
    """Torch-Pruning can be wrong about an unusual step, so run a narrowed model before you rely on it."""
    import torch_pruning

    model = sharing_tensors(model).eval().requires_grad_(True)
    graph = torch_pruning.DependencyGraph()
    with torch.enable_grad(), views_may_copy():
        graph.build_dependency(model, images.to(device_of(model)), forward_fn=lambda net, x: net(x), verbose=False)
    names: dict[Any, str] = {each: name for name, each in (*model.named_modules(), *model.named_parameters())}
    groups = (_group(graph, found, names, model) for found in graph.get_all_groups())
    return list({group.name: group for group in groups if group}.values())


def _group(graph: Any, found: Any, names: Mapping[Any, str], model: nn.Module) -> Group | None:
    readers = [dependency.target.module for dependency, _ in found if _reads(graph, dependency)]
    readers = [layer for layer in readers if layer in names]
    attends = any(re.search("Softmax|ScaledDotProduct", type(each.dep.target.grad_fn).__name__) for each in found)
    attention = _attention_around(names[found[0].dep.target.module], model) if attends and len(readers) == 1 else None
    if attention:  # seen from the layer that reads them, a head's channels lie side by side
        pruner = graph.get_pruner_of_module(readers[0])
        found = graph.get_pruning_group(readers[0], pruner.prune_in_channels, range(readers[0].weight.shape[1]))
    items = [item for item in found if item.dep.target.module in names]
    layers, width = [item.dep.target.module for item in items], len(found[0].idxs)
    size = _heads(model.get_submodule(attention)) if attention else width // math.lcm(*map(_slices, layers))
    if not readers or size < 2 or not all(isinstance(layer, _RESIZABLE) for layer in layers):
        return None  # no layer reads the classes
    unit_of = torch.arange(width) // (width // size) if attention else torch.arange(width) % size
    parts = (
        Part(names[layer], _axis(graph, item.dep), torch.tensor(item.idxs), unit_of[item.root_idxs])
        for layer, item in zip(layers, items, strict=True)
    )
    return Group(attention or names[layers[0]], size, width // size, tuple(parts), attention)


def _slices(layer: object) -> int:
    """A grouped convolution or a GroupNorm must lose the same channels from each of its groups."""
    if isinstance(layer, nn.Conv2d) and not _is_depthwise(layer):
        return layer.groups
    return layer.num_groups if isinstance(layer, nn.GroupNorm) else 1


def _is_depthwise(layer: object) -> bool:
    return isinstance(layer, nn.Conv2d) and 1 < layer.groups == layer.out_channels


def _reads(graph: Any, dependency: Any) -> bool:
    return not (graph.is_out_channel_pruning_fn(dependency.handler) or _is_depthwise(dependency.target.module))


def _axis(graph: Any, dependency: Any) -> str | int:
    if isinstance(dependency.target.module, nn.Parameter):
        return int(dependency.target.pruning_dim)
    return "in" if _reads(graph, dependency) else "out"


def _heads(layer: nn.Module) -> int:
    return next((getattr(layer, key) for key in HEAD_COUNTS if isinstance(getattr(layer, key, None), int)), 0)


def _attention_around(name: str, model: nn.Module) -> str | None:
    while name := name.rpartition(".")[0]:
        if _heads(model.get_submodule(name)):
            return name
    return None


def elimination(
    model: nn.Module, group: Group, statistics: Mapping[str, Statistics], counts: Sequence[int]
) -> list[tuple[Tensor, float]]:
    """For each of `counts`, which rise: the units to remove, and the error that the refitted layers are left with."""
    layers = plain_layers(model)
    readers = [
        (_Reader if statistics[part.name].moments.ndim == 2 else _WideReader)(
            part, statistics[part.name], layers[part.name].weight
        )
        for part in group.parts
        if part.axis == "in" and part.name in statistics
    ]
    removed, error, results = torch.zeros(0, dtype=torch.long), 0.0, []
    for count in counts if readers else ():
        while len(removed) < count:
            costs = torch.zeros(group.size).index_fill(0, removed, torch.inf)
            for reader in readers:
                costs.index_add_(0, reader.part.units, reader.costs())
            # Only a few at a time, since each of two twins looks needless while the other is there.
            cheapest = costs.argsort()[: min(count - len(removed), max(1, group.size // 32))]
            error += sum(reader.remove(reader.part.of(cheapest)) for reader in readers)
            removed = torch.cat([removed, cheapest])
        results.append((removed, error))
    return results


class _Reader:
    """A layer that reads the group's channels, while they go one after another."""

    def __init__(self, part: Part, statistics: Statistics, weight: Tensor) -> None:
        self.part, self.weight = part, statistics.weighted(weight).flatten(0, 1)
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(statistics.moments))

    def costs(self) -> Tensor:
        """1 / inverse[c, c] is the part of channel c that the other channels cannot predict."""
        return (self.weight.square().sum(dim=0) / self.inverse.diagonal().clamp(min=1e-30))[self.part.places]

    def remove(self, places: Tensor) -> float:
        gone, rows = self.weight[:, places], self.inverse[places]
        solved = torch.linalg.inv(rows[:, places])
        self.weight.addmm_(gone, solved @ rows, alpha=-1)
        self.inverse.addmm_(rows.T, solved @ rows, alpha=-1)
        return max(0.0, float((gone @ solved * gone).sum()))


class _WideReader:
    """One whose inputs are taken to be independent."""

    def __init__(self, part: Part, statistics: Statistics, weight: Tensor) -> None:
        self.part, self.errors = part, statistics.weighted(weight).square().sum(dim=(0, 1)) * statistics.moments

    def costs(self) -> Tensor:
        return self.errors[self.part.places]

    def remove(self, places: Tensor) -> float:
        return float(self.errors[places].sum())


def refitted(weight: Tensor, moments: Tensor, removed: Tensor) -> Tensor:
    """Weights without the `removed` inputs, whose work the others take over as well as least squares can."""
    kept = _without(removed, len(moments))
    prediction = torch.cholesky_solve(moments[kept][:, removed], torch.linalg.cholesky(moments[kept][:, kept])).T
    taps = by_tap(weight)
    fitted = (taps[..., kept] + taps[..., removed] @ prediction).transpose(1, 2)
    return fitted.reshape(len(weight), len(kept), *weight.shape[2:]).contiguous().to(weight)


def narrow(
    model: nn.Module, removals: Sequence[tuple[Group, Tensor]], statistics: Mapping[str, Statistics]
) -> nn.Module:
    """A model without these units of these groups. It shares the tensors that stay as they were."""
    narrower = sharing_tensors(model)
    gone: dict[tuple[str, str | int], list[Tensor]] = defaultdict(list)
    for group, units in removals:
        for part in group.parts:
            gone[part.name, part.axis].append(part.of(units))
        if group.attention:
            _count_heads_again(narrower.get_submodule(group.attention), group.size, group.size - len(units))
    for (name, axis), places in gone.items():
        if len(removed := torch.cat(places).unique()):
            _remove(narrower, name, axis, removed, statistics.get(name))
    return recorded("resize", model, narrower)


def _count_heads_again(attention: nn.Module, before: int, after: int) -> None:
    for key in (*HEAD_COUNTS, *HEAD_WIDTHS):
        if isinstance(size := getattr(attention, key, None), int):
            setattr(attention, key, size * after // before)


@torch.no_grad()
def _remove(model: nn.Module, name: str, axis: str | int, removed: Tensor, statistics: Statistics | None) -> None:
    from torch_pruning import ops
    from torch_pruning.pruner.function import PrunerBox

    if isinstance(axis, int):
        owner, _, key = name.rpartition(".")
        tensor = model.get_parameter(name)
        kept = _without(removed, tensor.shape[axis]).to(tensor.device)
        setattr(model.get_submodule(owner), key, nn.Parameter(tensor.index_select(axis, kept)))
        return
    layer: Any = model.get_submodule(name)
    pruner = PrunerBox[ops.module2type(layer)]
    moments = statistics.moments if axis == "in" and statistics else torch.zeros(0)
    fitted = refitted(layer.weight, moments, removed) if moments.ndim == 2 else None
    (pruner.prune_in_channels if axis == "in" else pruner.prune_out_channels)(layer, removed.tolist())
    if fitted is not None:
        layer.weight = nn.Parameter(fitted)


def _without(removed: Tensor, count: int) -> Tensor:
    return torch.ones(count, dtype=torch.bool).index_fill(0, removed, False).nonzero()[:, 0]
