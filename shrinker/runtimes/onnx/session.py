"""Running an exported file in ONNX Runtime."""

from pathlib import Path

import torch
from torch import Tensor, nn

from shrinker.core.errors import CourseError, raise_if_out_of_resources
from shrinker.core.files import user_path


class OnnxModel(nn.Module):
    """An ONNX file, by path or content, that runs on the CPU. Call it or measure it like any model."""

    def __init__(self, file: str | Path | bytes, *, threads: int = 1) -> None:
        import onnxruntime

        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next model in a race
        try:
            content = file if isinstance(file, bytes) else user_path(file).read_bytes()
            self.session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no narrower class
            raise_if_out_of_resources(error)
            raise CourseError(
                f"ONNX Runtime cannot open {'the exported model' if isinstance(file, bytes) else file}: "
                f"{str(error).splitlines()[0]}\nCheck the file, or rewrite the step that it names with standard layers."
            ) from error
        self.bytes = len(content)
        self._input = self.session.get_inputs()[0].name

    def forward(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self.session.run(None, {self._input: images.cpu().contiguous().numpy()})[0])
