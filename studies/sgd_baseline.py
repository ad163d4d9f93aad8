"""Does Muon cause the baseline's even channels and flat spectra? ResNet20 trained with plain SGD, beside it.

The SGD network has the recipe of `baseline` without Muon: 80 epochs, the same first weights and the same batches. It is
one seed, and its learning rate of 0.1 was not tuned. Its checkpoint goes to `COURSE_HOME/studies`. Both networks get
the measurements of lessons 02, 09 and 12:

importance  in each block, the weakest quarter of the inner channels' importance, as a fraction of the strongest's
spectrum    for each convolution, the fraction of the energy in its first quarter of singular values, and a random one's
criteria    validation accuracy without a quarter of each block's channels, or 80% of all weights, after recalibration

The criteria score on 1,024 training images, and ablation on 256. The random control has five draws. No network is
retrained.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from course_utils import load_checkpoint, measure, save_checkpoint, train
from course_utils.compression import criteria, fastnas, sparsity
from course_utils.data import ImageData, load_data
from course_utils.models import ResNet
from course_utils.profiles import PROFILES
from studies.common import Row, provenance, resume_file, run_list, study_data, work_folder

RECIPE = replace(PROFILES["full"].baseline, muon_rate=0)
RANDOM_DRAWS = 5
CHANNEL_SPARSITY = 0.25
WEIGHT_SPARSITY = 0.8
RUNS = [{"optimizer": "muon"}, {"optimizer": "sgd"}]


def sgd_checkpoint(data: ImageData) -> Path:
    """Return the path of the SGD network's checkpoint. If there is none, train it, or go on with its training."""
    path = work_folder() / f"{data.name}-baseline_sgd.safetensors"
    if path.exists():
        return path
    seed = PROFILES["full"].seed
    result = train(ResNet(seed=seed), data, RECIPE, seed=seed, resume_file=resume_file(data.name, "baseline_sgd"))
    record = {
        "script": "studies/sgd_baseline.py",
        "seed": seed,
        "images_seen": result.images_seen,
        "validation_accuracy": result.best.validation_accuracy,
        "test_accuracy": measure.accuracy(result.model, data.test),
        "parameters": measure.count_parameters(result.model),
        "flops": measure.count_flops(result.model),
        **provenance(),
    }
    save_checkpoint(result.model, path, data, recipe=RECIPE, record=record)
    return path


def importance_ratio(conv2_weight: Tensor) -> float:
    """Return the mean importance of the weakest quarter of the input channels, divided by that of the strongest."""
    importances = conv2_weight.detach().transpose(0, 1).flatten(1).norm(dim=1).sort().values
    quarter = len(importances) // 4
    return float(importances[:quarter].mean() / importances[-quarter:].mean())


def leading_energy(weight: Tensor) -> float:
    """Return the fraction of a layer's squared singular values that lies in the largest quarter of them."""
    energies = torch.linalg.svdvals(weight.detach().flatten(1).cpu()).square()
    return float(energies[: len(energies) // 4].sum() / energies.sum())


def criteria_accuracies(model: ResNet, data: ImageData) -> Row:
    """Return the validation accuracy after pruning by each criterion, for channels and for single weights."""
    batches = list(data.train.head(1024).batches(32))
    calibration = fastnas.calibration_batches(data.train.batches(32), RECIPE)

    def accuracy_after(scores: dict[str, Tensor], fraction: float, scope: str) -> float:
        pruned = sparsity.apply_masks(model, sparsity.select(scores, fraction, scope=scope))
        return measure.accuracy(fastnas.recalibrate(pruned, calibration), data.validation)

    weight_scores = {name: [getattr(criteria, name)(model, batches)] for name in ("magnitude", "taylor", "obd")}
    weight_scores["random"] = [criteria.random(model) for _ in range(RANDOM_DRAWS)]
    channel_scores = {
        name: list(map(partial(sparsity.per_channel, model), draws)) for name, draws in weight_scores.items()
    }
    channel_scores["activation"] = [criteria.activation(model, batches)]
    channel_scores["ablation"] = [criteria.ablation(model, batches[:8])]
    return {
        "channels": {
            name: [accuracy_after(scores, CHANNEL_SPARSITY, "local") for scores in draws]
            for name, draws in channel_scores.items()
        },
        "weights": {
            name: [accuracy_after(scores, WEIGHT_SPARSITY, "global") for scores in draws]
            for name, draws in weight_scores.items()
        },
    }


def run(source: str, settings: Row) -> Row:
    data = study_data(source)
    is_sgd = settings["optimizer"] == "sgd"
    checkpoint = load_checkpoint(sgd_checkpoint(load_data(source)) if is_sgd else "baseline", data.name)
    model = checkpoint.model
    assert isinstance(model, ResNet)
    torch.manual_seed(0)
    weights = {name: layer.weight for name, layer in measure.weighted_layers(model).items() if "layer" in name}
    return {
        "trained_on": checkpoint.record["hardware"],
        "test_accuracy": measure.accuracy(model, data.test),
        "validation_accuracy": measure.accuracy(model, data.validation),
        "importance_ratio": {name: importance_ratio(block.conv2.weight) for name, block in model.blocks().items()},
        "leading_energy": {name: leading_energy(weight) for name, weight in weights.items()},
        "random_leading_energy": {name: leading_energy(torch.randn(weight.shape)) for name, weight in weights.items()},
        **criteria_accuracies(model, data),
    }


if __name__ == "__main__":
    run_list("sgd_baseline")
