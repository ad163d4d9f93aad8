"""Are the compressed files really smaller and faster? Exports the reference checkpoints, and measures the files.

The files take turns in ONNX Runtime on one thread, in five rounds. It needs an idle machine.
It also draws the README's chart.

A round has 400 calls at batch 1 and 25 at batch 64, each after a warm-up. A time is the median of the rounds' medians,
and a speed-up is over the dense float file in the same round. `baseline in int8` is calibrated on 1,600 training
images, and not trained. `deployment_without_vnni.jsonl` is this study on such a CPU, written with --out.
"""

from functools import cache
from pathlib import Path

from course_utils import OnnxModel, load_checkpoint, load_results, measure
from course_utils._system.settings import BUNDLED
from course_utils.compression.quantization import to_int8
from course_utils.data import load_data
from course_utils.lesson.scoreboard import Score, Scoreboard
from course_utils.plots.charts import scores_png
from course_utils.storage.export import onnx_bytes
from course_utils.storage.results import RESULTS_FOLDER
from shrinker.core.files import write_atomically
from studies.common import Row, fill_in, run_study

MODELS = ("baseline", "baseline in int8", "pruned", "distilled", "compact", "tiny")
ROUNDS = 5
REPEATS = {1: 400, 64: 25}  # by batch size
CHART = BUNDLED / "docs" / "scoreboard.png"


def study(source: str, out: Path) -> None:
    data = load_data(source)
    models = {name: load_checkpoint(name.split()[0], data.name).model for name in MODELS}
    models |= {name: to_int8(models[name], data.train.batches(32)) for name in MODELS if name.endswith(" in int8")}
    files = {name: OnnxModel(onnx_bytes(model, data.classes)) for name, model in models.items()}

    @cache
    def rounds(batch_size: int) -> list[dict[str, measure.Latency]]:
        return [measure.latencies(files, batch_size=batch_size, repeats=REPEATS[batch_size]) for _ in range(ROUNDS)]

    def measure_file(settings: Row) -> Row:
        name = settings["model"]
        return {
            "test_accuracy": measure.accuracy(files[name], data.test),
            "test_images": len(data.test),
            "parameters": measure.count_parameters(models[name]),
            "nonzero_weights": measure.count_nonzero_weights(models[name]),
            "flops": measure.count_flops(models[name]),
            "bytes": files[name].bytes,
            "latency_ms": {size: [times[name].median for times in rounds(size)] for size in REPEATS},
            "speed_up": {size: [t["baseline"].median / t[name].median for t in rounds(size)] for size in REPEATS},
        }

    fill_in(out, ({"dataset": data.name, "model": name} for name in MODELS), measure_file)
    if out.resolve() == RESULTS_FOLDER / "deployment.jsonl":
        write_atomically(CHART, chart(load_results(out)))


def chart(rows: list[Row]) -> bytes:
    """Return the README's chart as a PNG file."""
    copied = ("test_accuracy", "parameters", "nonzero_weights", "flops", "bytes")
    scores = tuple(
        Score(
            name=row["settings"]["model"],
            latency_ms=sorted(row["latency_ms"]["64"])[ROUNDS // 2],
            seconds=None,
            **{key: row[key] for key in copied},
        )
        for row in rows
    )
    return scores_png(Scoreboard(rows[0]["settings"]["dataset"], rows[0]["test_images"], "", scores))[0]


if __name__ == "__main__":
    run_study(__doc__, RESULTS_FOLDER / "deployment.jsonl", study)
