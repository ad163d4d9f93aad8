"""Layers that round as an integer kernel does. They hold floats, so they can be trained."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shrinker.layers.int8_limits import ACTIVATION_LIMIT, WEIGHT_LIMIT


def fake_quantize(x: Tensor, scale: Tensor | float, low: int, high: int) -> Tensor:
    """Round `x` to a multiple of `scale`, from `low` to `high` steps. Gradients pass straight through the rounding."""
    steps = (x.float() / scale).clamp(low, high)
    rounded = steps + (steps.round() - steps).detach() if steps.requires_grad else steps.round_()
    return rounded * scale


class Quantizer(nn.Module):
    """Rounds an activation to uint8. The scale is learned as a logarithm, which keeps it positive."""

    zero_point: Tensor
    is_enabled = True

    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.register_buffer("zero_point", torch.zeros((), dtype=torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_enabled:
            return x
        zero_point = int(self.zero_point)
        return fake_quantize(x, self.log_scale.exp(), -zero_point, ACTIVATION_LIMIT - zero_point)


class QuantizedWeights:
    """A mixin for layers whose weights are rounded, with one learned scale for each output channel."""

    weight: Tensor
    bias: Tensor | None

    def adopt(self, layer: nn.Conv2d | nn.Linear) -> None:
        """Take over a float layer's weight and bias."""
        self.weight, self.bias = layer.weight, layer.bias
        self.log_scale = nn.Parameter(layer.weight.new_zeros(len(layer.weight)))

    def scale(self) -> Tensor:
        """Return the scales, shaped to divide the weight by."""
        return self.log_scale.exp().view(-1, *[1] * (self.weight.ndim - 1))

    def rounded_weight(self) -> Tensor:
        """Return the weight on its integer grid, as floats."""
        return fake_quantize(self.weight, self.scale(), -WEIGHT_LIMIT, WEIGHT_LIMIT)

    def apply_weights(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Compute the layer's output with this weight and bias."""
        return F.linear(x, weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_weights(x, self.rounded_weight(), self.bias)


class QuantizedLinear(QuantizedWeights, nn.Linear):  # type: ignore[misc]
    """A linear layer with rounded weights."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.adopt(layer)


class QuantizedConv2d(QuantizedWeights, nn.Conv2d):
    """A convolution with rounded weights."""

    def __init__(self, layer: nn.Conv2d) -> None:
        shape = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
        settings = {name: getattr(layer, name) for name in (*shape, "padding_mode")}
        super().__init__(**settings, device="meta")
        self.adopt(layer)

    def apply_weights(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._conv_forward(x, weight, bias)
