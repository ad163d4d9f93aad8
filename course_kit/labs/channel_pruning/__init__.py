"""Lab A's target: an accuracy at half the FLOPs, without training, and a measured speed-up."""

import copy
from typing import Any

from course_kit.labs import images
from course_kit.labs.channel_pruning import solution
from course_kit.labs.channel_pruning.checks import TASKS
from course_kit.labs.lab import Goal, Lab, Outcome, Trial
from course_utils import measure


def attempt(work: Any, trial: Trial) -> Outcome:
    calibration, timed, repeats = (512, 32, 11) if trial.counts else (8, 2, 2)
    pruned = work.half_the_flops(copy.deepcopy(trial.model), images.training_images(trial, calibration)[0])
    share = 100 * measure.count_flops(pruned) / measure.count_flops(trial.model)
    times = measure.latencies({"dense": trial.model, "pruned": pruned}, batch_size=timed, repeats=repeats)
    speed_up = times["dense"].median / times["pruned"].median
    return Outcome([round(share, 2), round(measure.accuracy(pruned, trial.held_out), 2), round(speed_up, 2)], pruned)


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
    own_trial=images.own_trial,
    unseen_trial=images.unseen_trial,
    recipe="half_the_flops",
)
