"""Lab A's target: an accuracy at half the FLOPs, without training, and a measured speed-up."""

import copy
from typing import Any

from course_kit.labs import images
from course_kit.labs.channel_pruning import solution
from course_kit.labs.channel_pruning.checks import TASKS
from course_kit.labs.lab import Goal, Lab, Outcome, Trial
from course_utils import measure


def attempt(learner: Any, trial: Trial) -> Outcome:
    """Prune with the learner's recipe, and measure the FLOPs, the accuracy and the speed-up."""
    calibration, _ = images.training_images(trial, 512 if trial.is_full else 8)
    pruned = learner.half_the_flops(copy.deepcopy(trial.model), calibration)
    percent_of_flops = 100 * measure.count_flops(pruned) / measure.count_flops(trial.model)
    batch_size = 32 if trial.is_full else 2
    repeats = 11 if trial.is_full else 2
    times = measure.latencies({"dense": trial.model, "pruned": pruned}, batch_size=batch_size, repeats=repeats)
    speed_up = times["dense"].median / times["pruned"].median
    accuracy = measure.accuracy(pruned, trial.held_out)
    return Outcome([round(percent_of_flops, 2), round(accuracy, 2), round(speed_up, 2)], pruned)


LAB = Lab(
    solution,
    TASKS,
    goals=(
        Goal("share of the FLOPs (%)", at_most=50),
        Goal("validation accuracy (%)", at_least=80),
        Goal("speed-up on one thread", at_least=1.1),
    ),
    attempt=attempt,
    advice="Scan on some of the images, allocate a saving of half the FLOPs, and give `prune_blocks` all the images.",
    notebook_trial=images.notebook_trial,
    grading_trial=images.grading_trial,
    recipe="half_the_flops",
)
