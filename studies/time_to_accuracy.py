"""How soon does ResNet20 reach the Colab recipe's published 77.08% on the test set? Two seeds, on an idle CPU.

colab   that recipe, through a DataLoader. It is scored after every epoch, off the clock, and stops once it is there
sprint  one short run of `train`, whose length was fixed beforehand on validation data

Each run is a new process, and the clock includes starting Python, the imports and loading the cached data.

The sprint is 1.3 epochs over 45,000 images, three quarters of them scaled down. It has Muon, a linear decay, label
smoothing, batches of 64 and no crops, in bfloat16 where the CPU has it. The recipe repeats 12,000 images, in float32.
Where it never gets there, the ratio is a lower bound. Both arms have the lessons' setting of the memory allocator.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from course_utils import Recipe, measure, train
from course_utils.data import load_data
from course_utils.models import ResNet
from course_utils.profiles import PROFILES
from course_utils.storage.results import RESULTS_FOLDER
from shrinker.core.allocator import keep_freed_memory
from studies.common import Row, fill_in, require_cpu, run_study

TARGET = 77.08
SEEDS = (0, 1)
SPRINT = Recipe(
    epochs=1.3,
    small_images=0.75,
    learning_rate=0.04,
    linear_decay=True,
    muon_rate=0.05,
    momentum=0.8,
    label_smoothing=0.15,
    batch_size=64,
    shift=0,  # so short a run cannot overfit
    check_every=2,
)


def colab(source: str, seed: int, started: float) -> Row:
    """Train with the Colab recipe until it reaches the target, and return the last epoch's measurements."""
    from studies.peers import colab_loop  # here, so that only this arm pays for importing torchvision

    profile = PROFILES["tutorial"]
    model = ResNet(seed=seed)
    data = load_data(source, images=(profile.images[0], 1, None))
    for images_seen in colab_loop.epochs(model, data.train, profile.baseline, seed=seed):
        seconds = time.time() - started
        row = {"seconds": seconds, "images_seen": images_seen, "test_accuracy": measure.accuracy(model, data.test)}
        started = time.time() - seconds  # scoring is not timed
        if row["test_accuracy"] >= TARGET:
            break
    return row


def sprint(source: str, seed: int, started: float) -> Row:
    """Train with `SPRINT`, and return the measurements."""
    data = load_data(source, images=(None, 100, None))
    result = train(ResNet(seed=seed), data, SPRINT, seed=seed)
    return {
        "seconds": time.time() - started,
        "images_seen": result.images_seen,
        "test_accuracy": measure.accuracy(result.model, data.test),
    }


ARMS = {"colab": colab, "sprint": sprint}


def in_new_process(source: str, settings: Row) -> Row:
    """Run one arm in a new process, so that its time includes the imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), keep_freed_memory) as pool:
        row = pool.submit(ARMS[settings["arm"]], source, settings["seed"], time.time()).result()
    return row | {"reached": row["test_accuracy"] >= TARGET}


def study(source: str, out: Path) -> None:
    require_cpu()
    dataset = load_data(source, images=(1, 1, 1)).name
    runs = ({"dataset": dataset, "arm": arm, "seed": seed} for seed in SEEDS for arm in ARMS)
    fill_in(out, runs, partial(in_new_process, source))


if __name__ == "__main__":
    run_study(__doc__, RESULTS_FOLDER / "time_to_accuracy.jsonl", study)
