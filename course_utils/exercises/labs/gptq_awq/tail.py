"""The last blocks of a language model, as a network of their own. The blocks before them then run only once."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    """A transformer block that takes nothing but the hidden states, windows × tokens × channels."""

    def __init__(self, layer: nn.Module, rotary: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.rotary = rotary

    def forward(self, hidden: Tensor) -> Tensor:
        length = hidden.shape[1]
        positions = self.rotary(hidden, torch.arange(length)[None])
        causal_mask = torch.full((length, length), -torch.inf).triu(1)
        return self.layer(hidden, attention_mask=causal_mask[None, None], position_embeddings=positions)


class Tail(nn.Module):
    """The last `depth` blocks of a language model, with what comes `before` them and the `head` after them.

    It shares its weights with `model`, which it freezes and moves to the CPU.
    """

    def __init__(self, model: Any, depth: int = 3) -> None:
        super().__init__()
        network = model.cpu().requires_grad_(False).network
        blocks = [Block(layer, network.model.rotary_emb) for layer in network.model.layers]
        self.before = nn.Sequential(network.model.embed_tokens, *blocks[:-depth])
        self.blocks = nn.Sequential(*blocks[-depth:])
        self.head = nn.Sequential(network.model.norm, network.lm_head)

    def weights(self) -> dict[str, Tensor]:
        """Return the weights of the linear layers in `blocks`, by the layer's name."""
        return {name: layer.weight for name, layer in self.blocks.named_modules() if isinstance(layer, nn.Linear)}

    def divergences(self, hidden: Tensor, *versions: dict[str, Tensor]) -> list[float]:
        """Return, for each version of `weights()`, the KL divergence from the original, in nats per token."""
        totals = torch.zeros(len(versions))
        for window in hidden.split(1):  # a window's logits are large
            original = self._predict(window, {})
            for index, weights in enumerate(versions):
                changed = self._predict(window, weights)
                totals[index] += F.kl_div(changed, original, reduction="batchmean", log_target=True)
        return (totals / len(hidden)).tolist()

    def _predict(self, window: Tensor, weights: dict[str, Tensor]) -> Tensor:
        """Return the log-probabilities for one window, with `weights` in place of the blocks' own."""
        replaced = {f"{name}.weight": weight for name, weight in weights.items()}
        hidden = torch.func.functional_call(self.blocks, replaced, window)
        # Whether the first token's massive activations still cancel is luck, and would outweigh all other tokens.
        return self.head(hidden[0, 1:]).log_softmax(dim=-1)
