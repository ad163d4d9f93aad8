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
        # Idle threads that keep spinning would slow down the next model in a benchmark.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            content = file if isinstance(file, bytes) else user_path(file).read_bytes()
            self.session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no narrower class
            raise_if_out_of_resources(error)
            subject = "the exported model" if isinstance(file, bytes) else file
            cause = str(error).partition("\n")[0]
            raise CourseError(
                f"ONNX Runtime cannot open {subject}: {cause}\n"
                "Check the file, or rewrite the step that it names with standard layers."
            ) from error
        self.bytes = len(content)
        self._input_name = self.session.get_inputs()[0].name

    def forward(self, images: Tensor) -> Tensor:
        """Return the file's first output, on the CPU."""
        outputs = self.session.run(None, {self._input_name: images.cpu().contiguous().numpy()})
        return torch.from_numpy(outputs[0])
