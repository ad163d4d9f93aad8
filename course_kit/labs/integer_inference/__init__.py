"""Lab B's target: ResNet20 in integers alone, agreeing with ONNX Runtime."""

from typing import Any

import torch
from torch import Tensor

from course_kit.labs import images
from course_kit.labs.integer_inference import solution
from course_kit.labs.integer_inference.checks import TASKS
from course_kit.labs.integer_inference.runtime import in_onnx_runtime
from course_kit.labs.lab import Goal, Lab, Outcome, Trial
from course_kit.labs.rules import ForbidFloats
from course_utils import measure

_BATCH = 10


def _percent_equal(ours: Tensor, theirs: Tensor) -> float:
    return round(100 * (ours == theirs).double().mean().item(), 2)


def attempt(learner: Any, trial: Trial) -> Outcome:
    """Convert the network with the learner's functions, and compare their kernels with ONNX Runtime's."""
    model: Any = trial.model
    held_out: Any = trial.held_out
    calibration, _ = images.training_images(trial, 128 if trial.is_full else 8)
    grids = learner.calibrate(model, calibration)
    network = learner.convert(model, grids)
    runtime = in_onnx_runtime(model, grids, network)

    # PyTorch's integer products are slow, so the learner's kernels run on a sample, and the runtime's on all.
    pixels = held_out.images[: 100 if trial.is_full else 4]
    logits, *levels = map(torch.from_numpy, runtime.session.run(None, {"images": (pixels / 255).numpy()}))
    with ForbidFloats():
        outputs = torch.cat([learner.run_network(network, batch) for batch in pixels.split(_BATCH)])
        predictions = outputs.argmax(dim=1)
        # Each block gets the runtime's input, since one flipped tie changes the rounding in all later layers.
        blocks = [learner.run_block(block, q[:_BATCH]) for block, q in zip(network["blocks"], levels, strict=False)]
    identical = min(_percent_equal(ours, theirs[:_BATCH]) for ours, theirs in zip(blocks, levels[1:], strict=True))
    lost = measure.accuracy(model, held_out) - measure.accuracy(runtime, held_out)
    return Outcome([identical, _percent_equal(predictions, logits.argmax(dim=1)), round(lost, 2)], runtime)


LAB = Lab(
    solution,
    TASKS,
    goals=(
        Goal("share of levels equal to ONNX Runtime's, in the worst block (%)", at_least=99),
        Goal("share of answers equal to ONNX Runtime's (%)", at_least=97),
        Goal("loss of validation accuracy (points)", at_most=0.75),
    ),
    attempt=attempt,
    advice="Unequal levels point to rounding or to a zero point. Lost accuracy points to `calibrate` or `fold`.",
    notebook_trial=images.notebook_trial,
    grading_trial=images.grading_trial,
)
