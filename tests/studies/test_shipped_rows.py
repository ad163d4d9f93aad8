import ast
import importlib

import nbformat
import pytest

from course_kit.cli.lessons import NOTEBOOKS
from course_utils import load_checkpoint, load_results
from studies import deployment, text, time_to_accuracy
from studies.common import append_result
from tests.helpers import GIVEN_DATA

STUDIES = [
    "distillation",
    "distillation_budgets",
    "four_bit_recovery",
    "geometric_criteria",
    "half_flops",
    "low_rank",
    "pruning_budgets",
    "pruning_controls",
    "pruning_regimes",
    "sgd_baseline",
    "tensorrt_files",
    "ticket_budgets",
    "when_to_prune",
]


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_ships_one_row_for_each_run_that_it_lists(name):
    listed = [{"dataset": "cifar10"} | settings for settings in importlib.import_module(f"studies.{name}").RUNS]
    shipped = [row["settings"] for row in load_results(name)]
    assert [settings for settings in listed if settings not in shipped] == []
    assert len(shipped) == len(listed)


@pytest.mark.parametrize(
    ("name", "common"),
    [
        ("deployed_models", {}),
        ("gguf_auto_round", {}),
        ("gguf_peers", {}),
        ("gptq_budgets", text.COMMON),
        ("nvfp4_peers", text.COMMON),
    ],
)
def test_a_benchmark_ships_one_row_for_each_run_that_it_lists(name, common):
    listed = [common | settings for settings in importlib.import_module(f"studies.{name}").RUNS]
    shipped = [row["settings"] for row in load_results(name)]
    assert [settings for settings in listed if settings not in shipped] == []
    assert len(shipped) == len(listed)


def test_the_appendix_runs_the_sprint_of_the_study():
    cells = nbformat.read(NOTEBOOKS / "appendix_fast_training.ipynb", as_version=4).cells
    (source,) = (cell.source for cell in cells if cell.source.startswith("sprint = Recipe("))
    call = ast.parse(source).body[0].value
    shown = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    assert shown == time_to_accuracy.SPRINT.chosen()


def test_the_timed_files_are_those_of_the_shipped_checkpoints():
    for row in load_results("deployment"):
        record = load_checkpoint(row["settings"]["model"].split()[0]).record
        assert row["flops"] == record["flops"]
        assert row["test_accuracy"] == pytest.approx(record["test_accuracy"], abs=0.2)


@pytest.mark.usefixtures("cifar10")
def test_the_study_makes_the_compact_files_row_again(tmp_path, monkeypatch):
    monkeypatch.setattr(deployment, "MODELS", ("baseline", "compact"))
    monkeypatch.setattr(deployment, "REPEATS", {1: 2, 64: 2})
    monkeypatch.setattr(deployment, "ROUNDS", 1)
    shipped = {row["settings"]["model"]: row for row in load_results("deployment")}
    append_result(tmp_path / "rows.jsonl", shipped["baseline"])  # so that only the other is made
    deployment.study(GIVEN_DATA, tmp_path / "rows.jsonl")
    made, row = load_results(tmp_path / "rows.jsonl")[-1], shipped["compact"]
    exact = ("settings", "test_images", "parameters", "nonzero_weights", "flops")
    assert made.keys() == row.keys() and [made[key] for key in exact] == [row[key] for key in exact]
    assert made["test_accuracy"] == pytest.approx(row["test_accuracy"], abs=0.1)
    assert made["bytes"] == pytest.approx(row["bytes"], rel=0.01)
