"""The milliseconds that one layer takes in ONNX Runtime on this machine, measured on a graph of that layer alone."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from shrinker import tuning
from shrinker.core.timing import time_call
from shrinker.layers.calls import Call
from shrinker.runtimes.onnx.session import OnnxModel

_REFERENCE_LAYER = Call(32, 32, (16, 16), (3, 3))
_SMALLEST_LAYER = Call(1, 1, (1,))


@dataclass(frozen=True)
class LayerLatencies:
    """Call it with a `Call`. A machine's speed drifts, so each layer takes turns with a reference layer."""

    batch: int
    threads: int
    int8: bool
    _known: dict[Call, float] = field(default_factory=dict)

    def __call__(self, call: Call) -> float:
        """Return the layer's time, without the overhead of starting a graph, which a whole network pays only once."""
        ms = self._measured(call)
        return max(tuning.LEAST_LAYER_FRACTION * ms, ms - self._measured(_SMALLEST_LAYER))

    def _measured(self, call: Call) -> float:
        if call not in self._known:
            run = self._runner(call)
            run_reference, reference_ms = self._reference
            affordable = round(tuning.LAYER_TIMING_MS / 1000 / time_call(run))
            turns = max(tuning.FEWEST_TURNS, min(tuning.MOST_LAYER_TURNS, affordable))
            ratios = [time_call(run) / time_call(run_reference) for _ in range(turns)]
            self._known[call] = reference_ms * statistics.median(ratios)
        return self._known[call]

    @cached_property
    def _reference(self) -> tuple[Callable[[], object], float]:
        run = self._runner(_REFERENCE_LAYER)
        return run, 1000 * statistics.median(time_call(run) for _ in range(tuning.REFERENCE_LAYER_TURNS))

    def _runner(self, call: Call) -> Callable[[], object]:
        content, inputs = _graph(call, self.batch, self.int8)
        session, feed = OnnxModel(content, threads=self.threads).session, {"x": inputs}
        return lambda: session.run(None, feed)


def _graph(call: Call, batch: int, int8: bool) -> tuple[bytes, Any]:
    """With the kernel that the runtime picks inside a whole network, and in that kernel's own layout."""
    from onnx import TensorProto, helper, numpy_helper

    numbers, weights = (np.uint8, np.int8) if int8 else (np.float32, np.float32)
    constants: dict[str, Any] = {}
    if not call.kernel:
        inputs = np.ones((batch * call.size[0], call.inputs), numbers)
        constants["w"] = np.ones((call.inputs, call.outputs), weights)
        node = helper.make_node("MatMulInteger" if int8 else "MatMul", ["x", "w"], ["y"])
    else:
        inputs = np.ones((batch, *call.size, call.inputs) if int8 else (batch, call.inputs, *call.size), numbers)
        constants["w"] = np.ones((call.outputs, call.inputs // call.groups, *call.kernel), weights)
        settings: Any = {"strides": call.stride, "group": call.groups, "auto_pad": "SAME_UPPER"}
        node = helper.make_node("Conv", ["x", "w"], ["y"], **settings)
        if int8:
            constants |= {"scale": np.array(1, np.float32), "u": np.array(0, np.uint8), "s": np.array(0, np.int8)}
            names = ["x", "scale", "u", "w", "scale", "s", "scale", "u"]
            node = helper.make_node("QLinearConv", names, ["y"], domain="com.microsoft", channels_last=1, **settings)
    kind = TensorProto.UINT8 if int8 else TensorProto.FLOAT
    graph = helper.make_graph(
        [node],
        "layer",
        [helper.make_tensor_value_info("x", kind, inputs.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    operators = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=operators, ir_version=9).SerializeToString(), inputs
