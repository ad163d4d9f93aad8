"""What flows into each layer, and how much the answer depends on what flows out of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shrinker import tuning
from shrinker.core.devices import seeded
from shrinker.core.modules import autocast, channels_last, sharing_tensors, weighted_layers

_ROWS_PER_BATCH = 2048
_WIDEST = 4096


@dataclass(frozen=True)
class Statistics:
    """An error D in a layer's weights costs about trace(S D M Dᵀ) in KL divergence, up to a factor."""

    moments: Tensor
    """M: the mean product of each pair of input channels, with a ridge that keeps it invertible.

    A layer with very many inputs, as after flattening, has only M's diagonal. It is pruned without a refit.
    """
    sensitivity: Tensor
    """S's diagonal: the mean squared gradient of each output channel, which is its Fisher information."""

    def weighted(self, weight: Tensor) -> Tensor:
        """The weights as outputs x taps x inputs, with each output scaled by how much it matters."""
        return self.sensitivity.sqrt()[:, None, None] * by_tap(weight)


def by_tap(weight: Tensor) -> Tensor:
    return weight.detach().reshape(*weight.shape[:2], -1).transpose(1, 2).float().cpu()


def plain_layers(model: nn.Module) -> dict[str, nn.Conv2d | nn.Linear]:
    """Those in which every output mixes all the inputs."""
    return {name: layer for name, layer in weighted_layers(model).items() if getattr(layer, "groups", 1) == 1}


def layer_statistics(
    model: nn.Module, batches: Sequence[Tensor], names: Sequence[str] | None = None
) -> dict[str, Statistics]:
    """From one forward and one backward pass. No labels are needed: they are drawn from the model's own answers."""
    model = sharing_tensors(model).eval().requires_grad_(False)
    layers = {name: layer for name, layer in plain_layers(model).items() if names is None or name in names}
    moments: dict[str, Tensor] = {}
    gradients: dict[str, Tensor] = {}
    counts: Counter[str] = Counter()

    def note(name: str, inputs: Tensor, outputs: Tensor) -> None:
        def note_gradient(gradient: Tensor) -> None:
            gradients[name] = gradients.get(name, 0) + _rows(layers[name], gradient).float().square().sum(dim=0)

        if outputs.requires_grad:
            rows = _rows(layers[name], inputs.detach())
            rows = rows[torch.randperm(len(rows))[:_ROWS_PER_BATCH]].float()
            width = rows.shape[1]
            if name not in moments:
                moments[name] = rows.new_zeros((width,) if width > _WIDEST else (width, width))
            if width > _WIDEST:
                moments[name] += rows.square().sum(dim=0)
            else:
                moments[name].addmm_(rows.T, rows)
            counts[name] += len(rows)
            outputs.register_hook(note_gradient)

    for name, layer in layers.items():
        layer.register_forward_hook(lambda _, inputs, outputs, name=name: note(name, inputs[0], outputs))
    with seeded(), torch.enable_grad():
        for images in batches:
            with autocast(model):
                logits = model(channels_last(images, model).requires_grad_()).float() / tuning.TEMPERATURE
            drawn = logits.detach().softmax(dim=1).cpu().multinomial(1)[:, 0]
            F.cross_entropy(logits, drawn.to(logits.device), reduction="sum").backward()
    return {
        name: _damped(moments[name].cpu(), gradients[name].cpu(), counts[name]) for name in layers if name in gradients
    }


def _rows(layer: nn.Module, tensor: Tensor) -> Tensor:
    """One row of channels for each pixel or token."""
    return (tensor.movedim(1, -1) if isinstance(layer, nn.Conv2d) else tensor).flatten(0, -2)


def _damped(moments: Tensor, gradients: Tensor, rows: int) -> Statistics:
    """With few rows for its channels, least squares would fit those rows and nothing else."""
    moments /= rows
    if moments.ndim == 2:
        diagonal = moments.diagonal()
        diagonal += (
            (0.01 + 0.05 * len(moments) / rows) * diagonal + 1e-3 * diagonal.median() + 1e-8 * diagonal.mean() + 1e-12
        )
    return Statistics(moments, gradients + 0.01 * gradients.mean() + 1e-20)
