"""Before, during or after training? ResNet20 from new weights, at 90% sparsity, with three seeds and plain SGD.

These arms all train for the same number of steps:

dense     the control, unpruned
random    a random mask from the start
snip      SNIP's mask from the start
gradual   gradual magnitude pruning
after     dense for three quarters of the steps, pruned by magnitude, and fine-tuned for the rest

These take their mask from the trained `dense` by magnitude, so each costs two trainings:

ticket    trained again from the same first weights
rewound   trained again from the weights at the end of the warm-up, on the rest of the schedule
fresh     the control: the same mask on other first weights

A training is three epochs. Some shipped runs trained in bfloat16 and others in float32. Their spread includes that
difference, and their times cannot be compared. Lesson 11 has the table.
"""

from dataclasses import replace
from functools import lru_cache

import torch
from torch import nn

from course_utils import Recipe, measure, train
from course_utils.compression import criteria, sparse_training, sparsity
from course_utils.models import ResNet
from course_utils.training import TrainingResult
from studies.common import Row, run_list, study_data

SEEDS = (0, 1, 2)
FROM_DENSE = ("dense", "ticket", "rewound", "fresh")
RUNS = [
    {"arm": arm, "sparsity": 0.9, "epochs": 3, "seed": seed}
    for seed in SEEDS
    for arm in (*FROM_DENSE, "random", "snip", "gradual", "after")
]


@lru_cache(maxsize=1)
def dense_run(source: str, recipe: Recipe, seed: int) -> tuple[TrainingResult, nn.Module, Recipe]:
    return sparse_training.train_with_snapshot(ResNet(seed=seed), study_data(source), recipe, seed=seed)


def trainings(source: str, settings: Row) -> list[TrainingResult]:
    data, arm, target, seed = study_data(source), settings["arm"], settings["sparsity"], settings["seed"]
    recipe = Recipe(
        epochs=settings["epochs"], learning_rate=0.1, batch_size=64, shift=2, check_every=settings["epochs"]
    )
    start: nn.Module = ResNet(seed=seed)
    if arm == "gradual":
        return [sparse_training.prune_gradually(start, data, target, recipe, seed=seed)]
    if arm in ("random", "snip"):
        torch.manual_seed(seed)
        earlier, scores = [], getattr(criteria, arm)(start, data.train.head(1024).batches(128))
    elif arm == "after":
        earlier = [train(start, data, replace(recipe, epochs=0.75 * recipe.epochs), seed=seed)]
        start, recipe = earlier[0].model, replace(recipe, epochs=0.25 * recipe.epochs, learning_rate=0.05)
        scores = criteria.magnitude(start)
    else:
        dense, early, rest_of_recipe = dense_run(source, recipe, seed)
        if arm == "dense":
            return [dense]
        earlier, scores = [dense], criteria.magnitude(dense.model)
        if arm == "rewound":
            start, recipe = early, rest_of_recipe
        elif arm == "fresh":
            start = ResNet(seed=seed + 1000)
    return [*earlier, sparse_training.train_masked(start, sparsity.select(scores, target), data, recipe, seed=seed)]


def run(source: str, settings: Row) -> Row:
    stages = trainings(source, settings)
    return {
        "test_accuracy": measure.accuracy(stages[-1].model, study_data(source).test),
        "validation_accuracy": stages[-1].best.validation_accuracy,
        "nonzero_weights": measure.count_nonzero_weights(stages[-1].model),
        "images_seen": sum(stage.images_seen for stage in stages),
        "seconds": sum(stage.seconds for stage in stages),
    }


if __name__ == "__main__":
    run_list("when_to_prune")
