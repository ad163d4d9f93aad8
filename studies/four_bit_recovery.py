"""The shipped `baseline` with NVFP4 weights and inputs, its first and last layer in int8, recovered with three seeds.

recalibrated  the control: only BatchNorm's statistics are measured again
qat           training on the labels
qad           training on the float original's logits alone, for the same steps

Each result is packed before it is scored.

Training is half an epoch of SGD at 0.003. The KL divergence is from `baseline`. Lesson 13 has the table.
"""

import torch

from course_utils import Recipe, load_checkpoint, measure, train
from course_utils.compression import distillation, fastnas, fp4
from studies.common import Row, run_list, study_data

SEEDS = (0, 1, 2)
RUNS = [{"epochs": 0.5, "arm": arm, "seed": seed} for seed in SEEDS for arm in ("qad", "qat", "recalibrated")]


def run(source: str, settings: Row) -> Row:
    data = study_data(source)
    seed = settings["seed"]
    baseline = load_checkpoint("baseline", data.name).model
    formats = dict.fromkeys(fp4.layers(baseline), "nvfp4") | {"conv1": "int8", "linear": "int8"}
    start = fp4.quantize(baseline, formats, calibration=next(data.train.batches(256))[0])
    recipe = Recipe(epochs=settings["epochs"], learning_rate=0.003, weight_decay=0, cutout=8, mixed_precision=False)
    if settings["arm"] == "qat":
        model = train(start, data, recipe, seed=seed).model
    elif settings["arm"] == "qad":
        model = distillation.distill(start, baseline, data, recipe, temperature=1, label_weight=0, seed=seed).model
    else:
        chosen = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(seed))[:1600]
        batches = fastnas.calibration_batches((data.train.images[chosen] / 255).split(32), recipe)
        model = fastnas.recalibrate(start, batches)
    packed = fp4.pack(model)
    logits = measure.predict(packed, data.test)
    original = measure.predict(baseline, data.test)
    correct = int((logits.argmax(1) == data.test.labels).sum())
    float_correct = int((original.argmax(1) == data.test.labels).sum())
    return {
        "test_accuracy": 100 * correct / len(data.test),
        "float_accuracy": 100 * float_correct / len(data.test),
        "validation_accuracy": measure.accuracy(packed, data.validation),
        "divergence": distillation.distillation_loss(logits, original, temperature=1).item(),
        "bytes": measure.count_bytes(packed),
    }


if __name__ == "__main__":
    run_list("four_bit_recovery")
