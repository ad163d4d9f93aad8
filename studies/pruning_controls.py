"""Did pruning earn its accuracy? Three arms that see equally many images, with three seeds.

fine_tuned  train the dense network, prune it with FastNAS, fine-tune it
dense       train the dense network, then give it the same fine-tuning, unpruned
scratch     train the pruned architecture from new weights, for both stages' epochs together (Liu et al., 2019)

All arms use plain SGD.

Each sees 135,000 images: two epochs and then one, or three. That is far from convergence, and the fresh network gets
its widths free from the search. Lesson 03 has the table.
"""

from dataclasses import replace
from functools import lru_cache

from torch import nn

from course_utils import Recipe, measure, train
from course_utils.compression import fastnas
from course_utils.data import load_data
from course_utils.models import ResNet
from course_utils.training import TrainingResult
from studies.common import Row, run_list, study_data

SEEDS = (0, 1, 2)
ARMS = ("fine_tuned", "dense", "scratch")
EPOCHS = {"dense_epochs": 2, "tuning_epochs": 1}
TRAINING = Recipe(epochs=EPOCHS["dense_epochs"], learning_rate=0.2, shift=2)
TUNING = Recipe(epochs=EPOCHS["tuning_epochs"], learning_rate=0.05, shift=2)
RUNS = [{**EPOCHS, "seed": seed, "arm": arm} for seed in SEEDS for arm in ARMS]


@lru_cache(maxsize=1)
def shared_start(source: str, seed: int) -> tuple[TrainingResult, nn.Module]:
    dense = train(ResNet(seed=seed), load_data(source), TRAINING, seed=seed)
    return dense, fastnas.prune(dense.model, study_data(source), 60e6, trained_with=TRAINING)


def run(source: str, settings: Row) -> Row:
    data = load_data(source)
    arm, seed = settings["arm"], settings["seed"]
    dense, subnet = shared_start(source, seed)
    assert isinstance(subnet, ResNet)
    if arm == "scratch":
        whole_budget = replace(TRAINING, epochs=TRAINING.epochs + TUNING.epochs)
        stages = [train(ResNet(**subnet.architecture(), seed=seed), data, whole_budget, seed=seed)]
    else:
        stages = [dense, train(dense.model if arm == "dense" else subnet, data, TUNING, seed=seed)]
    model = stages[-1].model
    return {
        "test_accuracy": measure.accuracy(model, data.test),
        "validation_accuracy": stages[-1].best.validation_accuracy,
        "parameters": measure.count_parameters(model),
        "flops": measure.count_flops(model),
        "images_seen": sum(stage.images_seen for stage in stages),
        "seconds": sum(stage.seconds for stage in stages),  # of training, without the search
    }


if __name__ == "__main__":
    run_list("pruning_controls")
