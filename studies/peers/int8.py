"""Two ready-made ways from a float ONNX file to int8, and the runtime that goes with the second."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from onnxruntime import quantization
from torch import Tensor, nn

from studies.peers import import_peer


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: list[Tensor]) -> None:
        self.feeds = ({"images": images.numpy()} for images in batches)

    def get_next(self) -> dict[str, Any] | None:
        return next(self.feeds, None)


def through_quantize_static(content: bytes, batches: list[Tensor], reduce_range: bool = True, **options: Any) -> bytes:
    """Quantize with ONNX Runtime. Without `reduce_range`, the sums would overflow on a CPU that lacks VNNI."""
    with tempfile.TemporaryDirectory() as folder:
        source, prepared, result = (Path(folder) / f"{name}.onnx" for name in ("float", "prepared", "int8"))
        source.write_bytes(content)
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            result,
            _Reader(batches),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=reduce_range,
            **options,
        )
        return result.read_bytes()


def through_nncf(content: bytes, batches: list[Tensor]) -> Any:
    """Quantize with NNCF's default settings, and return an OpenVINO model."""
    nncf = import_peer("nncf")
    images = [image[None].numpy() for batch in batches for image in batch]
    return nncf.quantize(import_peer("openvino").Core().read_model(content), nncf.Dataset(images))


class OpenVinoModel(nn.Module):
    """An ONNX file's content or an OpenVINO model, on one thread. A fixed batch size lets it choose its kernels."""

    def __init__(self, model: Any, batch_size: int) -> None:
        super().__init__()
        core = import_peer("openvino").Core()
        model = core.read_model(model) if isinstance(model, bytes) else model.clone()
        self.batch_size = batch_size
        model.reshape([batch_size, *(side.get_length() for side in list(model.input().partial_shape)[1:])])
        settings = {"INFERENCE_NUM_THREADS": 1, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        self.request = core.compile_model(model, "CPU", settings).create_infer_request()

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self._run(batch) for batch in images.split(self.batch_size)])

    def _run(self, images: Tensor) -> Tensor:
        missing = self.batch_size - len(images)
        full = torch.cat([images, images.new_zeros(missing, *images.shape[1:])]) if missing else images.contiguous()
        return torch.from_numpy(self.request.infer([full.numpy()], share_inputs=True)[0])[: len(images)]
