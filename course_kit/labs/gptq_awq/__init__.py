"""Lab F's target: a KL divergence with three-bit weights, in the last blocks of SmolLM2."""

import copy
from typing import Any

import torch

from course_kit.labs.gptq_awq import solution, trials
from course_kit.labs.gptq_awq.checks import TASKS
from course_kit.labs.lab import Goal, Lab, Outcome
from course_kit.labs.rules import RuleViolation
from course_utils.exercises.labs.gptq_awq.tail import Tail

_CALIBRATION_WINDOWS = 16


def attempt(learner: Any, trial: Any) -> Outcome:
    """Quantize with the learner's recipe, and measure the bits and the divergence, beside round-to-nearest's."""
    tail = Tail(trial.model)
    calibration = trial.train.tokens[torch.randperm(len(trial.train))[:_CALIBRATION_WINDOWS]]
    stored = learner.three_bits(copy.deepcopy(tail.blocks), tail.before(calibration))
    weights = tail.weights()
    if not isinstance(stored, dict) or stored.keys() != weights.keys():
        raise RuleViolation(
            f"`three_bits` must return a dict with every linear layer, such as {next(iter(weights))!r}."
        )
    size = sum(tensor.nbytes for layer in stored.values() for tensor in layer.values())
    bits = 8 * size / sum(weight.numel() for weight in weights.values())
    # The course's decoder sees only the tensors that were counted.
    restored = {name: solution.restore_layer(layer) for name, layer in stored.items()}
    nearest = {name: solution.dequantize(*solution.round_to_nearest(weight)) for name, weight in weights.items()}
    divergence, control = tail.divergences(tail.before(trial.held_out.tokens), restored, nearest)
    return Outcome([round(bits, 3), round(divergence, 4), round(100 * divergence / control, 1)], stored)


LAB = Lab(
    solution,
    TASKS,
    goals=(
        Goal("number of bits for a weight", at_most=3.65),
        Goal("KL divergence (nats)", at_most=0.06),
        Goal("share of round-to-nearest's divergence (%)", at_most=28),
    ),
    attempt=attempt,
    advice="Use both methods, and all the windows. Choose the damping by the error on held-out text.",
    notebook_trial=trials.notebook_trial,
    grading_trial=trials.grading_trial,
    recipe="three_bits",
)
