"""Timing engines, against imitations of TensorRT's run time and of CUDA. No real engine is run."""

import math
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from shrinker.core import CourseError
from shrinker.core.batches import Arguments
from shrinker.layers.calls import Call
from shrinker.runtimes.base import Signature
from shrinker.runtimes.tensorrt import engines
from shrinker.runtimes.tensorrt.runtime import TensorRtRuntime

STREAM = 7


class Gpu:
    """Its work takes time only on its own clock, which an event can tell only once it has been waited for."""

    def __init__(self):
        self.ms = 0
        self.bytes_at = {}
        self.builds = []

    def copy(self, tensor):
        copied = tensor.clone()
        self.bytes_at[copied.data_ptr()] = copied.nbytes
        return copied

    def event(self, enable_timing):
        assert enable_timing
        event = SimpleNamespace()
        event.record = lambda stream: vars(event).update(ms=self.ms, is_done=False, stream=stream.cuda_stream)
        event.synchronize = lambda: vars(event).update(is_done=True)
        event.elapsed_time = lambda end: end.ms - event.ms if end.is_done and end.stream == STREAM else math.nan
        return event

    def build(self, content, batches):
        self.builds.append((content, batches))
        return content


class Engine:
    """Takes `tokens`, and gives `scores` of the same shape. Its file holds its milliseconds for each token."""

    num_io_tensors = 2

    def __init__(self, gpu, content):
        self._gpu = gpu
        self._ms = float(content)
        self._addresses = {}

    def get_tensor_name(self, number):
        return ("tokens", "scores")[number]

    def get_tensor_dtype(self, name):
        return SimpleNamespace(itemsize={"tokens": 8, "scores": 4}[name])

    def create_execution_context(self):
        return self

    def set_input_shape(self, name, shape):
        self._shape = shape
        return name == "tokens"

    def get_tensor_shape(self, name):
        return self._shape

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream_handle):
        assert stream_handle == STREAM
        for name in ("tokens", "scores"):
            needed = math.prod(self._shape) * self.get_tensor_dtype(name).itemsize
            assert self._gpu.bytes_at[self._addresses[name]] == needed
        self._gpu.ms += self._ms * math.prod(self._shape)
        return self._ms > 0


def install(monkeypatch, **versions):
    monkeypatch.setattr(engines, "default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    for package in engines.PACKAGES:
        module = SimpleNamespace(__spec__=ModuleSpec(package, None), __version__=versions.get(package))
        monkeypatch.setitem(sys.modules, package, module if package in versions else None)


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    install(monkeypatch, tensorrt="11.0.0")
    library = SimpleNamespace(build=gpu.build, load=lambda content: Engine(gpu, content), failure=CourseError)
    monkeypatch.setattr(engines, "library", lambda package: library)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: gpu.copy(tensor))
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: SimpleNamespace(cuda_stream=STREAM))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return gpu


def runtime_for(*lengths, batch=1):
    batches = [Arguments((torch.ones(batch, length, dtype=torch.long),), {}) for length in lengths]
    return TensorRtRuntime(Signature({"tokens": {0: "batch", 1: "length"}}, ["scores"], batches), batches, 1)


def files(folder, *milliseconds):
    paths = [folder / f"{number}.onnx" for number in range(len(milliseconds))]
    for path, ms in zip(paths, milliseconds, strict=True):
        path.write_text(str(ms), encoding="utf-8")
    return paths


@pytest.mark.parametrize(
    ("versions", "reason"),
    [({}, "not installed"), ({"tensorrt": "8.6.1"}, "version 10 or later"), ({"tensorrt_rtx": "1.7.1"}, None)],
)
def test_a_gpu_is_not_enough_for_timing(versions, reason, monkeypatch):
    install(monkeypatch, **versions)
    assert reason in engines.why_untimed() if reason else engines.why_untimed() is None


@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (10, 0)], ids=["T4", "H100", "B200"])
def test_a_gpu_without_rtx_support_needs_the_package_tensorrt(monkeypatch, capability):
    install(monkeypatch, tensorrt_rtx="1.7.1")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert "needs the package tensorrt." in engines.why_untimed()


def test_a_latency_is_the_gpus_mean_time_over_the_batches(gpu, tmp_path):
    assert runtime_for(2, 4, 9).benchmark(files(tmp_path, 1, 0.5), 0.1) == pytest.approx([5, 2.5])
    assert gpu.builds[0][1] == [{"tokens": (1, length)} for length in (2, 4, 9)]


def test_an_engine_is_built_once_for_each_content(gpu, tmp_path):
    runtime = runtime_for(2)
    runtime.benchmark(files(tmp_path, 1, 2), 0)
    assert runtime.benchmark(files(tmp_path, 1, 3), 0) == pytest.approx([2, 6])  # as a draft is overwritten
    assert [content for content, _ in gpu.builds] == [b"1", b"2", b"3"]


def test_an_engine_that_fails_gives_no_latency(gpu, tmp_path):
    with pytest.raises(CourseError, match="run its engine"):
        runtime_for(2).benchmark(files(tmp_path, 0), 0)


def test_an_output_of_unknown_shape_is_refused(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "get_tensor_shape", lambda *_: (1, -1))
    with pytest.raises(CourseError, match="output scores depends on the inputs' values"):
        runtime_for(2).benchmark(files(tmp_path, 1), 0)


def test_cuts_are_ranked_without_engines_and_width_counts_only_with_enough_work(gpu):
    wide, narrow = (Call(64, outputs, (8, 8), (3, 3)) for outputs in (64, 32))
    kept = [
        runtime.layer_latency(narrow, "int8") / runtime.layer_latency(wide, "int8")
        for runtime in (runtime_for(2), runtime_for(2, batch=1024))
    ]
    assert kept[0] > 0.9 and kept[1] < 0.6 and gpu.builds == []


@pytest.mark.parametrize(
    ("kind", "member", "arguments"),
    [
        ("Runtime", "deserialize_cuda_engine", ""),
        ("ICudaEngine", "create_execution_context", ""),
        ("ICudaEngine", "num_io_tensors", ""),
        ("ICudaEngine", "get_tensor_name", "index"),
        ("ICudaEngine", "get_tensor_dtype", "name: str"),
        ("DataType", "itemsize", ""),
        ("IExecutionContext", "set_input_shape", "name: str, shape"),
        ("IExecutionContext", "get_tensor_shape", "name: str"),
        ("IExecutionContext", "set_tensor_address", "name: str, memory"),
        ("IExecutionContext", "execute_async_v3", "stream_handle"),
    ],
)
def test_the_real_library_has_what_the_imitation_has(kind, member, arguments):
    tensorrt = pytest.importorskip("tensorrt_rtx", reason="needs the extra `tensorrt`")
    assert arguments in (getattr(getattr(tensorrt, kind), member).__doc__ or "")
