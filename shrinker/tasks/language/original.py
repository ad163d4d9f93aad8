"""Exporting the 16-bit file that every candidate is compared with, and checking it against transformers."""

import copy
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from shrinker.core import CourseError
from shrinker.core.allocator import release_freed_memory
from shrinker.layers.grids import EncodedTensor
from shrinker.loading.language.parts import EMBEDDING, is_in_block
from shrinker.loading.language.text_model import text_weights
from shrinker.runtimes.llama_cpp.file import write_float16_gguf
from shrinker.runtimes.llama_cpp.session import GgufModel
from shrinker.tasks.language.inputs import LanguageJob

_CHECKED_WINDOWS = 2
_COMPARED_POSITIONS = 32  # at a time, since with Gemma's vocabulary the logits of one position take 1 MB
# Float16 stays far below both. A model that is unsure of every token has a small divergence even when it is wrong.
_MOST_DIVERGENCE = 0.01
_MOST_LOGIT_ERROR = 0.05
_NEAR_CHANCE = 0.85  # of the cross-entropy of a uniform guess
_LARGEST_EXPONENT = 700  # that math.exp takes without overflow
MOST_TOY_WEIGHTS = 10**7  # in the blocks. Smaller models are often left untrained, to try the command out
CAUSES_OF_CHANCE = (
    "Check that the weights are trained, that the tokenizer is the model's own, and that the text suits it."
)


def export_checked(job: LanguageJob, path: Path) -> None:
    """Write the original in 16 bits, and refuse unless llama.cpp gets the logits from it that transformers gets."""
    windows = job.text.validation.head(_CHECKED_WINDOWS)
    expected = _transformers_logits(job, windows.tokens)
    if not all(logits.isfinite().all() for logits in expected):
        raise CourseError(f"{job.name} gives NaN in transformers.\nLoad an intact checkpoint.")
    loss = windows.losses([expected]).mean().item()
    if is_near_chance(job, loss) and not _is_toy(job):
        perplexity = math.exp(min(loss, _LARGEST_EXPONENT))
        raise CourseError(
            f"{job.name} has a perplexity of {perplexity:,.0f} on {job.text.name}, and guessing gives "
            f"{job.vocabulary.size:,}, so no loss could be measured.\n{CAUSES_OF_CHANCE}"
        )
    release_freed_memory()
    write_float16_gguf(path, job.model, job.vocabulary)
    with GgufModel(path, context=windows.tokens.shape[1] + 1) as file:
        _require_same_logits(job, expected, (file(window[None])[0] for window in windows.tokens))


def is_near_chance(job: LanguageJob, cross_entropy: float) -> bool:
    """Return whether a loss is hardly better than that of guessing."""
    return cross_entropy > _NEAR_CHANCE * math.log(job.vocabulary.size)


def _is_toy(job: LanguageJob) -> bool:
    block_weights = sum(math.prod(shape) for name, shape in job.model.shapes.items() if is_in_block(name))
    return block_weights < MOST_TOY_WEIGHTS


def load_network(job: LanguageJob, config: Any, weights: dict[str, Tensor]) -> Any:
    """Return a model in transformers, in the type of float that its weights have.

    transformers is given the weights and not the folder, since it would add an adapter there a second time.
    """
    network = type(job.model.skeleton).from_pretrained(
        None, config=copy.deepcopy(config), state_dict=weights, dtype=job.model.read(EMBEDDING).dtype
    )
    return network.eval()


@torch.no_grad()
def _transformers_logits(job: LanguageJob, tokens: Tensor) -> Tensor:
    """Return the logits that transformers computes from the stored files, with one block in float32 at a time."""
    network = load_network(job, job.config, _stored_tensors(job))

    def widen(block: nn.Module, _: object) -> None:
        block.float()

    def discard(block: nn.Module, *_: object) -> None:
        block.to("meta")
        release_freed_memory()  # the whole original is mapped, so this is when a search needs the most memory

    for block in (*network.model.layers, network.model.norm):
        block.register_forward_pre_hook(widen)
        block.register_forward_hook(discard)
    embedded = network.get_input_embeddings()(tokens).float()
    hidden = network.model(inputs_embeds=embedded, use_cache=False).last_hidden_state
    head = EncodedTensor("F32", network.get_output_embeddings().weight)
    logits = hidden.new_empty(*tokens.shape, len(head.data))
    for index, window in enumerate(hidden):
        logits[index] = head.linear(window)
    return logits


def _stored_tensors(job: LanguageJob) -> dict[str, Tensor]:
    """Return all that the weight files hold, so that the check does not rely on our own choice of tensors."""
    tensors = {}
    for path in job.files:
        tensors.update(load_file(path))
    return text_weights(tensors)


def _require_same_logits(job: LanguageJob, expected: Tensor, found_by_window: Iterable[Tensor]) -> None:
    sums = torch.zeros(3)
    for window, found in zip(expected, found_by_window, strict=True):
        sums += sum(map(_summed_differences, window.split(_COMPARED_POSITIONS), found.split(_COMPARED_POSITIONS)))
    summed_divergence, squared_error, squared_spread = sums.tolist()
    divergence = summed_divergence / expected.shape[:2].numel()
    error = math.sqrt(squared_error / max(squared_spread, 1e-24))
    if not (divergence <= _MOST_DIVERGENCE and error <= _MOST_LOGIT_ERROR):
        raise CourseError(
            f"{job.name} gives other logits in llama.cpp than in transformers: they differ by {error:.0%}, "
            f"with a KL divergence of {divergence:.2g}.\n"
            "Its config may have a setting that GGUF cannot hold, or its activations overflow float16. "
            "Name another model."
        )


def _summed_differences(expected: Tensor, found: Tensor) -> Tensor:
    """Return the KL divergence, the squared error and the squared spread of the logits, summed over positions."""
    divergence = F.kl_div(found.log_softmax(dim=1), expected.softmax(dim=1), reduction="sum")
    spread = expected - expected.mean(dim=1, keepdim=True)
    return torch.stack([divergence, (found - expected).square().sum(), spread.square().sum()])
