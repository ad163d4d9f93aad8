"""The pass that replaces a layer by two or three thinner ones. `factoring.py` computes the factors."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn

from shrinker import tuning
from shrinker.core.words import counted
from shrinker.layers import factored
from shrinker.layers.calls import Call
from shrinker.layers.factored import Factored, Rank
from shrinker.passes import factoring
from shrinker.passes.base import Context, Cut, Site, nearest_multiple
from shrinker.passes.statistics import layer_statistics, plain_layers


class LowRank:
    name = "low rank"
    needs_statistics = True
    probe_examples = 1

    def sites(self, context: Context) -> Iterator[Site]:
        """Yield each standard layer that is wide enough. A factor is left to pruning, which lowers its rank."""
        factors = {part for layer in context.model.modules() if isinstance(layer, Factored) for part in layer}
        for name, layer in plain_layers(context.model).items():
            is_standard = type(layer) in (nn.Conv2d, nn.Linear) and layer not in factors
            runs_once = len(context.calls.get(name, ())) == 1
            if is_standard and runs_once and min(layer.weight.shape[:2]) >= 2 * context.channel_multiple:
                yield Site([name], partial(self._cuts, context, name))

    def apply(self, model: nn.Module, cuts: Sequence[Cut], context: Context) -> nn.Module:
        """A layer that has lost channels meanwhile is decomposed again, and left whole if its rank no longer saves."""
        layers = plain_layers(model)
        narrowed = []
        for cut in cuts:
            _, decomposition = cut.setting
            if layers[cut.site].weight.shape != decomposition.layer.weight.shape:
                narrowed.append(cut.site)
        new_statistics = layer_statistics(model, context.batches[1:], narrowed) if narrowed else {}
        factors = {}
        for cut in cuts:
            rank, decomposition = cut.setting
            layer = layers[cut.site]
            weights = sum(call.weights for call in cut.calls[cut.site])
            if weights < tuning.MOST_FACTORED_WEIGHTS * layer.weight.numel():
                if cut.site in new_statistics:
                    decomposition = factoring.Decomposition(layer, new_statistics[cut.site])
                factors[cut.site] = decomposition.at(rank)
        return factoring.factor(model, factors)

    def describe(self, original: nn.Module, model: nn.Module) -> str | None:
        layers = factored.describe(model).keys() - factored.describe(original).keys()
        return f"{counted(len(layers), 'layer')} factored" if layers else None

    def _cuts(self, context: Context, name: str) -> list[Cut]:
        statistics = context.statistics[name]
        if statistics.moments.ndim == 1:  # the layer has too many inputs for a full matrix of them
            return []
        decomposition = factoring.Decomposition(plain_layers(context.model)[name], statistics)
        (call,) = context.calls[name]
        options = dict(_factor_calls(call, fraction, context.channel_multiple) for fraction in tuning.RANK_FRACTIONS)
        return [
            Cut(self.name, name, (rank, decomposition), {name: calls}, decomposition.error(rank))
            for rank, calls in options.items()
        ]


def _factor_calls(call: Call, fraction: float, multiple: int) -> tuple[Rank, list[Call]]:
    """Return a rank for a layer, and the calls of its factors: the SVD's two, or Tucker-2's three."""
    pointwise: Any = {"kernel": (1, 1), "stride": (1, 1)} if call.kernel else {}
    if math.prod(call.kernel) == 1:
        rank = nearest_multiple(fraction * call.inputs * call.outputs / (call.inputs + call.outputs), multiple)
        return rank, [call._replace(outputs=rank), call._replace(inputs=rank, size=call.output_size, **pointwise)]
    outputs = nearest_multiple(fraction * call.outputs, multiple)
    inputs = nearest_multiple(fraction * call.inputs, multiple)
    return (outputs, inputs), [
        call._replace(outputs=inputs, **pointwise),
        call._replace(inputs=inputs, outputs=outputs),
        call._replace(inputs=outputs, size=call.output_size, **pointwise),
    ]
