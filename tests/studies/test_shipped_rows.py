import importlib

import pytest

from course_utils import load_results

STUDIES = ["distillation", "four_bit_recovery", "low_rank", "pruning_controls", "pruning_regimes", "when_to_prune"]


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_ships_one_row_for_each_run_that_it_lists(name):
    listed = [{"dataset": "cifar10"} | settings for settings in importlib.import_module(f"studies.{name}").RUNS]
    shipped = [row["settings"] for row in load_results(name)]
    assert [settings for settings in listed if settings not in shipped] == []
    assert len(shipped) == len(listed)
