"""How well a language model predicts, and what it writes."""

from typing import Any

import torch
from torch import Tensor, nn

from course_utils._system import CourseError
from course_utils._system.devices import device_of
from course_utils.language.text import TextSplit
from course_utils.measure import batch_logits, evaluating


def window_losses(model: nn.Module, split: TextSplit) -> Tensor:
    """Each window's mean cross-entropy."""
    with evaluating(model):
        return split.losses(batch_logits(model, split))


def perplexity(model: nn.Module, split: TextSplit) -> float:
    """Among how many equally likely tokens the model is, in effect, guessing."""
    return window_losses(model, split).double().mean().exp().item()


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
