"""The KL divergence that each matrix would add in each format, from one backward pass.

To second order it is half the mean square of the change in the log-likelihood, with labels that are drawn from the
model itself (the Fisher information). At a token, that change is the gradient at the layer's output times its error.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shrinker.core.hooks import watching
from shrinker.layers.grids import Stored
from shrinker.loading.language.parts import EMBEDDING, Llama, block_path
from shrinker.passes.rounding.calibration import advance

Costs = dict[str, dict[str, float]]
"""In nats for a token, by matrix and by format."""
VersionsOf = Callable[[str], Mapping[str, Stored]]


def predicted_costs(
    model: Llama, tokens: Tensor, block_at: Callable[[int], nn.Module], versions: VersionsOf, seed: int
) -> Costs:
    """`block_at(index)` is the float block that was rounded. Only the blocks' inputs are kept between the passes."""
    hidden, inputs = model.embed(tokens), []
    for index in range(model.depth):
        inputs.append(hidden.clone())
        advance(model, block_at(index), hidden, measuring=False)
    sums: Costs = defaultdict(lambda: defaultdict(float))
    gradient = _back_through_head(model, hidden, versions(model.head), sums[model.head], seed)
    for index in reversed(range(model.depth)):
        _back_through_block(model, block_at(index), block_path(index), inputs.pop(), gradient, versions, sums)
    for format, stored in versions(EMBEDDING).items():
        errors = stored.values(tokens.flatten()) - model.embed(tokens.flatten())
        sums[EMBEDDING][format] += _half_square(gradient.flatten(0, 1), errors)
    return {name: {format: each / tokens.numel() for format, each in sums[name].items()} for name in model.matrices}


def _back_through_head(
    model: Llama, hidden: Tensor, versions: Mapping[str, Stored], sums: dict[str, float], seed: int
) -> Tensor:
    """The head's own divergence is measured exactly."""
    norm, head, gradients = model.part("model.norm"), Stored("F32", model.read(model.head)), []
    generator = torch.Generator().manual_seed(seed)
    for window in hidden:
        normed = norm(window.requires_grad_())
        with torch.no_grad():
            chances = head.times(normed).softmax(dim=-1)
            for format, stored in versions.items():
                sums[format] += F.kl_div(stored.times(normed).log_softmax(dim=-1), chances, reduction="sum").item()
            chances[torch.arange(len(chances)), chances.multinomial(1, generator=generator)[:, 0]] -= 1
            pieces = zip(chances.split(4096, dim=1), head.data.split(4096), strict=True)
            at_norm = torch.stack([share @ rows.float() for share, rows in pieces]).sum(dim=0)
        gradients.append(torch.autograd.grad(normed, window, at_norm)[0])
    return torch.stack(gradients)


def _back_through_block(
    model: Llama, block: nn.Module, path: str, inputs: Tensor, gradient: Tensor, versions: VersionsOf, sums: Costs
) -> None:
    """Turns `gradient` from that of the block's output into that of its input, in place."""
    layers = {f"{path}.{name}.weight": each for name, each in block.named_modules() if isinstance(each, nn.Linear)}
    with watching(layers, lambda x, output: (x.detach(), output)) as seen:
        output = model.through(block, inputs.requires_grad_())
    at_input, *at_outputs = torch.autograd.grad(output, [inputs, *(seen[name][0][1] for name in layers)], gradient)
    for (name, layer), at_output in zip(layers.items(), at_outputs, strict=True):
        for format, stored in versions(name).items():
            sums[name][format] += _half_square(at_output, seen[name][0][0] @ (stored.values() - layer.weight).T)
    gradient.copy_(at_input)  # not sooner: the last layer's gradient is this very tensor


def _half_square(gradient: Tensor, errors: Tensor) -> float:
    return float((gradient * errors).sum(dim=-1).square().sum()) / 2
