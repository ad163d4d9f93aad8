"""Lab B's target: ResNet20 in integers alone, agreeing with ONNX Runtime."""

from typing import Any

import torch
from torch import Tensor

from course_kit.labs import images
from course_kit.labs.integer_inference import solution
from course_kit.labs.integer_inference.checks import TASKS
from course_kit.labs.integer_inference.runtime import in_onnx_runtime
from course_kit.labs.lab import Goal, Lab, Outcome, Trial
from course_kit.labs.watching import no_floats
from course_utils import measure

_BATCH = 10


def _percent_equal(ours: Tensor, theirs: Tensor) -> float:
    return round(100 * (ours == theirs).double().mean().item(), 2)


def attempt(work: Any, trial: Trial) -> Outcome:
    model: Any = trial.model
    held_out: Any = trial.held_out
    calibration, compared = (128, 100) if trial.counts else (8, 4)
    grids = work.calibrate(model, images.training_images(trial, calibration)[0])
    network = work.convert(model, grids)
    runtime = in_onnx_runtime(model, grids, network)

    # PyTorch's integer products are slow, so the learner's kernels run on a sample, and the runtime's on all.
    pixels = held_out.images[:compared]
    logits, *levels = map(torch.from_numpy, runtime.session.run(None, {"images": (pixels / 255).numpy()}))
    with no_floats():
        answers = torch.cat([work.run_network(network, batch) for batch in pixels.split(_BATCH)]).argmax(dim=1)
        # Each block gets the runtime's input, since one tipped tie changes the rounding in all later layers.
        blocks = [work.run_block(block, q[:_BATCH]) for block, q in zip(network["blocks"], levels, strict=False)]
    identical = min(_percent_equal(ours, theirs[:_BATCH]) for ours, theirs in zip(blocks, levels[1:], strict=True))
    lost = measure.accuracy(model, held_out) - measure.accuracy(runtime, held_out)
    return Outcome([identical, _percent_equal(answers, logits.argmax(dim=1)), round(lost, 2)], runtime)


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
    own_trial=images.own_trial,
    unseen_trial=images.unseen_trial,
)
