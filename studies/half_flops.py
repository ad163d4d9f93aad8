"""`baseline` at half its FLOPs: three ways to shrink it, each with two recoveries of equal steps. Three seeds.

fastnas        Model Optimizer's search
torch_pruning  Torch-Pruning's group magnitude, ranked globally. It needs the extra `peers`
tucker         Tucker-2 factors

plain   fine-tuning on the labels, with SGD
course  distillation from `baseline`, with Muon

BatchNorm is recalibrated in every arm. The seed changes only the recovery.

A recovery is one epoch; the course's steps also pay for the teacher's forward pass. Each method is represented by one
shrunken network. Like FastNAS, Torch-Pruning leaves the stages' widths alone, which the padding shortcuts fix.
"""

from functools import cache

from torch import nn

from course_utils import Recipe, load_checkpoint, measure, train
from course_utils.compression import distillation, fastnas
from course_utils.models import ResNet
from studies import low_rank
from studies.common import Row, run_list, study_data
from studies.peers import group_pruner

SEEDS = (0, 1, 2)
RUNS = [
    {"epochs": 1, "method": method, "recovery": recovery, "seed": seed}
    for seed in SEEDS
    for method in ("fastnas", "torch_pruning", "tucker")
    for recovery in ("plain", "course")
]


@cache
def halved(source: str, method: str) -> nn.Module:
    """Return `baseline` at half its FLOPs, before any recovery."""
    if method != "torch_pruning":
        return low_rank.shrunk(source, method, "50%")
    data = study_data(source)
    baseline = load_checkpoint("baseline", data.name)
    assert isinstance(baseline.model, ResNet)
    pruned = group_pruner.prune(baseline.model, measure.count_flops(baseline.model) / 2)
    return fastnas.recalibrate(pruned, fastnas.calibration_batches(data.train.batches(32), baseline.recipe))


def run(source: str, settings: Row) -> Row:
    data = study_data(source)
    start = halved(source, settings["method"])
    epochs = settings["epochs"]
    seed = settings["seed"]
    if settings["recovery"] == "plain":
        result = train(start, data, Recipe(epochs=epochs, learning_rate=0.02, shift=2), seed=seed)
    else:
        recipe = Recipe(epochs=epochs, learning_rate=0.02, muon_rate=0.008, shift=2, check_every=epochs)
        result = distillation.distill(start, load_checkpoint("baseline", data.name), data, recipe, seed=seed)
    return low_rank.measurements(start, result, data)


if __name__ == "__main__":
    run_list("half_flops")
