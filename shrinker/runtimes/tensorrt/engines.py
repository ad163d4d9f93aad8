"""Building TensorRT engines, with the package `tensorrt` or `tensorrt_rtx`. Only the second can without a GPU."""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from shrinker.core import CourseError
from shrinker.core.devices import default_device
from shrinker.core.errors import cause_of

PACKAGES = ("tensorrt", "tensorrt_rtx")  # the first that is installed is used
_OLDEST_TENSORRT = 10  # earlier ones have no int64, and choose the precisions themselves
_GENERATIONS_WITHOUT_RTX = (7, 9, 10, 11)  # major compute capabilities, such as those of the T4, the H100 and the B200

Shapes = Mapping[str, Sequence[int]]
"""The shape of each input of one batch, by name."""


def installed_package() -> str | None:
    """Return the name of the TensorRT package to use, or None if there is none. It is not imported."""
    return next((name for name in PACKAGES if importlib.util.find_spec(name)), None)


def why_untimed() -> str | None:
    """Return a sentence on why engines cannot be timed on this machine, or None if they can."""
    if default_device().type != "cuda":
        return "TensorRT needs an NVIDIA GPU, and PyTorch is using none here."
    if (package := installed_package()) is None:
        return "TensorRT is not installed, as the package tensorrt or tensorrt-rtx."
    try:
        version = importlib.import_module(package).__version__
    except (ImportError, OSError) as error:
        return f"The package {package} cannot be loaded ({cause_of(error)})."
    if package == "tensorrt" and int(version.partition(".")[0]) < _OLDEST_TENSORRT:
        return f"TensorRT {version} is installed, and these files need version {_OLDEST_TENSORRT} or later."
    if package == "tensorrt_rtx" and torch.cuda.get_device_capability()[0] in _GENERATIONS_WITHOUT_RTX:
        return "The package tensorrt-rtx cannot run an int8 engine on this GPU, which needs the package tensorrt."
    return None


class Library:
    """One of the TensorRT packages, and the warnings and errors of its latest work. Get it from `library`."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.warnings: list[str] = []
        self._errors: list[str] = []
        lists = {"WARNING": self.warnings, "ERROR": self._errors, "INTERNAL_ERROR": self._errors}

        class Logger(module.ILogger):
            def __init__(self) -> None:
                module.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                lists.get(severity.name, []).append(message)

        self._logger = Logger()
        self._runtime: Any = None

    def build(self, content: bytes, batches: Sequence[Shapes]) -> bytes:
        """Return the serialized engine of an ONNX file. It takes these batches, and is tuned for the middle one."""
        self.warnings.clear()
        self._errors.clear()
        builder = self._module.Builder(self._logger)
        # The file alone then sets each precision. In the newest versions it always does, and needs no flag.
        strongly_typed = getattr(self._module.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
        parser = self._module.OnnxParser(network, self._logger)  # it owns the weights until the build has ended
        if not parser.parse(content):
            self._errors[:0] = [parser.get_error(number).desc() for number in range(parser.num_errors)]
            raise self.failure("read the exported model")
        config = builder.create_builder_config()
        inputs = [network.get_input(number) for number in range(network.num_inputs)]
        if free_inputs := [tensor.name for tensor in inputs if -1 in tuple(tensor.shape)]:
            ranges = builder.create_optimization_profile()
            for name in free_inputs:
                shapes = np.sort([batch[name] for batch in batches], axis=0).tolist()  # each axis on its own
                ranges.set_shape(name, shapes[0], shapes[len(shapes) // 2], shapes[-1])
            config.add_optimization_profile(ranges)
        serialized = builder.build_serialized_network(network, config)
        if serialized is None:
            raise self.failure("build an engine from the exported model")
        return bytes(serialized)

    def load(self, serialized: bytes) -> Any:
        """Return the engine, on the GPU."""
        self._errors.clear()
        if self._runtime is None:  # it needs a GPU, and must outlive its engines
            self._runtime = self._module.Runtime(self._logger)
        engine = self._runtime.deserialize_cuda_engine(serialized)
        if engine is None:
            raise self.failure("load its engine on this GPU")
        return engine

    def failure(self, action: str) -> Exception:
        """Return the error for an action that failed. TensorRT only logs its reasons, and raises nothing."""
        cause = self._errors[0].strip().partition("\n")[0] if self._errors else "it gave no reason"
        error = CourseError(
            f"TensorRT cannot {action}: {cause}\n"
            "Rewrite any step that it names with standard layers, or use --runtime onnxruntime."
        )
        error.__cause__ = RuntimeError(f"CUDA: {self._errors}")  # by which a lack of GPU memory is recognised
        return error


@cache
def library(package: str) -> Library:
    """Return the one `Library` of a package. TensorRT keeps its first logger for as long as the process lives."""
    return Library(importlib.import_module(package))
