"""`compact` against `baseline` through two ready-made quantizers, with every file in each runtime that opens it.

All take turns on one thread at batch 64, in five rounds. It needs an idle machine, and the extra `peers`.

ONNX Runtime's `quantize_static` is per channel, with `reduce_range`, and NNCF has its defaults. Neither trains.
"""

from functools import cache, partial
from pathlib import Path

import torch
from torch import nn

from course_utils import OnnxModel, load_checkpoint, measure
from course_utils.data import ImageData, load_data
from course_utils.storage.export import onnx_bytes
from course_utils.storage.results import RESULTS_FOLDER
from studies.common import Row, fill_in, run_study
from studies.peers import import_peer
from studies.peers.int8 import OpenVinoModel, through_nncf, through_quantize_static

BATCH = 64
ROUNDS = 5
REPEATS = 25


def contenders(data: ImageData) -> dict[tuple[str, str], nn.Module]:
    """Return the models to compare, by the name of the file and of the runtime."""
    dense, compact = (onnx_bytes(load_checkpoint(name, data.name).model) for name in ("baseline", "compact"))
    calibration = [images for images, _ in data.train.head(1600).batches(32)]
    files = {"baseline": dense, "quantize_static": through_quantize_static(dense, calibration), "compact": compact}
    return {
        **{(name, "ONNX Runtime"): OnnxModel(content) for name, content in files.items()},
        **{(name, "OpenVINO"): OpenVinoModel(content, BATCH) for name, content in files.items()},
        ("NNCF", "OpenVINO"): OpenVinoModel(through_nncf(dense, calibration), BATCH),
    }


def study(source: str, out: Path) -> None:
    peers = {name: import_peer(name).__version__ for name in ("nncf", "openvino")}
    data = load_data(source)
    models = contenders(data)
    images, _ = next(data.validation.batches(BATCH))

    @cache
    def rounds() -> list[dict[str, measure.Latency]]:
        calls = {", ".join(key): partial(model, images) for key, model in models.items()}
        return [measure.time_calls(calls, REPEATS) for _ in range(ROUNDS)]

    def measure_file(settings: Row) -> Row:
        key = (settings["model"], settings["runtime"])
        return {
            "test_accuracy": measure.accuracy(models[key], data.test),
            "latency_ms": [times[", ".join(key)].median for times in rounds()],
            "peers": peers,
        }

    torch.set_num_threads(1)
    fill_in(out, ({"dataset": data.name, "model": name, "runtime": runtime} for name, runtime in models), measure_file)


if __name__ == "__main__":
    run_study(__doc__, RESULTS_FOLDER / "int8_peers.jsonl", study)
