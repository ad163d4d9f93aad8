"""Where to compute, in which precision, and so that it repeats."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shrinker.core.errors import CourseError


def default_device() -> torch.device:
    """The GPU when there is one, be it CUDA or Apple's MPS, and the CPU otherwise, unless COURSE_DEVICE says which."""
    gpu = torch.accelerator.current_accelerator(check_available=True)
    present = [gpu.type, "cpu"] if gpu else ["cpu"]
    name = os.environ.get("COURSE_DEVICE") or present[0]
    if name not in present:
        raise CourseError(
            f"COURSE_DEVICE is {name!r}, which is not available here.\nUnset it, or set it to {' or '.join(present)}."
        )
    if name != "cpu":
        _require_working_gpu(name)
    return torch.device(name)


def wait_for_gpu() -> None:
    """A call to a GPU returns once its work is queued, so a clock must not be read before this."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def unused_gpu() -> str | None:
    """Why PyTorch passes over a GPU that seems to be there. It would do so in silence."""
    if not shutil.which("nvidia-smi") or torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        return "There is an NVIDIA driver, but this PyTorch has no CUDA. For one that has, see pytorch.org/get-started."
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return None
    return (
        f"There is an NVIDIA driver, but PyTorch finds no GPU. It needs CUDA {torch.version.cuda}: if nvidia-smi shows "
        "an earlier major version, update the driver, or install a PyTorch for that one (pytorch.org/get-started)."
    )


@cache
def _require_working_gpu(name: str) -> None:
    """A GPU can be present, and still be full or too old for this PyTorch."""
    try:
        probe = torch.ones(1, 1, 3, 3, device=name)
        torch.conv2d(probe, probe).item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise CourseError(f"PyTorch cannot use the GPU: {cause}\nSet COURSE_DEVICE=cpu to do without it.") from error


@contextmanager
def seeded(seed: int = 0, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the CPU's generator inside the block. It is put back afterwards, and so is that of `device`."""
    gpus = [device] if device and device.type != "cpu" else []
    with torch.random.fork_rng(gpus, device_type=device.type if device else "cpu"):
        torch.default_generator.manual_seed(seed)
        yield


def repeatable_cudnn() -> AbstractContextManager[None]:
    """Keeps cuDNN to repeatable algorithms, and stops it from rounding float32 to TF32."""
    cudnn = torch.backends.cudnn
    return cudnn.flags(enabled=cudnn.enabled, benchmark=False, deterministic=True, allow_tf32=False)


class views_may_copy(TorchFunctionMode):
    """Inside the block, any network works in the channels-last layout, which its author may never have met.

    `x.view(...)` copies where it must, and a convolution whose backward pass would crash is computed in another way.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and torch.is_grad_enabled():
            return _safe_conv2d(*args, **kwargs or {})
        if function is torch.Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            function = torch.Tensor.reshape
        return (torch.Tensor.reshape_as if function is torch.Tensor.view_as else function)(*args, **kwargs or {})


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
    if weight.shape[2:] == (1, 1) and weight.shape[1] < 8 and np.max(stride) > 1 and not np.any(padding):
        # Not a slice, which Torch-Pruning would take for a choice of channels.
        input, stride = nn.functional.avg_pool2d(input, kernel_size=1, stride=stride), 1
    return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)


def device_of(model: nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


def half_precision(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that `device` computes in natively. An emulated one is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type != "cpu":
        return None
    # PyTorch 2.10 has no public way to ask this.
    has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return torch.bfloat16 if has_bfloat16 and torch.backends.cpu.get_cpu_capability() == "AVX512" else None
