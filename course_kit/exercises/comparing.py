"""Says where a result first differs from the expected one."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    text = value.__name__ if isinstance(value, FunctionType) else repr(value)
    return f"a {type(value).__name__}" if isinstance(value, nn.Module) or len(text) > 60 or "\n" in text else text


@dataclass(frozen=True)
class Comparison:
    tolerance: float = 0.0
    ties: bool = False

    def difference(self, given: Any, expected: Any, where: str = "the result") -> str | None:
        if isinstance(expected, nn.Module) and isinstance(given, nn.Module):
            return self._of_modules(given, expected, where)
        if isinstance(expected, Tensor) and isinstance(given, Tensor):
            return self._of_tensors(given.detach().cpu(), expected.detach(), where)
        if isinstance(expected, Mapping) and isinstance(given, Mapping):
            if missing := [key for key in expected if key not in given]:
                return f"{where} lacks the key {missing[0]!r}"
            if extra := [key for key in given if key not in expected]:
                return f"{where} should not have the key {extra[0]!r}"
            return self._first((given[key], expected[key], f"{where}[{key!r}]") for key in expected)
        if isinstance(expected, tuple | list) and isinstance(given, tuple | list):
            if len(given) != len(expected):
                return f"{where} has {len(given)} items, and should have {len(expected)}"
            return self._first((given[index], each, f"{where}[{index}]") for index, each in enumerate(expected))
        if isinstance(expected, int | float) and isinstance(given, Tensor) and given.numel() == 1:
            return f"{where} is a tensor, and should be a Python number, such as `.item()` gives"
        if isinstance(expected, float):
            is_same = isinstance(given, Real) and abs(float(given) - expected) <= self.tolerance * abs(expected)
        else:
            is_same = isinstance(given, Integral if isinstance(expected, int) else type(expected)) and given == expected
        return None if is_same else f"{where} is {described(given)}, and should be {described(expected)}"

    def _first(self, triples: Any) -> str | None:
        return next(filter(None, (self.difference(*triple) for triple in triples)), None)

    def _of_modules(self, given: nn.Module, expected: nn.Module, where: str) -> str | None:
        for ours, theirs in zip(expected.modules(), given.modules(), strict=False):
            if isinstance(ours, nn.BatchNorm2d) and theirs.training != ours.training:
                return f"{where} is in {'training' if theirs.training else 'evaluation'} mode, and should not be"
        states = (
            {name: tensor for name, tensor in module.state_dict().items() if tensor.is_floating_point()}
            for module in (given, expected)
        )
        return self.difference(next(states), next(states), f"{where}.state_dict()")

    def _of_tensors(self, given: Tensor, expected: Tensor, where: str) -> str | None:
        if given.shape != expected.shape:
            return f"{where} has the shape {tuple(given.shape)}, and should have {tuple(expected.shape)}"
        if given.dtype != expected.dtype:
            return f"{where} is of {given.dtype}, and should be of {expected.dtype}"
        if torch.equal(given, expected):
            return None
        gaps = (given.double() - expected.double()).abs()
        wrong = ~(gaps <= (self.tolerance * expected.abs().max() if expected.is_floating_point() else 0))
        is_tie = self.ties and not expected.is_floating_point() and gaps.max() <= 1 and wrong.sum() <= 2
        if is_tie or not wrong.any():
            return None
        index = tuple(wrong.nonzero()[0].tolist())
        found, wanted = (
            f"{x:.6g}" if isinstance(x, float) else x for x in (given[index].item(), expected[index].item())
        )
        if not index:
            return f"{where} is {found}, and should be {wanted}"
        share = f"{int(wrong.sum()):,} of its {wrong.numel():,} values differ"
        return f"{where} has {found} at {list(index)}, and should have {wanted}; {share}"
