"""Does the criterion still matter under geometric pruning? This is the second half of claim 5 in `pruning_regimes`.

Taylor and OBD rank the weights anew before each of five rounds, at 97% and at 70% sparsity, with three seeds. All else
is as in `pruning_regimes`, whose `geometric` rows are the control with magnitude.
"""

from studies.common import Row, run_list
from studies.pruning_regimes import CAP_EPOCHS, USUAL, run

__all__ = ["RUNS", "run"]

RUNS: list[Row] = [
    USUAL | {"regime": "geometric", "sparsity": sparsity, "criterion": name, "cap_epochs": CAP_EPOCHS, "seed": seed}
    for sparsity in (0.97, 0.7)
    for seed in (0, 1, 2)
    for name in ("taylor", "obd")
]

if __name__ == "__main__":
    run_list("geometric_criteria")
