"""Lab C's target: an accuracy with three-bit weights and activations, after a short training."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from course_kit.labs import images
from course_kit.labs.lab import Goal, Lab, Outcome, Trial
from course_kit.labs.quantization_aware_training import solution
from course_kit.labs.quantization_aware_training.checks import TASKS
from course_kit.labs.rules import RuleViolation
from course_utils import measure
from course_utils.models.resnet import ResNet
from course_utils.profiles import PROFILES
from shrinker.loading.images.augmentation import augment


def attempt(learner: Any, trial: Trial) -> Outcome:
    """Train with the learner's recipe, and measure the accuracy of the exported integers."""
    if trial.is_full:
        batches = images.training_batches(trial, count=100, size=64)
    else:
        batches = images.training_batches(trial, count=3, size=8)
    trained_with = PROFILES["full"].baseline  # BatchNorm's statistics must come from images like the training's
    batches = [(augment(x, shift=trained_with.shift, cutout=trained_with.cutout), y) for x, y in batches]
    network = _from_integers(learner.three_bits(copy.deepcopy(trial.model), batches))
    return Outcome([round(measure.accuracy(network, trial.held_out), 2)], network)


def _from_integers(exported: Any) -> ResNet:
    """Build a new network from the exported tensors alone. It rounds its own inputs, so it does have three bits."""
    if not isinstance(exported, Mapping):
        raise RuleViolation(f"`three_bits` returns a {type(exported).__name__}. Return the dict from `export`.")
    network = ResNet()
    state = dict(exported)
    for name, conv in solution.block_convolutions(network).items():
        levels = state[f"{name}.weight"]
        if levels.dtype != torch.int8 or levels.min() < -4 or levels.max() > 3:
            raise RuleViolation(f"The weight of {name} must be int8, with the three-bit levels from -4 to 3.")
        state[f"{name}.weight"] = levels * state.pop(f"{name}.weight_step").view(len(levels), 1, 1, 1)
        conv.register_forward_pre_hook(partial(_quantize_input, float(state.pop(f"{name}.input_step"))))
    network.load_state_dict(state)
    return network.eval()


def _quantize_input(step: float, _: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    """Round a layer's input to three unsigned bits, as a forward pre-hook."""
    return step * (arguments[0] / step).round().clamp(0, 7)


LAB = Lab(
    solution,
    TASKS,
    goals=(Goal("validation accuracy at three bits (%)", at_least=88.5),),
    attempt=attempt,
    advice="Convert, distil on all the batches, recalibrate and export. Try rates that are three times apart.",
    notebook_trial=images.notebook_trial,
    grading_trial=images.grading_trial,
    recipe="three_bits",
)
