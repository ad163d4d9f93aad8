"""Does a teacher help a new student that trains for longer? 1, 10 and 50 epochs, with three seeds.

The student is `plain_cnn`, from new weights, and the teacher is the shipped `baseline`.

logits         half labels, half the teacher's logits at a temperature of 4
labels         the control at equal steps: cross-entropy alone
labels_longer  the control at equal FLOPs: as many more steps as the teacher's forward passes would pay for

Each method gets its own learning rate, for SGD. It is the one with the best accuracy on all 5,000 validation images,
with seed 0. The search starts at 0.1, and doubles or halves the rate until both neighbours are worse. It is done at
1 epoch and at 10, and the runs of 50 epochs take the rates of 10. The temperature and the weight of the labels were not
tuned. The cost of the search is not counted in `training_flops`.
"""

from collections.abc import Callable

from course_utils import Recipe, load_checkpoint, measure, train
from course_utils.compression.distillation import distill
from course_utils.data import ImageData, load_data
from course_utils.models import plain_cnn
from course_utils.training import TrainingResult
from studies.common import Row, resume_file, run_list

FIRST_RATE = 0.1
LONGEST_TUNING = 10  # epochs
CHECKS = 10  # on the validation images, in each training of 10 epochs or more
RUNS = [
    {"student": "plain", "epochs": epochs, "arm": arm, "seed": seed}
    for epochs in (1, 10, 50)
    for seed in (0, 1, 2)
    for arm in ("labels", "logits", "labels_longer")
]


def search_rates(accuracy_at: Callable[[float], float]) -> dict[float, float]:
    """Return the accuracy at each learning rate that was tried. The best rate lies between two worse ones."""
    accuracies = {FIRST_RATE: accuracy_at(FIRST_RATE)}
    while True:
        best = max(accuracies, key=lambda rate: accuracies[rate])
        untried = [rate for rate in (2 * best, best / 2) if rate not in accuracies]
        if not untried:
            return dict(sorted(accuracies.items()))
        accuracies[untried[0]] = accuracy_at(untried[0])


def flops_per_image(data: ImageData, with_teacher: bool) -> int:
    """Return the training FLOPs of one image. A backward pass costs two forward passes, and the teacher needs none."""
    flops = 3 * measure.count_flops(plain_cnn())
    if with_teacher:
        flops += measure.count_flops(load_checkpoint("baseline", data.name).model)
    return flops


def train_student(data: ImageData, arm: str, epochs: float, rate: float, seed: int) -> TrainingResult:
    state_file = resume_file(data.name, "distillation_budgets", arm, epochs, rate, seed)
    checks = CHECKS if epochs >= CHECKS else 1
    if arm == "labels_longer":
        epochs *= flops_per_image(data, with_teacher=True) / flops_per_image(data, with_teacher=False)
    recipe = Recipe(epochs=epochs, learning_rate=rate, shift=2, check_every=epochs / checks)
    student = plain_cnn(seed=seed)
    if arm == "logits":
        teacher = load_checkpoint("baseline", data.name)
        return distill(student, teacher, data, recipe, seed=seed, resume_file=state_file)
    return train(student, data, recipe, seed=seed, resume_file=state_file)


def run(source: str, settings: Row) -> Row:
    data = load_data(source)
    arm, epochs = settings["arm"], settings["epochs"]
    tuning_epochs = min(epochs, LONGEST_TUNING)
    accuracies = search_rates(lambda rate: train_student(data, arm, tuning_epochs, rate, 0).best.validation_accuracy)
    best_rate = max(accuracies, key=lambda rate: accuracies[rate])
    result = train_student(data, arm, epochs, best_rate, settings["seed"])
    return {
        "test_accuracy": measure.accuracy(result.model, data.test),
        "validation_accuracy": result.best.validation_accuracy,
        "learning_rate": best_rate,
        "rates_tried": list(accuracies.items()),
        "images_seen": result.images_seen,
        "training_flops": result.images_seen * flops_per_image(data, with_teacher=arm == "logits"),
    }


if __name__ == "__main__":
    run_list("distillation_budgets")
