import math

import numpy as np
import pytest

from shrinker import tuning
from shrinker.layers.calls import Call
from shrinker.runtimes.onnx.layer_latency import LayerLatencies, layer_graph
from shrinker.runtimes.onnx.session import OnnxModel

STRIDED = Call(8, 16, (9, 9), (3, 3), (2, 2))
DEPTHWISE = Call(8, 8, (4, 4), (3, 1), groups=8)
LINEAR = Call(8, 4, (5,))


class FakeTimer:
    """Runs a graph, and says that it took 1 ms to start and 1 ms for each output value, times `slowdown`."""

    def __init__(self):
        self.timings = 0
        self.slowdown = 1

    def __call__(self, run):
        self.timings += 1
        (output,) = run()
        return self.slowdown * (1 + output.size) / 1000


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    ("call", "float_shape", "int8_shape"),
    [(STRIDED, (2, 16, 5, 5), (2, 5, 5, 16)), (DEPTHWISE, (2, 8, 4, 4), (2, 4, 4, 8)), (LINEAR, (10, 4), (10, 4))],
)
def test_a_graph_computes_what_its_call_describes(call, float_shape, int8_shape, int8):
    content, inputs = layer_graph(call, batch=2, int8=int8)
    (output,) = OnnxModel(content).session.run(None, {"x": inputs})
    assert output.shape == (int8_shape if int8 else float_shape)
    assert output.size == 2 * call.values
    assert np.issubdtype(output.dtype, np.integer) == int8
    # All inputs and weights are 1, so away from the padding an output counts its multiply-accumulates.
    assert output.max() == call.macs / call.values


def test_the_overhead_of_starting_a_graph_is_subtracted():
    latency = LayerLatencies(batch=1, threads=1, int8=False, timer=FakeTimer())
    assert latency(STRIDED) == pytest.approx(STRIDED.values - 1)  # even the smallest graph has one output
    assert latency(Call(1, 1, (1,))) == pytest.approx(tuning.LEAST_LAYER_FRACTION * 2)


def test_each_call_is_measured_once():
    timer = FakeTimer()
    latency = LayerLatencies(batch=1, threads=1, int8=False, timer=timer)
    first = latency(STRIDED)
    timings = timer.timings
    assert latency(Call(*STRIDED)) == first
    assert timer.timings == timings
    latency(DEPTHWISE)
    assert timer.timings > timings


def test_a_machine_that_slows_down_does_not_make_later_layers_look_slower():
    timer = FakeTimer()
    latency = LayerLatencies(batch=1, threads=1, int8=False, timer=timer)
    latency(LINEAR)
    timer.slowdown = 3
    assert latency(STRIDED) == pytest.approx(STRIDED.values - 1)


def test_the_real_timer_gives_a_cost_that_a_ranking_can_divide_by():
    assert 0 < LayerLatencies(batch=2, threads=1, int8=True)(STRIDED) < math.inf
