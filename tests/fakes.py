"""Runtimes and a clock under which no test of a search depends on the speed of the machine."""

from contextlib import nullcontext
from types import SimpleNamespace

import onnx
import torch

from shrinker import api
from shrinker.runtimes.onnx.runtime import OnnxRuntime


class FakeRuntime(OnnxRuntime):
    """Builds and runs real files, but a file's latency is its number of weights."""

    int8_fraction = 0.4
    """The time that an int8 weight takes, beside a float one."""

    def benchmark(self, paths, seconds):
        return [self.latency(path) for path in paths]

    def latency(self, path):
        tensors = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
        weights = [tensor for tensor in tensors if tensor.ndim > 1]
        return sum(weight.size * (self.int8_fraction if weight.dtype == "int8" else 1) for weight in weights) / 1000

    def layer_latency(self, call, precision):
        return call.weights * (self.int8_fraction if precision == "int8" else 1) / 1000


def use_fake_runtime(patch, runtime=FakeRuntime):
    """For tests that go through `course_utils.shrink` or the command line, which take no runtime."""
    patch.setattr(api, "OnnxRuntime", runtime)


class LookupRuntime:
    """Has no files. By a file's name, it looks up its latency, and its logits for images that hold a row's number."""

    suffix = ".onnx"
    latency_unit = "ms"
    packages = ()
    takes_turns = True

    def __init__(self, latencies, logits):
        self.latencies = latencies
        self.logits = logits

    def benchmark(self, paths, seconds):
        return [self.latencies[path.stem] for path in paths]

    def open(self, path):
        def run(batches):
            rows = (255 * torch.cat(list(batches))).round().long().flatten()
            return [self.logits[path.stem][rows]]

        return nullcontext(SimpleNamespace(run=run))


class FakeClock:
    """Moves on by `tick` seconds each time that it is read."""

    def __init__(self, tick=0.001):
        self.time = 0.0
        self.tick = tick

    def __call__(self):
        self.time += self.tick
        return self.time
