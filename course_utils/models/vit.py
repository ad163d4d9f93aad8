"""A small vision transformer (Dosovitskiy et al., 2021) for 32x32 images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from course_utils.models.resnet import CIFAR10_MEAN, CIFAR10_STD
from shrinker.core import CourseError
from shrinker.core.devices import seeded
from shrinker.layers.normalize import Normalize

SIDE = 32


class TransformerBlock(nn.Module):
    """Attention mixes the tokens. Then a two-layer perceptron works on each token alone."""

    def __init__(self, width: int, hidden_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden_width)
        self.down = nn.Linear(hidden_width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(tokens)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = qkv[0], qkv[1], qkv[2]
        attention = (query * key.size(-1) ** -0.5 @ key.transpose(2, 3)).softmax(dim=-1)
        gathered = attention @ value
        tokens = tokens + self.mix(gathered.transpose(1, 2).flatten(2))
        return tokens + self.down(F.gelu(self.up(self.norm2(tokens))))


class VisionTransformer(nn.Module):
    """Cuts an image in [0, 1] into square patches, and treats each as a token. One block per hidden width."""

    FAMILY = "vision transformer"

    def __init__(
        self,
        width: int = 64,
        hidden_widths: Sequence[int] = (128, 128, 128, 128),
        *,
        heads: int = 2,
        patch: int = 4,
        classes: int = 10,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if min(width, heads, patch, *hidden_widths) < 1 or not hidden_widths or width % heads or SIDE % patch:
            raise CourseError(
                f"A transformer cannot have width {width}, hidden widths {list(hidden_widths)}, {heads} heads "
                f"and patches of {patch} pixels.\n"
                f"Give positive numbers, so that the heads divide the width and the patch divides {SIDE}."
            )
        self.heads, self.patch = heads, patch
        self.normalize = Normalize(CIFAR10_MEAN, CIFAR10_STD)
        with seeded(seed):
            self.embed = nn.Conv2d(3, width, patch, stride=patch)
            self.position = nn.Parameter(0.3 * torch.randn((SIDE // patch) ** 2, width))
            self.blocks = nn.Sequential(*(TransformerBlock(width, hidden, heads) for hidden in hidden_widths))
            self.norm = nn.LayerNorm(width)
            self.linear = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.embed(self.normalize(images)).flatten(2).transpose(1, 2) + self.position
        return self.linear(self.norm(self.blocks(tokens)).mean(dim=1))

    def architecture(self) -> dict[str, Any]:
        """Return arguments that build this shape again. They are read from the layers, so they hold after pruning."""
        return {
            "width": self.embed.out_channels,
            "hidden_widths": [block.up.out_features for block in self.modules() if isinstance(block, TransformerBlock)],
            "heads": self.heads,
            "patch": self.patch,
            "classes": self.linear.out_features,
        }
