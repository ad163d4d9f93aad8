"""Rounding a model's parts with the help of calibration text: first AWQ's rescaling, and then GPTQ."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shrinker.core.hooks import watching
from shrinker.layers.grids import Stored
from shrinker.loading.language.parts import EMBEDDING, Llama, block_path
from shrinker.passes.rounding.gptq import DAMPING, Feedback, by_gptq, to_nearest

# A block's linear layers, by the module whose output channels they read. The order is that of the rescaling.
READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
    "self_attn.v_proj": ("self_attn.o_proj",),
    "mlp.up_proj": ("mlp.down_proj",),
}
TIED_DAMPING = 0.1
_WINDOWS = 4  # at a time

Formats = Callable[[str], tuple[str, ...]]
"""The formats that are wanted of a matrix, by its name."""
Versions = dict[str, dict[str, Stored]]
"""Tensors by name and by format."""


def second_moment(inputs: Tensor) -> Tensor:
    """The sum of x xᵀ over the tokens. A window's first token can be a thousand times the others, so it is capped."""
    rows = inputs.flatten(0, -2)
    norms = rows.norm(dim=1, keepdim=True) + 1e-12
    rows = rows * (3 * norms.median() / norms).clamp(max=1)
    return rows.T @ rows


@torch.no_grad()
def advance(model: Llama, block: nn.Module, hidden: Tensor, measuring: bool = True) -> dict[str, Tensor]:
    """Moves `hidden` through the block, in place. Returns the Hessians of the inputs, with the keys of READERS."""
    layers = {source: block.get_submodule(readers[0]) for source, readers in READERS.items() if measuring}
    hessians = {source: torch.zeros(2 * [layer.get_parameter("weight").shape[1]]) for source, layer in layers.items()}
    with watching(layers, lambda inputs, _: inputs) as seen:
        for windows in hidden.split(_WINDOWS):
            windows.copy_(model.through(block, windows))
            for source, inputs in seen.items():
                hessians[source] += second_moment(inputs.pop())
    return hessians


def damping_for(width: int, hidden: Tensor, least: float = DAMPING) -> float:
    """A Hessian from few tokens for its width is mostly noise beside its diagonal, and GPTQ would fit that noise."""
    return max(least, min(1.5, width / hidden[..., 0].numel()))


def balancing_scales(model: Llama, block: Any, hessians: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For each input channel, the factor by which its weights grow and its activations shrink (Lin et al., 2024).

    A group's error is about Σ (s w)² times Σ (x / s)², which is least for s = √(x / w). GPTQ then does
    a part of the same job, so only the root of that is taken.
    """
    scales = {}
    for source, readers in READERS.items():
        squares = [block.get_submodule(name).weight.square().mean(dim=0) for name in readers]
        weights = torch.stack([each / (each.mean() + 1e-30) for each in squares]).sum(dim=0)
        inputs = hessians[source].diagonal()
        if source == "self_attn.v_proj":  # several heads read the same values, and must share their scales
            shape = (model.config.num_key_value_heads, -1, block.self_attn.head_dim)
            weights, inputs = (each.reshape(shape).mean(dim=1).flatten() for each in (weights, inputs))
        ratio = ((inputs + 1e-12) / (weights + 1e-12)) ** 0.125
        scales[source] = (ratio / ratio.median()).clamp(1 / 8, 8)
    return scales


def by_column(block: Any, source: str, scale: Tensor) -> Tensor:
    if source != "self_attn.v_proj":
        return scale
    attention = block.self_attn
    return scale.view(-1, attention.head_dim).repeat_interleave(attention.num_key_value_groups, dim=0).flatten()


def rescale(block: Any, scales: Mapping[str, Tensor]) -> None:
    """In place. The block computes what it did before, because each source takes the inverse of its readers' scale."""
    for source, scale in scales.items():
        for parameter in block.get_submodule(source).parameters():
            parameter /= scale if parameter.ndim == 1 else scale[:, None]
        for name in READERS[source]:
            block.get_submodule(name).weight *= by_column(block, source, scale)


def rounded_block(
    model: Llama, index: int, hidden: Tensor | None, formats: Formats
) -> tuple[Versions, dict[str, Tensor]]:
    """All its tensors, and the scales that are in them. `hidden` moves through it. With None, the rounding is plain."""
    path, block = block_path(index), model.part(block_path(index))
    hessians = {} if hidden is None else advance(model, block, hidden)
    scales = balancing_scales(model, block, hessians) if hessians else {}
    rescale(block, scales)
    versions: Versions = {}
    for source, readers in READERS.items():
        feedback = None
        if hidden is not None:
            columns = by_column(block, source, scales[source])
            feedback = Feedback.of(
                hessians.pop(source).div_(columns).div_(columns[:, None]), damping_for(len(columns), hidden)
            )
        for name in (f"{reader}.weight" for reader in readers):
            versions[f"{path}.{name}"] = _versions(block.get_parameter(name), feedback, formats(f"{path}.{name}"))
    vectors = {f"{path}.{name}": each for name, each in block.state_dict().items() if each.ndim == 1}
    return versions | {name: {"F32": Stored("F32", each)} for name, each in vectors.items()}, scales


@torch.no_grad()
def rounded_ends(model: Llama, hidden: Tensor | None, formats: Formats) -> Versions:
    """The embedding and the head, which may be one matrix. `hidden` is the last block's output."""
    feedback: dict[str, Feedback] = {}
    if hidden is not None:
        norm, is_tied = model.part("model.norm"), model.head == EMBEDDING
        hessian = torch.zeros(2 * [hidden.shape[-1]])
        for windows in hidden.split(_WINDOWS):
            hessian += second_moment(norm(windows))
        # Looking up a row has no input to adapt to, so a tied matrix is allowed to stray less from its values.
        damping = damping_for(len(hessian), hidden, TIED_DAMPING if is_tied else DAMPING)
        feedback = {model.head: Feedback.of(hessian, damping)}
    return {name: _versions(model.read(name), feedback.get(name), formats(name)) for name in {EMBEDDING, model.head}}


def _versions(weight: Tensor, feedback: Feedback | None, formats: tuple[str, ...]) -> dict[str, Stored]:
    """Eight bits and more have nothing to gain from GPTQ."""
    return {
        format: to_nearest(weight, format)
        if feedback is None or format in ("Q8_0", "F16")
        else by_gptq(weight.detach().cpu(), feedback, format)
        for format in formats
    }


def rounded_parts(model: Llama, tokens: Tensor | None, formats: Formats) -> Iterator[Versions]:
    """Block after block, and then the ends."""
    hidden = None if tokens is None else model.embed(tokens.cpu())
    for index in range(model.depth):
        yield rounded_block(model, index, hidden, formats)[0]
    yield rounded_ends(model, hidden, formats)
