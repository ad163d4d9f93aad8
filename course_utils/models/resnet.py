"""The CIFAR-10 ResNet of He et al. (2016), written out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shrinker.core import CourseError
from shrinker.layers.normalize import Normalize

CIFAR10_MEAN = (0.4914, 0.4822, 0.4465)
CIFAR10_STD = (0.2470, 0.2435, 0.2616)


class PaddingShortcut(nn.Module):
    """Matches a block's output shape without weights: skip pixels, then add channels of zeros."""

    def __init__(self, extra_channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.before = extra_channels // 2
        self.after = extra_channels - self.before

    def forward(self, x: Tensor) -> Tensor:
        # Both give the same pixels. A slice exports better, but its gradient leaves the fast channels-last layout.
        kept = F.avg_pool2d(x, 1, self.stride) if self.training else x[:, :, :: self.stride, :: self.stride]
        return F.pad(kept, (0, 0, 0, 0, self.before, self.after))


class ProjectionShortcut(nn.Sequential):
    """Matches a block's output shape with a 1x1 convolution, which an integer runtime has a kernel for."""

    def __init__(self, in_width: int, out_width: int, stride: int) -> None:
        super().__init__(nn.Conv2d(in_width, out_width, 1, stride, bias=False), nn.BatchNorm2d(out_width))


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions, whose result is added to the block's input."""

    def __init__(self, in_width: int, inner_width: int, out_width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_width, inner_width, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(inner_width)
        self.conv2 = nn.Conv2d(inner_width, out_width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_width)
        same_shape = stride == 1 and in_width == out_width
        self.shortcut = nn.Identity() if same_shape else PaddingShortcut(out_width - in_width, stride)

    def forward(self, x: Tensor) -> Tensor:
        inner = F.relu(self.bn1(self.conv1(x)), inplace=True)
        return F.relu(self.bn2(self.conv2(inner)) + self.shortcut(x), inplace=True)


class ResNet(nn.Module):
    """Three stages of residual blocks, for images in [0, 1]. The defaults give ResNet20.

    `widths` are the stages' channels. `inner_widths` are the channels between each block's two
    convolutions, which pruning narrows. A width of 0 leaves the block out, unless it halves the image.
    With `projection`, those two blocks' shortcuts are learned. With a `seed`, the initial weights depend on it alone.
    """

    FAMILY = "resnet"

    def __init__(
        self,
        depth: int = 20,
        widths: Sequence[int] = (16, 32, 64),
        *,
        inner_widths: Sequence[int] | None = None,
        projection: bool = False,
        classes: int = 10,
        mean: Sequence[float] = CIFAR10_MEAN,
        std: Sequence[float] = CIFAR10_STD,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        per_stage = _blocks_per_stage(depth, widths, inner_widths)
        out_widths = [width for width in widths for _ in range(per_stage)]
        in_widths = [widths[0], *out_widths[:-1]]
        strides = [2 if index in (per_stage, 2 * per_stage) else 1 for index in range(3 * per_stage)]
        blocks: list[nn.Module] = []
        for index, inner_width in enumerate(inner_widths or out_widths):
            shape = in_widths[index], inner_width, out_widths[index], strides[index]
            blocks.append(ResidualBlock(*shape) if inner_width else nn.Identity())
        if projection:
            for index in (per_stage, 2 * per_stage):
                blocks[index].shortcut = ProjectionShortcut(in_widths[index], out_widths[index], stride=2)

        self.normalize = Normalize(mean, std)
        self.conv1 = nn.Conv2d(3, widths[0], 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(widths[0])
        self.layer1 = nn.Sequential(*blocks[:per_stage])
        self.layer2 = nn.Sequential(*blocks[per_stage : 2 * per_stage])
        self.layer3 = nn.Sequential(*blocks[2 * per_stage :])
        self.linear = nn.Linear(widths[2], classes)
        self._initialise(None if seed is None else torch.Generator().manual_seed(seed))

    def _initialise(self, generator: torch.Generator | None) -> None:
        """Draw the initial weights as He et al. (2015) do."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                # A ReLU halves the signal's power, and a variance of 2 / inputs doubles it again.
                nn.init.normal_(layer.weight, std=(2 / layer.weight[0].numel()) ** 0.5, generator=generator)
        nn.init.normal_(self.linear.weight, std=self.linear.in_features**-0.5, generator=generator)
        nn.init.zeros_(self.linear.bias)

    def forward(self, images: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(self.normalize(images))), inplace=True)
        x = self.layer3(self.layer2(self.layer1(x)))
        return self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))

    def blocks(self) -> dict[str, ResidualBlock]:
        """Return the residual blocks by name, from input to output."""
        return {name: block for name, block in self.named_modules() if isinstance(block, ResidualBlock)}

    def architecture(self) -> dict[str, Any]:
        """Return arguments that build this shape again. They are read from the layers, so they hold after pruning."""
        blocks: list[Any] = [*self.layer1, *self.layer2, *self.layer3]
        halving: list[Any] = [self.layer2[0], self.layer3[0]]
        return {
            "depth": 2 * len(blocks) + 2,
            "widths": [self.conv1.out_channels, *(block.conv2.out_channels for block in halving)],
            "inner_widths": [0 if isinstance(block, nn.Identity) else block.conv1.out_channels for block in blocks],
            "classes": self.linear.out_features,
            **({"projection": True} if isinstance(halving[0].shortcut, ProjectionShortcut) else {}),
        }


def _blocks_per_stage(depth: int, widths: Sequence[int], inner_widths: Sequence[int] | None) -> int:
    """Return the number of blocks in each stage, or refuse a shape that cannot be built."""
    per_stage, remainder = divmod(depth - 2, 6)
    if per_stage < 1 or remainder:
        raise CourseError(f"A ResNet cannot have depth {depth}.\nUse 6n + 2 layers: 8, 14, 20, 32 and so on.")
    if len(widths) != 3 or widths[0] < 1 or list(widths) != sorted(widths):
        raise CourseError(
            f"A ResNet cannot have the widths {list(widths)}: its shortcuts can only add channels.\n"
            "Give three positive widths that never fall, such as (16, 32, 64)."
        )
    if inner_widths is not None and (
        len(inner_widths) != 3 * per_stage or min(inner_widths) < 0 or 0 in inner_widths[per_stage::per_stage]
    ):
        raise CourseError(
            f"The inner widths {list(inner_widths)} do not fit depth {depth}.\n"
            f"Give {3 * per_stage} positive widths, one for each block. Only those without a stride may be 0."
        )
    return per_stage
