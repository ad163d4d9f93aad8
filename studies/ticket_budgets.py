"""The lottery tickets of the study `when_to_prune`, with 30 epochs for each training and two seeds.

The methods and the recipe are those of `when_to_prune`, whose rows give the point at 3 epochs. The mask comes from one
round of magnitude pruning, where the papers use many. The first tenth of each training is a warm-up, which is itself
known to help a ticket. Each training keeps its best weights on 2,000 validation images, checked every three epochs.
"""

from studies.common import run_list
from studies.when_to_prune import FROM_DENSE, run

__all__ = ["RUNS", "run"]

RUNS = [{"arm": arm, "sparsity": 0.9, "epochs": 30, "seed": seed} for seed in (0, 1) for arm in FROM_DENSE]

if __name__ == "__main__":
    run_list("ticket_budgets")
