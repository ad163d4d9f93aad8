"""Factor or prune? The shipped `baseline` at half its FLOPs, with the same fine-tuning and three seeds.

svd      each chosen convolution becomes two
tucker   each chosen convolution becomes three
fastnas  the control: channels are removed

The seed changes only the fine-tuning. Lesson 12 measures the latencies.

BatchNorm is recalibrated, and fine-tuning is 0.75 epochs of SGD at 0.02. So short a recovery shows which arm recovers
sooner, and not where each would end. Lesson 12 has the table.
"""

from functools import cache

from torch import nn

from course_utils import Recipe, load_checkpoint, measure, train
from course_utils.compression import fastnas, low_rank
from course_utils.data import ImageData
from course_utils.training import TrainingResult
from studies.common import Row, run_list, study_data

SEEDS = (0, 1, 2)
RUNS = [
    {"flops": "50%", "epochs": 0.75, "arm": arm, "seed": seed} for seed in SEEDS for arm in ("svd", "tucker", "fastnas")
]


@cache
def shrunk(source: str, arm: str, flops: str) -> nn.Module:
    """Return `baseline` within the FLOPs budget, recalibrated but not fine-tuned."""
    data = study_data(source)
    baseline = load_checkpoint("baseline", data.name)
    if arm == "fastnas":
        return fastnas.prune(baseline.model, data, flops, trained_with=baseline.recipe)
    factored = low_rank.factor(baseline.model, low_rank.choose_ranks(baseline.model, flops, method=arm))
    return fastnas.recalibrate(factored, fastnas.calibration_batches(data.train.batches(32), baseline.recipe))


def run(source: str, settings: Row) -> Row:
    data = study_data(source)
    start = shrunk(source, settings["arm"], settings["flops"])
    result = train(start, data, Recipe(epochs=settings["epochs"], learning_rate=0.02, shift=2), seed=settings["seed"])
    return measurements(start, result, data)


def measurements(start: nn.Module, result: TrainingResult, data: ImageData) -> Row:
    """Return the row of a model `start` and its fine-tuning."""
    return {
        "test_accuracy": measure.accuracy(result.model, data.test),
        "validation_accuracy": result.best.validation_accuracy,
        "validation_accuracy_before": measure.accuracy(start, data.validation),
        "parameters": measure.count_parameters(start),
        "flops": measure.count_flops(start),
        "seconds": result.seconds,
    }


if __name__ == "__main__":
    run_list("low_rank")
