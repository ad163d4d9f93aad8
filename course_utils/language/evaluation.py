"""How well a language model predicts, and what it writes."""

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


def window_losses(model: nn.Module, split: TextSplit) -> Tensor:
    """Each window's mean cross-entropy."""
    with evaluating(model):
        return split.losses(batch_logits(model, split))


def perplexity(model: nn.Module, split: TextSplit) -> float:
    """Among how many equally likely tokens the model is, in effect, guessing."""
    return window_losses(model, split).double().mean().exp().item()


@dataclass(frozen=True)
class Scores:
    """`divergence` is the KL divergence from the original, in nats for a token. `cloze` is in percent of `blanks`."""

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
        self.split, network = split, original.network
        with evaluating(original):
            windows = split.tokens.to(device_of(original)).split(1)
            self._hidden = [network.base_model(each, use_cache=False).last_hidden_state[0] for each in windows]
        self._head = copy.deepcopy(network.get_output_embeddings())
        words = [
            each for each in split.labels.unique().tolist() if re.fullmatch(r" ?[^\W\d_]{5,}", tokenizer.decode(each))
        ]
        seen = (split.labels[:, :, None] == split.tokens[:, None, :]).tril().any(dim=2)
        self._blanks = seen & torch.isin(split.labels, torch.tensor(words, dtype=torch.int64))

    def __call__(self, model: Callable[[Tensor], Tensor]) -> Scores:
        losses, divergences, right = [], [], []
        device = device_of(model) if isinstance(model, nn.Module) else "cpu"
        with evaluating(model) if isinstance(model, nn.Module) else torch.no_grad():
            for tokens, labels, hidden in zip(self.split.tokens, self.split.labels, self._hidden, strict=True):
                logs = model(tokens[None].to(device))[0].to(hidden).log_softmax(dim=-1)
                losses.append(F.nll_loss(logs, labels.to(logs.device)).item())
                chances = self._head(hidden).log_softmax(dim=-1)
                divergences.append(F.kl_div(logs, chances, reduction="batchmean", log_target=True).item())
                right.append(logs.argmax(dim=-1).cpu() == labels)
        answers = torch.stack(right)[self._blanks].double()
        perplexity = torch.tensor(losses).double().mean().exp().item()
        return Scores(perplexity, fmean(divergences), 100 * answers.mean().item(), len(answers), divergences)


def continue_text(model: Any, tokenizer: Any, prompt: str, tokens: int = 20) -> str:
    """What the model writes after `prompt`, when it always takes the likeliest token."""
    latest = torch.tensor([tokenizer(prompt, add_special_tokens=False)["input_ids"]], device=device_of(model))
    if not latest.numel():
        raise CourseError("The prompt is empty.\nGive the model a few words to go on from.")
    written, cache = [], None
    with evaluating(model):
        for _ in range(tokens):
            output = model.network(latest, past_key_values=cache, use_cache=True)
            latest, cache = output.logits[:, -1:].argmax(dim=-1), output.past_key_values
            written.append(int(latest))
    return str(tokenizer.decode(written))
