"""The pass that removes channels. `narrowing.py` chooses them, and refits the layers that read them."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import nn

from shrinker import tuning
from shrinker.core.modules import weighted_layers
from shrinker.core.words import counted
from shrinker.layers import factored
from shrinker.layers.calls import Call
from shrinker.passes import narrowing
from shrinker.passes.base import Context, Cut, Site, nearest_multiple


class ChannelPruning:
    name = "channel pruning"
    needs_statistics = True
    probe_examples = 1

    def sites(self, context: Context) -> Iterator[Site]:
        """Yield each group of layers that must lose the same channels."""
        for group in narrowing.coupled_groups(context.model, context.batches[0][:2]):
            yield Site([part.name for part in group.parts], partial(self._cuts, context, group))

    def apply(self, model: nn.Module, cuts: Sequence[Cut], context: Context) -> nn.Module:
        return narrowing.narrow(model, [cut.setting for cut in cuts], context.statistics)

    def describe(self, original: nn.Module, model: nn.Module) -> str | None:
        widths = {name: len(layer.weight) for name, layer in weighted_layers(model).items()}
        for name in factored.describe(model):
            last_factor = list(model.get_submodule(name).children())[-1]
            widths[name] = len(last_factor.get_parameter("weight"))
        layers = before = after = 0
        for name, layer in weighted_layers(original).items():
            if name in widths and widths[name] < len(layer.weight):
                layers += 1
                before += len(layer.weight)
                after += widths[name]
        return f"{counted(layers, 'layer')}, from {before:,} to {after:,} channels" if layers else None

    def _cuts(self, context: Context, group: narrowing.Group) -> list[Cut]:
        multiple = max(1, context.channel_multiple // group.unit_width)
        sizes = {nearest_multiple(group.size * fraction, multiple) for fraction in tuning.KEPT_CHANNEL_FRACTIONS}
        removed_counts = sorted(group.size - size for size in sizes if size < group.size)
        running_parts = [part for part in group.parts if part.name in context.calls]
        cuts = []
        for units, error in narrowing.elimination(context.model, group, context.statistics, removed_counts):
            calls = {part.name: context.calls[part.name] for part in running_parts}
            for part in running_parts:  # a layer can be in a group twice, with its inputs and with its outputs
                calls[part.name] = [_narrower(call, part.axis, len(part.of(units))) for call in calls[part.name]]
            cuts.append(Cut(self.name, group.name, (group, units), calls, error))
        return cuts


def _narrower(call: Call, axis: str | int, removed: int) -> Call:
    is_depthwise = 1 < call.groups == call.outputs
    if is_depthwise:
        return call._replace(inputs=call.inputs - removed, outputs=call.outputs - removed, groups=call.groups - removed)
    if axis == "in":
        return call._replace(inputs=call.inputs - removed)
    return call._replace(outputs=call.outputs - removed)
