"""Lab D's target: a file under a size, which opens again as an accurate network."""

import copy
from typing import Any

from course_kit.labs import images
from course_kit.labs.deep_compression import solution
from course_kit.labs.deep_compression.checks import TASKS
from course_kit.labs.lab import Goal, Lab, Outcome, Trial
from course_kit.labs.rules import RuleViolation
from course_utils import measure
from course_utils.models.resnet import ResNet


def attempt(learner: Any, trial: Trial) -> Outcome:
    """Compress with the learner's recipe, and measure the file's size, its accuracy, and the decoder's errors."""
    if trial.is_full:
        batches = images.training_batches(trial, count=90, size=64)
    else:
        batches = images.training_batches(trial, count=3, size=8)
    content = learner.deep_compress(copy.deepcopy(trial.model), batches)
    if not isinstance(content, bytes):
        raise RuleViolation(f"`deep_compress` returns a {type(content).__name__}. Return the bytes of `write_file`.")
    # The course's reader knows nothing but the bytes, so whatever it finds is really in the file.
    reference = solution.read_file(content, ResNet())
    decoded = learner.read_file(content, ResNet())
    pairs = zip(decoded.state_dict().values(), reference.state_dict().values(), strict=True)
    misread = sum(int((given != expected).sum()) for given, expected in pairs)
    return Outcome([len(content), round(measure.accuracy(reference, trial.held_out), 2), misread], content)


LAB = Lab(
    solution,
    TASKS,
    goals=(
        Goal("size of the file (bytes)", at_most=68_000),
        Goal("validation accuracy of the opened file (%)", at_least=85.5),
        Goal("number of values that your decoder misreads", at_most=0),
    ),
    attempt=attempt,
    advice="Sparsity and the codebooks' lengths set the size. Give small layers longer ones. Use all the batches.",
    notebook_trial=images.notebook_trial,
    grading_trial=images.grading_trial,
    recipe="deep_compress",
)
