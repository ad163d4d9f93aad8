"""Notices what an answer must not use: ready-made implementations and, for some, floats or gradients."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import FrameType
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

_READY_MADE = (
    *(f"course_utils.{part}" for part in ("compression", "engine", "exercises", "language", "layers")),
    *("modelopt", "torch_pruning", "torch.ao", "torch.nn.utils.fusion", "torch.nn.utils.prune"),
    *("onnxruntime", "scipy.cluster", "sklearn"),
)
# An answer runs this module's own watchers, and the language model that it is given.
_ALLOWED = (
    __name__,
    *("shrinker.loading.language.model", "shrinker.loading.language.text", "course_kit.labs.gptq_awq.tail"),
)


class RuleBroken(Exception):
    """The message is a sentence about the answer."""


@contextmanager
def own_work() -> Iterator[None]:
    """Raises afterwards if the block entered a ready-made implementation, under whatever name."""
    borrowed = []

    def on_call(frame: FrameType, *_: Any) -> None:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_READY_MADE) and module not in _ALLOWED and not _is_importing(frame):
            borrowed.append(f"{module}.{frame.f_code.co_name}")

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
    if borrowed:
        raise RuleBroken(f"It calls {borrowed[0]}, which does the work for it. Write that part yourself.")


def provided(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that a lab hands to an answer, which may therefore call it."""

    @wraps(function)
    def unwatched(*arguments: Any) -> Any:
        before = sys.gettrace()
        sys.settrace(None)
        try:
            return function(*arguments)
        finally:
            sys.settrace(before)

    return unwatched


def _is_importing(frame: FrameType) -> bool:
    """PyTorch imports parts of itself on first use, whether or not they are wanted."""
    return any("importlib._bootstrap" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame))


@contextmanager
def no_gradients() -> Iterator[None]:
    """Raises afterwards if the block kept a tensor for a backward pass."""
    kept = []

    def keep(tensor: Tensor) -> Tensor:
        kept.append(tensor.shape)
        return tensor.detach()

    with saved_tensors_hooks(keep, lambda tensor: tensor):
        yield
    if kept:
        raise RuleBroken("It records gradients, which costs time and memory. Run the model under `torch.no_grad()`.")


class no_floats(TorchFunctionMode):
    """Inside the block, making a tensor of floats is an error."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_floating_point():
            raise RuleBroken(f"It makes floats, in `{function.__name__}`. Only integers are allowed here.")
        return result
