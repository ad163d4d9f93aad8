"""Rounding a model block by block with calibration text: collect the Hessians, rescale by AWQ, and round by GPTQ."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from shrinker.core.hooks import watching
from shrinker.layers.grids import EncodedTensor
from shrinker.loading.language.parts import EMBEDDING, Llama, block_path
from shrinker.passes.rounding.awq import AWQ_MAPPINGS, apply_scales, awq_scales, column_scales
from shrinker.passes.rounding.gptq import DAMPING, HessianFactor, round_by_gptq, round_to_nearest

FormatsOf = Callable[[str], tuple[str, ...]]
"""Returns the formats that a matrix is wanted in, by its name."""
Encodings = dict[str, dict[str, EncodedTensor]]
"""Tensors by name and by format."""

_BATCH_WINDOWS = 4
_MOST_TOKEN_NORM = 3  # times the median
_MOST_DAMPING = 1.5
_TIED_DAMPING = 0.1  # an embedding's row is looked up without any input, so it must stay nearer to its values
_FORMATS_WITHOUT_GPTQ = ("Q8_0", "F16")  # their error is too small to gain from it


@torch.no_grad()
def forward_in_place(model: Llama, block: nn.Module, hidden: Tensor) -> None:
    """Replace the hidden states by the block's output."""
    for batch in hidden.split(_BATCH_WINDOWS):
        batch.copy_(model.run_block(block, batch))


@torch.no_grad()
def collect_hessians(model: Llama, block: nn.Module, hidden: Tensor) -> dict[str, Tensor]:
    """Return the Hessian of each source in AWQ_MAPPINGS, and replace the hidden states by the block's output."""
    first_layers = {source: block.get_submodule(layers[0]) for source, layers in AWQ_MAPPINGS.items()}
    hessians = {}
    for source, layer in first_layers.items():
        columns = layer.get_parameter("weight").shape[1]
        hessians[source] = torch.zeros(columns, columns)
    with watching(first_layers, lambda inputs, _: inputs) as recorded:
        for batch in hidden.split(_BATCH_WINDOWS):
            batch.copy_(model.run_block(block, batch))
            for source, inputs in recorded.items():
                hessians[source] += _second_moment(inputs.pop())
    return hessians


def round_block(
    model: Llama, index: int, hidden: Tensor | None, formats_of: FormatsOf
) -> tuple[Encodings, dict[str, Tensor]]:
    """Return all of a block's tensors, and the AWQ scales that were applied to them.

    `hidden` is the block's input, and is replaced by its output. With None, weights go to the nearest level.
    """
    path = block_path(index)
    block = model.load_module(path)
    hessians: dict[str, Tensor] = {}
    scales: dict[str, Tensor] = {}
    if hidden is not None:
        hessians = collect_hessians(model, block, hidden)
        scales = awq_scales(model, block, hessians)
        apply_scales(block, scales)
    encodings: Encodings = {}
    for source, layers in AWQ_MAPPINGS.items():
        factor = None
        if hidden is not None:
            scale = column_scales(block, source, scales[source])
            hessians[source].div_(scale).div_(scale[:, None])  # now that of the rescaled inputs
            factor = HessianFactor.of(hessians.pop(source), _damping(len(scale), hidden))
        for layer in layers:
            name = f"{path}.{layer}.weight"
            encodings[name] = _round_matrix(block.get_parameter(f"{layer}.weight"), factor, formats_of(name))
    for name, tensor in block.state_dict().items():
        if tensor.ndim == 1:
            encodings[f"{path}.{name}"] = {"F32": EncodedTensor("F32", tensor)}
    return encodings, scales


@torch.no_grad()
def round_embedding_and_head(model: Llama, hidden: Tensor | None, formats_of: FormatsOf) -> Encodings:
    """Return the embedding and the head, which may be one matrix. `hidden` is the last block's output, or None."""
    is_tied = model.head == EMBEDDING
    factor = None
    if hidden is not None:
        norm = model.load_module("model.norm")
        width = hidden.shape[-1]
        hessian = torch.zeros(width, width)
        for batch in hidden.split(_BATCH_WINDOWS):
            hessian += _second_moment(norm(batch))
        factor = HessianFactor.of(hessian, _damping(width, hidden, _TIED_DAMPING if is_tied else DAMPING))
    encodings = {model.head: _round_matrix(model.read(model.head), factor, formats_of(model.head))}
    if not is_tied:
        encodings[EMBEDDING] = _round_matrix(model.read(EMBEDDING), None, formats_of(EMBEDDING))
    return encodings


def round_model(model: Llama, tokens: Tensor, formats_of: FormatsOf) -> Iterator[Encodings]:
    """Yield each block's tensors, and then the embedding and the head."""
    hidden = model.embed(tokens.cpu())
    for index in range(model.depth):
        encodings, _ = round_block(model, index, hidden, formats_of)
        yield encodings
    yield round_embedding_and_head(model, hidden, formats_of)


def _second_moment(inputs: Tensor) -> Tensor:
    """Return the sum of x xᵀ over the tokens. A window's first token can be 1000 times the others, so x is capped."""
    rows = inputs.flatten(0, -2)
    norms = rows.norm(dim=1, keepdim=True) + 1e-12
    rows = rows * (_MOST_TOKEN_NORM * norms.median() / norms).clamp(max=1)
    return rows.T @ rows


def _damping(columns: int, hidden: Tensor, least: float = DAMPING) -> float:
    """Return more damping the fewer tokens there are for each column, or GPTQ would fit the Hessian's noise."""
    tokens = hidden.shape[:-1].numel()
    return max(least, min(_MOST_DAMPING, columns / tokens))


def _round_matrix(weight: Tensor, factor: HessianFactor | None, formats: tuple[str, ...]) -> dict[str, EncodedTensor]:
    """Return a matrix in each of `formats`: by GPTQ if there is a factor, and otherwise to the nearest level."""
    by_format = {}
    for format in formats:
        if factor is None or format in _FORMATS_WITHOUT_GPTQ:
            by_format[format] = round_to_nearest(weight, format)
        else:
            by_format[format] = round_by_gptq(weight.detach().cpu(), factor, format)
    return by_format
