"""Running any network in the channels-last memory format, which is faster, but which its author may never have used."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FEWEST_SAFE_CHANNELS = 8


class ChannelsLastGuard(TorchFunctionMode):
    """A context manager that replaces the operations which fail on channels-last tensors.

    `view` becomes `reshape`, which copies where it must. A convolution whose backward pass would crash is computed in
    another way. The results stay the same.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.conv2d and torch.is_grad_enabled():
            function = _safe_conv2d
        elif function is torch.Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            function = torch.Tensor.reshape
        elif function is torch.Tensor.view_as:
            function = torch.Tensor.reshape_as
        return function(*args, **kwargs)


def _safe_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Return `torch.conv2d` of the same arguments. A narrow 1x1 convolution gets its stride from a pooling step.

    With AVX2, oneDNN's backward pass corrupts the heap for a channels-last 1x1 convolution that has a stride, no
    padding, and fewer than 8 input channels.
    """
    is_narrow_1x1 = weight.shape[2:] == (1, 1) and weight.shape[1] < _FEWEST_SAFE_CHANNELS
    if is_narrow_1x1 and np.max(stride) > 1 and not np.any(padding):
        # Not a slice, which Torch-Pruning would take for a choice of channels.
        input = nn.functional.avg_pool2d(input, kernel_size=1, stride=stride)
        stride = 1
    return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
