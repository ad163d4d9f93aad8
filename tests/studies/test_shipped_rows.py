import importlib

import pytest

from course_utils import load_results
from course_utils.comparisons import per_seed

STUDIES = [
    "distillation",
    "four_bit_recovery",
    "half_flops",
    "low_rank",
    "pruning_controls",
    "pruning_regimes",
    "when_to_prune",
]


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_ships_one_row_for_each_run_that_it_lists(name):
    listed = [{"dataset": "cifar10"} | settings for settings in importlib.import_module(f"studies.{name}").RUNS]
    shipped = [row["settings"] for row in load_results(name)]
    assert [settings for settings in listed if settings not in shipped] == []
    assert len(shipped) == len(listed)


@pytest.mark.parametrize("peer", ["fastnas", "torch_pruning"])
def test_the_courses_recipe_leads_a_plainly_tuned_peer_at_half_the_flops(peer):
    rows = load_results("half_flops")
    ours, theirs = per_seed(rows, method="tucker", recovery="course"), per_seed(rows, method=peer, recovery="plain")
    assert min(ours) > max(theirs)
