"""Lab D's target: a file under a size, which opens again as an accurate network."""

import copy
from typing import Any

from course_kit.labs import images
from course_kit.labs.deep_compression import solution
from course_kit.labs.deep_compression.checks import TASKS
from course_kit.labs.lab import Goal, Lab, Outcome, Trial
from course_kit.labs.watching import RuleBroken
from course_utils import measure
from course_utils.models.resnet import ResNet


def attempt(work: Any, trial: Trial) -> Outcome:
    batches = images.training_batches(trial, *((90, 64) if trial.counts else (3, 8)))
    content = work.deep_compress(copy.deepcopy(trial.model), batches)
    if not isinstance(content, bytes):
        raise RuleBroken(f"`deep_compress` returns a {type(content).__name__}. Return the bytes of `write_file`.")
    # The course's reader knows nothing but the bytes, so whatever it finds is really in the file.
    theirs, ours = solution.read_file(content, ResNet()), work.read_file(content, ResNet())
    pairs = zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True)
    misread = sum(int((mine != right).sum()) for mine, right in pairs)
    return Outcome([len(content), round(measure.accuracy(theirs, trial.held_out), 2), misread], content)


LAB = Lab(
    solution,
    TASKS,
    goals=(
        Goal("size of the file (bytes)", at_most=68_000),
        Goal("validation accuracy of the opened file (%)", at_least=85.5),
        Goal("number of values that your decoder misreads", at_most=0),
    ),
    attempt=attempt,
    advice="Sparsity and the codebooks' lengths set the size. Small layers cost little to spare. Use all the batches.",
    own_trial=images.own_trial,
    unseen_trial=images.unseen_trial,
    recipe="deep_compress",
)
