"""Makes the checkpoint `supernet`: one set of weights for many networks (Guo et al., 2020), which lab E searches.

It starts as `baseline`, with each block's inner channels sorted by importance. Each step then trains one subnet, drawn
uniformly from the lab's search space, on the labels. A subnet needs its own BatchNorm statistics: the stored ones, and
the recorded accuracy, are the whole network's. With `--data shapes` it makes that set's own, in half an epoch.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from course_kit.labs.architecture_search.space import SPACE
from course_utils import Recipe, load_checkpoint, measure, save_checkpoint, train
from course_utils.compression.batchnorm import calibration_batches
from course_utils.data import load_data
from course_utils.storage.checkpoints import REFERENCE_FOLDER, SUFFIX
from shrinker.core.allocator import keep_freed_memory
from shrinker.passes.batchnorm import recalibrate
from studies.common import provenance, run_study
from studies.tiny.shapes import narrowed

# Its one check is the last step's, since the running statistics of a mix of subnets suit none of them.
RECIPE = Recipe(epochs=10, learning_rate=0.03, muon_rate=0.007, warmup=0.03, shift=2, check_every=10)


def subnet_logits(model: Any, design: list[int], images: Tensor) -> Tensor:
    """Return a subnet's logits, with BatchNorm on the batch's own statistics.

    It computes on slices of the weights, so a small subnet is quick to train.
    """

    def normalized(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
        return F.batch_norm(x, None, None, norm.weight[: x.shape[1]], norm.bias[: x.shape[1]], training=True)

    x = model.bn1(model.conv1(model.normalize(images))).relu()
    for block, width in zip(model.blocks().values(), design, strict=True):
        if width:
            inner = normalized(F.conv2d(x, block.conv1.weight[:width], None, block.conv1.stride, 1), block.bn1).relu()
            branch = normalized(F.conv2d(inner, block.conv2.weight[:, :width], None, 1, 1), block.bn2)
            x = (branch + block.shortcut(x)).relu()
    logits: Tensor = model.linear(x.mean(dim=(2, 3)))
    return logits


def _loss_of_a_random_subnet(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    design = [choices[int(torch.randint(len(choices), ()))] for choices in SPACE]
    return F.cross_entropy(subnet_logits(model, design, images), labels)


def make_supernet(source: str, out: Path) -> None:
    """Train the supernet, and save it under `out`."""
    data = load_data(source)
    recipe = replace(RECIPE, epochs=0.5) if data.name == "shapes" else RECIPE
    baseline: Any = load_checkpoint("baseline", data.name).model
    shape = baseline.architecture()
    by_importance = narrowed(baseline, shape["widths"], shape["inner_widths"], projection=False)
    run = train(by_importance, data.subset(validation=10), recipe, loss=_loss_of_a_random_subnet)
    model = recalibrate(run.model, calibration_batches(data.train.batches(64), recipe))
    record = {
        "script": "studies/supernet.py",
        "seed": 0,
        "seconds": run.seconds,
        "images_seen": run.images_seen,
        "test_accuracy": measure.accuracy(model, data.test),
        "validation_accuracy": measure.accuracy(model, data.validation),
        "parameters": measure.count_parameters(model),
        "flops": measure.count_flops(model),
    }
    save_checkpoint(model, out / data.name / f"supernet{SUFFIX}", data, recipe=recipe, record=record | provenance())


if __name__ == "__main__":
    keep_freed_memory()
    run_study(__doc__, REFERENCE_FOLDER, make_supernet)
