"""Muon (Jordan et al., 2024) for convolutions.

`torch.optim.Muon` takes only matrices, and computes in bfloat16, which most CPUs emulate slowly.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315  # Jordan's coefficients of the Newton-Schulz polynomial
_EPSILON = 1e-12


def orthogonalize(matrix: Tensor) -> Tensor:
    """Push every singular value towards 1, with five Newton-Schulz steps (Jordan's coefficients).

    Given a stack of matrices, it treats each alone.
    """
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalize(matrix.mT).mT
    matrix = matrix / (matrix.norm(dim=(-2, -1), keepdim=True) + _EPSILON)
    return _newton_schulz(_newton_schulz(matrix, 2), 3)


def _newton_schulz(matrix: Tensor, steps: int) -> Tensor:
    """Return `matrix` after so many Newton-Schulz steps.

    Each step multiplies by a square matrix. Multiplying those together first avoids the expensive wide products.
    The Gram matrix's rounding errors grow twelvefold in each step, so keep to about three steps.
    """
    gram = matrix @ matrix.mT
    product = None
    for steps_left in reversed(range(steps)):
        factor = _QUINTIC * gram @ gram + _CUBIC * gram
        factor.diagonal(dim1=-2, dim2=-1).add_(_LINEAR)
        product = factor if product is None else factor @ product
        if steps_left:
            gram = factor @ gram @ factor
    return matrix if product is None else product @ matrix


class Muon(torch.optim.Optimizer):
    """Moves each weight tensor by `lr` times its norm, along its orthogonalized momentum.

    The norm stays fixed. Before BatchNorm it has no effect on the output, so this replaces weight decay.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, momentum: float) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every weight that has a gradient."""
        for group in self.param_groups:
            by_shape = defaultdict(list)  # small matrices are orthogonalized faster as a stack
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                momenta = torch.stack([self._nesterov(weight, group["momentum"]).flatten(1) for weight in weights])
                for weight, direction in zip(weights, orthogonalize(momenta), strict=True):
                    norm = weight.norm()
                    weight -= direction.reshape(weight.shape) * (group["lr"] * norm / (direction.norm() + _EPSILON))
                    weight *= norm / (weight.norm() + _EPSILON)

    def _nesterov(self, weight: Any, momentum: float) -> Tensor:
        """Add the gradient to the weight's momentum, and return Nesterov's look-ahead direction."""
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        state["momentum_buffer"].mul_(momentum).add_(weight.grad)
        return weight.grad.add(state["momentum_buffer"], alpha=momentum)
