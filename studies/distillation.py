"""What does a teacher add to labels? Two students of the shipped `baseline`, with three seeds.

subnet  the shipped `subnet`, which starts from the teacher's own weights
plain   a small network without shortcuts, from new weights

labels         the control: cross-entropy alone, for the same steps
labels_longer  a second control, with as many more steps as the teacher's FLOPs would pay for
logits         half labels, half the teacher's logits at a temperature of 4
features       as `logits`, and the outputs of the three stages are matched too (subnet only)

`subnet` trains for half an epoch and `plain` for one, with plain SGD. No rate was tuned. Lesson 06 uses the
rows of `subnet`, and takes those of `plain` from `distillation_budgets`.
"""

from course_utils import Recipe, load_checkpoint, measure, train
from course_utils.compression.distillation import distill
from course_utils.models import plain_cnn
from studies.common import Row, run_list, study_data

SEEDS = (0, 1, 2)
EPOCHS = {"subnet": 0.5, "plain": 1}
ARMS = {"subnet": ("labels", "labels_longer", "logits", "features"), "plain": ("labels", "labels_longer", "logits")}
LEARNING_RATES = {"subnet": 0.02, "plain": 0.1}
RUNS = [
    {"student": name, "epochs": EPOCHS[name], "arm": arm, "seed": seed}
    for seed in SEEDS
    for name, arms in ARMS.items()
    for arm in arms
]


def run(source: str, settings: Row) -> Row:
    data = study_data(source)
    teacher = load_checkpoint("baseline", data.name)
    name = settings["student"]
    arm = settings["arm"]
    seed = settings["seed"]
    student = plain_cnn(seed=seed) if name == "plain" else load_checkpoint("subnet", data.name).model
    # A backward pass costs about two forward passes, and the teacher needs none.
    alone = 3 * measure.count_flops(student)
    taught = alone + measure.count_flops(teacher.model)
    epochs = settings["epochs"] * (taught / alone if arm == "labels_longer" else 1)
    recipe = Recipe(epochs=epochs, learning_rate=LEARNING_RATES[name], shift=2, check_every=epochs)
    if arm.startswith("labels"):
        result = train(student, data, recipe, seed=seed)
        flops_per_image = alone
    else:
        features = ("layer1", "layer2", "layer3") if arm == "features" else ()
        result = distill(student, teacher, data, recipe, features=features, seed=seed)
        flops_per_image = taught
    return {
        "test_accuracy": measure.accuracy(result.model, data.test),
        "validation_accuracy": result.best.validation_accuracy,
        "images_seen": result.images_seen,
        "training_flops": result.images_seen * flops_per_image,
        "seconds": result.seconds,
    }


if __name__ == "__main__":
    run_list("distillation")
