"""Measuring how well a language model predicts, and letting it generate."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from course_utils.measure import batch_logits
from shrinker.core import CourseError
from shrinker.core.devices import device_of
from shrinker.core.modules import evaluating
from shrinker.loading.language.text import TextSplit

_LONG_WORD = re.compile(r" ?[^\W\d_]{5,}")


def window_losses(model: nn.Module, split: TextSplit) -> Tensor:
    """Return each window's mean cross-entropy."""
    with evaluating(model):
        return split.losses(batch_logits(model, split))


def perplexity(model: nn.Module, split: TextSplit) -> float:
    """Return the perplexity: among how many equally likely tokens the model is, in effect, guessing."""
    return window_losses(model, split).double().mean().exp().item()


@dataclass(frozen=True)
class Scores:
    """A model's scores. `divergence` is the KL divergence in nats per token, and `cloze` a percentage of `blanks`."""

    perplexity: float
    divergence: float
    cloze: float
    blanks: int
    window_divergences: list[float] = field(repr=False)


class Evaluator:
    """Scores models, or GGUF files, against `original` as it is now, which runs only once.

    The cloze task is in the spirit of LAMBADA (Paperno et al., 2016): the blanks are the words of five letters or more
    that are one token and have occurred earlier in their window, and only the likeliest token counts.
    """

    def __init__(self, original: Any, tokenizer: Any, split: TextSplit) -> None:
        self.split = split
        network = original.network
        with evaluating(original):
            windows = split.tokens.to(device_of(original)).split(1)
            self._hidden = [network.base_model(window, use_cache=False).last_hidden_state[0] for window in windows]
        self._head = copy.deepcopy(network.get_output_embeddings())
        words = [token for token in split.labels.unique().tolist() if _LONG_WORD.fullmatch(tokenizer.decode(token))]
        is_repeated = (split.labels[:, :, None] == split.tokens[:, None, :]).tril().any(dim=2)
        self._blanks = is_repeated & torch.isin(split.labels, torch.tensor(words, dtype=torch.int64))

    def __call__(self, model: Callable[[Tensor], Tensor]) -> Scores:
        losses, divergences, correct = [], [], []
        device = device_of(model) if isinstance(model, nn.Module) else "cpu"
        with evaluating(model) if isinstance(model, nn.Module) else torch.no_grad():
            for tokens, labels, hidden in zip(self.split.tokens, self.split.labels, self._hidden, strict=True):
                log_probs = model(tokens[None].to(device))[0].to(hidden).log_softmax(dim=-1)
                losses.append(F.nll_loss(log_probs, labels.to(log_probs.device)).item())
                reference = self._head(hidden).log_softmax(dim=-1)
                divergences.append(F.kl_div(log_probs, reference, reduction="batchmean", log_target=True).item())
                correct.append(log_probs.argmax(dim=-1).cpu() == labels)
        cloze = torch.stack(correct)[self._blanks].double()
        perplexity = torch.tensor(losses).double().mean().exp().item()
        return Scores(perplexity, fmean(divergences), 100 * cloze.mean().item(), len(cloze), divergences)


def continue_text(model: Any, tokenizer: Any, prompt: str, tokens: int = 20) -> str:
    """Return the text that follows `prompt`, by greedy decoding: the model always takes the likeliest token."""
    latest = torch.tensor([tokenizer(prompt, add_special_tokens=False)["input_ids"]], device=device_of(model))
    if not latest.numel():
        raise CourseError("The prompt is empty.\nGive the model a few words to go on from.")
    written = []
    cache = None
    with evaluating(model):
        for _ in range(tokens):
            output = model.network(latest, past_key_values=cache, use_cache=True)
            latest = output.logits[:, -1:].argmax(dim=-1)
            cache = output.past_key_values
            written.append(int(latest))
    return str(tokenizer.decode(written))
