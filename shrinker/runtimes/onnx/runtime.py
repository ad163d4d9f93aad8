"""ONNX Runtime on this machine's CPU, as a runtime of the search."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from shrinker.core import write_atomically
from shrinker.core.allocator import release_freed_memory
from shrinker.core.timing import benchmark
from shrinker.layers.calls import Call
from shrinker.runtimes.base import FloatGraph, NetworkSession, PrecisionPlan, Signature
from shrinker.runtimes.onnx.export import export_graph
from shrinker.runtimes.onnx.int8 import LAYER_OPERATORS, count_layers, quantized_file
from shrinker.runtimes.onnx.layer_latency import LayerLatencies
from shrinker.runtimes.onnx.session import OnnxModel

FLOAT = "float"
INT8 = "int8"


class OnnxRuntime:
    """A `NetworkRuntime`, which documents the members. It times files on `timing_batch`, with so many `threads`."""

    name = "ONNX Runtime"
    suffix = ".onnx"
    precisions: Sequence[str] = (FLOAT, INT8)
    latency_unit = "ms"
    packages: Sequence[str] = ()
    takes_turns = True
    channel_multiple = 16  # of its integer kernels

    def __init__(self, signature: Signature, timing_batch: Tensor, threads: int) -> None:
        self._signature = signature
        self._timing_batch = timing_batch
        self._threads = threads
        self._layer_latencies = {
            precision: LayerLatencies(len(timing_batch), threads, int8=precision == INT8)
            for precision in self.precisions
        }

    def export(self, model: nn.Module) -> bytes:
        return export_graph(model, self._signature.output_names, self._signature.input_shape)

    def build(self, source: FloatGraph, plan: PrecisionPlan, path: Path) -> None:
        release_freed_memory()
        content = source.content
        if plan.default == INT8:
            in_float = {int(name) for name, precision in plan.layers.items() if precision == FLOAT}
            content = quantized_file(content, source.calibration, in_float)
        write_atomically(path, content)

    def layer_names(self, graph: FloatGraph) -> list[str]:
        return [str(number) for number in range(count_layers(graph.content))]

    def open(self, path: Path) -> AbstractContextManager[NetworkSession]:
        return nullcontext(_ParallelSession(path))

    def open_with_features(self, path: Path) -> NetworkSession:
        model = onnx.load(path)
        layer_inputs = [node.input[0] for node in model.graph.node if node.op_type in LAYER_OPERATORS]
        if layer_inputs:
            model.graph.output.append(onnx.helper.make_empty_tensor_value_info(layer_inputs[-1]))
        return _ParallelSession(model.SerializeToString())

    def benchmark(self, paths: Sequence[Path], seconds: float) -> list[float]:
        release_freed_memory()
        calls = [partial(OnnxModel(path, threads=self._threads), self._timing_batch) for path in paths]
        return benchmark(calls, seconds)

    def layer_latency(self, call: Call, precision: str) -> float:
        return self._layer_latencies[precision](call)

    def depends_on_batch(self, path: Path) -> bool:
        """Return whether the file is quantized dynamically, which takes an activation's range over the whole batch."""
        return any(node.op_type == "DynamicQuantizeLinear" for node in onnx.load(path).graph.node)


class _ParallelSession:
    """Runs one batch on each core, which is faster than all cores on one small batch."""

    def __init__(self, file: Path | bytes) -> None:
        self._session = OnnxModel(file).session
        self._input_name = self._session.get_inputs()[0].name
        release_freed_memory()

    def run(self, batches: Iterable[Tensor]) -> list[Tensor]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            outputs_by_batch = list(pool.map(self._run_one, batches))
        return [torch.cat(parts) for parts in zip(*outputs_by_batch, strict=True)]

    def _run_one(self, batch: Tensor) -> list[Tensor]:
        outputs = self._session.run(None, {self._input_name: batch.contiguous().numpy()})
        return [torch.from_numpy(output) for output in outputs]
