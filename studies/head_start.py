"""First weights that spare a short run some of its learning. Both ideas are airbench's (Jordan, 2024)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@torch.no_grad()
def whiten(layer: nn.Conv2d, inputs: Tensor) -> None:
    """The filters become the principal components of the patches of `inputs`, each scaled to a variance of 1.

    Each comes with both signs, so that the ReLU loses nothing.
    """
    patches = F.unfold(inputs, layer.kernel_size).transpose(0, 1).flatten(1)
    variances, components = torch.linalg.eigh(patches.cov())
    filters = (components / (variances + 5e-4).sqrt()).T[-layer.out_channels // 2 :]
    layer.weight.copy_(torch.cat([filters, -filters]).view_as(layer.weight))


@torch.no_grad()
def pass_through(layer: nn.Conv2d) -> None:
    """Its first filters each copy one input channel."""
    nn.init.dirac_(layer.weight[: layer.in_channels])
