"""The study `pruning_controls` with more training: 12 and 40 epochs in all, with three seeds.

Two thirds of the epochs train the dense network, and one third fine-tunes. The methods and the learning rates are those
of `pruning_controls`, whose rows give the point at 3 epochs. The rates were not tuned for each budget.
"""

from studies.common import run_list
from studies.pruning_controls import ARMS, SEEDS, run

__all__ = ["RUNS", "run"]

RUNS = [
    {"dense_epochs": dense_epochs, "tuning_epochs": tuning_epochs, "seed": seed, "arm": arm}
    for dense_epochs, tuning_epochs in ((8, 4), (27, 13))
    for seed in SEEDS
    for arm in ARMS
]

if __name__ == "__main__":
    run_list("pruning_budgets")
