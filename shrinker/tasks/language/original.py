"""The 16-bit file that every candidate is compared with. It is first compared with the model in transformers."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from shrinker.core import CourseError
from shrinker.core.allocator import release_freed_memory
from shrinker.layers.grids import Stored
from shrinker.loading.language.parts import EMBEDDING
from shrinker.runtimes.llama_cpp.file import write_in_16_bits
from shrinker.runtimes.llama_cpp.session import GgufModel
from shrinker.tasks.language.inputs import LanguageJob

_CHECKED_WINDOWS = 2
# Float16 stays far below both. A model that is unsure of every token has a small divergence even when it is wrong.
_MOST_DIVERGENCE, _MOST_LOGIT_ERROR = 0.01, 0.05
_NEAR_CHANCE = 0.85  # of the cross-entropy of a uniform guess
_MOST_TOY_WEIGHTS = 10**7  # in the blocks. Smaller models are often left untrained, to try the command out
CAUSES_OF_CHANCE = (
    "Check that the weights are trained, that the tokenizer is the model's own, and that the text suits it."
)


def export_checked(job: LanguageJob, path: Path) -> None:
    """Write the original in 16 bits, and refuse unless llama.cpp gets the logits from it that transformers gets."""
    windows = job.text.validation.head(_CHECKED_WINDOWS)
    expected = _transformers_logits(job, windows.tokens).flatten(0, 1)
    if not expected.isfinite().all():
        raise CourseError(f"{job.name} gives NaN in transformers.\nLoad an intact checkpoint.")
    loss = F.cross_entropy(expected, windows.labels.flatten()).item()
    if is_near_chance(job, loss) and not _is_toy(job):
        raise CourseError(
            f"{job.name} has a perplexity of {math.exp(min(loss, 700)):,.0f} on {job.text.name}, and guessing gives "
            f"{job.vocabulary.size:,}, so no loss could be measured.\n{CAUSES_OF_CHANCE}"
        )
    release_freed_memory()
    write_in_16_bits(path, job.model, job.vocabulary)
    with GgufModel(path, context=windows.tokens.shape[1] + 1) as file:
        found = file(windows.tokens).flatten(0, 1)
    _require_same_logits(job, expected, found)


def is_near_chance(job: LanguageJob, cross_entropy: float) -> bool:
    return cross_entropy > _NEAR_CHANCE * math.log(job.vocabulary.size)


def _is_toy(job: LanguageJob) -> bool:
    return sum(math.prod(shape) for name, shape in job.model.shapes.items() if ".layers." in name) < _MOST_TOY_WEIGHTS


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
    """Let transformers read the config and every stored tensor, and compute in float32, a block at a time."""
    network = load_network(
        job, job.config, {name: tensor for path in job.files for name, tensor in load_file(path).items()}
    )

    def widen(block: nn.Module, _: object) -> None:
        block.float()

    def discard(block: nn.Module, *_: object) -> None:
        block.to("meta")

    for block in (*network.model.layers, network.model.norm):
        block.register_forward_pre_hook(widen)
        block.register_forward_hook(discard)
    embedded = network.get_input_embeddings()(tokens).float()
    hidden = network.model(inputs_embeds=embedded, use_cache=False).last_hidden_state
    return Stored("F32", network.get_output_embeddings().weight).times(hidden)


def _require_same_logits(job: LanguageJob, expected: Tensor, found: Tensor) -> None:
    divergence = F.kl_div(found.log_softmax(dim=1), expected.softmax(dim=1), reduction="batchmean").item()
    error = float((found - expected).norm() / (expected - expected.mean(dim=1, keepdim=True)).norm().clamp(min=1e-12))
    if not (divergence <= _MOST_DIVERGENCE and error <= _MOST_LOGIT_ERROR):
        raise CourseError(
            f"{job.name} gives other logits in llama.cpp than in transformers: they differ by {error:.0%}, "
            f"with a KL divergence of {divergence:.2g}.\n"
            "Its config may have a setting that GGUF cannot hold, or its activations overflow float16. "
            "Name another model."
        )
