"""Getting NVIDIA Model Optimizer ready. Importing it takes seconds, so the package waits until it is needed."""

import copy
import importlib
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any
from warnings import catch_warnings, warn_explicit

import torch
from torch import Tensor, nn

from shrinker.core import CourseError
from shrinker.core.environment import pip_command
from shrinker.core.notices import hide_known_notices


def require_usable_torchprofile() -> None:
    """Say what to install if torchprofile, which Model Optimizer needs, is missing or too new."""
    try:
        handlers = getattr(importlib.import_module("torchprofile.profile"), "handlers", None)
    except ImportError:
        handlers = None
    if not isinstance(handlers, tuple | list):
        raise CourseError(
            "Model Optimizer counts FLOPs with torchprofile, which is missing here or too new for it.\n"
            f"Run: {pip_command('torchprofile')}"
        )


def require_model_optimizer() -> None:
    """Import Model Optimizer without its notices, or say what to install."""
    require_usable_torchprofile()
    hide_known_notices()
    try:
        importlib.import_module("modelopt.torch.prune")
    except ImportError as error:
        raise CourseError(
            f"Model Optimizer cannot be imported ({error}).\nRun: {pip_command('nvidia-modelopt')}"
        ) from error


def skip_cuda_extension() -> None:
    """Keep Model Optimizer from compiling its CUDA extension, which takes minutes in silence and often fails.

    Told that there is no extension, it rounds with PyTorch's own operations, as it does on the CPU.
    """
    if torch.cuda.is_available():
        with suppress(ImportError):  # a lesson that needs it says so later
            from modelopt.torch.quantization import extensions

            for loader in (extensions.get_cuda_ext, extensions.get_cuda_ext_fp8):
                vars(loader).setdefault("extension", None)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide Model Optimizer's printed output and progress bars inside the block. Warnings still reach you."""
    caught = []
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), catch_warnings(record=True) as caught:
            yield
    finally:
        for warning in caught:
            warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


@torch.no_grad()
def without_quantizers(model: nn.Module) -> tuple[nn.Module, dict[str, Tensor], dict[str, Tensor]]:
    """Return a plain copy of a model that `mtq.quantize` changed, its weights' scales and its inputs' amax."""
    model = copy.deepcopy(model).eval()
    weight_scales, input_amax = {}, {}
    layers: dict[str, Any] = {name: layer for name, layer in model.named_modules() if hasattr(layer, "input_quantizer")}
    for name, layer in layers.items():
        if layer.input_quantizer.pre_quant_scale is not None:
            raise CourseError(
                f"{name} rescales its inputs, as SmoothQuant and AWQ do, and the int8 network cannot.\n"
                "Quantize with mtq.INT8_DEFAULT_CFG."
            )
        if hasattr(layer, "weight_quantizer"):
            if layer.weight_quantizer.is_enabled:
                amax = _amax(f"{name}'s weights", layer.weight_quantizer, allowed_bits=range(2, 9))
                weight_scales[name] = amax.flatten() / layer.weight_quantizer.maxbound
                layer.weight.copy_(layer.weight_quantizer(layer.weight))
            if layer.input_quantizer.is_enabled:
                input_amax[name] = _amax(f"{name}'s inputs", layer.input_quantizer, allowed_bits=[8]).max()
        layer.export()
    return model, weight_scales, input_amax


def _amax(subject: str, quantizer: Any, allowed_bits: Sequence[int]) -> Tensor:
    """Return a quantizer's calibrated amax, or refuse one that integer kernels cannot reproduce."""
    if quantizer.num_bits not in allowed_bits or quantizer.block_sizes or quantizer.amax is None:
        raise CourseError(
            f"Integer kernels cannot hold {subject} as they are quantized (num_bits={quantizer.num_bits}).\n"
            "Calibrate with 8-bit integer inputs, integer weights of up to 8 bits, and no blocks."
        )
    amax: Tensor = quantizer.amax
    return amax.clamp(min=1e-12)
