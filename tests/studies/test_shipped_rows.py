import ast
import importlib
from statistics import median

import nbformat
import pytest

from course_kit.cli.lessons import NOTEBOOKS
from course_utils import load_checkpoint, load_results
from course_utils.comparisons import per_seed
from studies import deployment, time_to_accuracy
from studies.common import append_result
from tests.helpers import GIVEN_DATA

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


def test_compact_is_faster_than_every_ready_made_quantizer_in_every_round():
    rows = load_results("int8_peers")
    ours = min((row["latency_ms"] for row in rows if row["settings"]["model"] == "compact"), key=sum)
    peers = [row["latency_ms"] for row in rows if row["settings"]["model"] in ("NNCF", "quantize_static")]
    assert len(peers) == 3
    assert all(their >= 1.5 * our for peer in peers for their, our in zip(peer, ours, strict=True))


def test_tiny_is_a_quarter_faster_than_compact_in_every_round():
    times = {row["settings"]["model"]: row["latency_ms"]["64"] for row in load_results("deployment")}
    assert all(compact >= 1.25 * tiny for compact, tiny in zip(times["compact"], times["tiny"], strict=True))


def test_the_sprint_reaches_the_colab_recipes_accuracy_in_under_a_ninth_of_its_time():
    rows = load_results("time_to_accuracy")
    assert per_seed(rows, "reached", arm="sprint") == [True, True]
    assert 9 * max(per_seed(rows, "seconds", arm="sprint")) < min(per_seed(rows, "seconds", arm="colab"))


def test_lesson_01_runs_the_sprint_that_was_raced():
    cells = nbformat.read(NOTEBOOKS / "01_baseline.ipynb", as_version=4).cells
    (source,) = (cell.source for cell in cells if cell.source.startswith("sprint = Recipe("))
    call = ast.parse(source).body[0].value
    assert {each.arg: ast.literal_eval(each.value) for each in call.keywords} == time_to_accuracy.SPRINT.chosen()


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


def test_shrink_meets_its_goal_on_resnet18_and_leads_every_peer():
    rows = [row for row in load_results("shrinking") if row["settings"]["network"] == "resnet18"]
    ours, *_ = seeds = [row for row in rows if row["settings"]["method"] == "shrink_to_goal"]
    peers = [row for row in rows if not row["settings"]["method"].startswith("shrink")]
    assert {(row["original"], row["hardware"]) for row in peers} == {(ours["original"], ours["hardware"])}
    assert 6 * max(ours["latency_ms"]) < min(ours["original_ms"]) and 10 * ours["bytes"] < ours["original_bytes"]
    assert 1.5 * max(ours["latency_ms"]) < min(min(row["latency_ms"] + row["openvino_ms"]) for row in peers)
    assert [row["settings"]["seed"] for row in seeds] == [0, 1, 2, 3, 4]
    for row in seeds:
        assert row["original_test_accuracy"] - row["test_accuracy"] <= max(1, row["chosen"]["drop_interval"][1])


def test_shrink_keeps_baseline_within_a_point_and_leads_every_peer():
    rows = {
        row["settings"]["method"]: row for row in load_results("shrinking") if row["settings"]["network"] == "baseline"
    }
    assert len({(row["original"], row["hardware"]) for row in rows.values()}) == 1
    ours = rows.pop("shrink")
    assert ours["original_test_accuracy"] - ours["test_accuracy"] <= 1 and len(rows) == 4
    assert 1.15 * max(ours["latency_ms"]) < min(min(row["latency_ms"] + row["openvino_ms"]) for row in rows.values())


@pytest.mark.parametrize("network", ["resnet50", "vit"])
def test_shrink_makes_a_hub_model_faster_than_every_peer_in_under_6_gb_and_its_interval_holds_the_drop(network):
    rows = {
        row["settings"]["method"]: row for row in load_results("shrinking") if row["settings"]["network"] == network
    }
    assert len(rows) == 5 and len({(row["original"], row["hardware"]) for row in rows.values()}) == 1
    speedups = {
        method: median(row["original_ms"]) / min(median(row["latency_ms"]), median(row["openvino_ms"]))
        for method, row in rows.items()
        if "bytes" in row
    }
    ours = rows["shrink"]
    assert max(speedups, key=speedups.get) == "shrink" and ours["peak_bytes"] < 6e9
    assert ours["original_test_accuracy"] - ours["test_accuracy"] <= ours["chosen"]["drop_interval"][1]


def test_shrink_makes_smollm2_a_third_of_its_size_with_a_third_less_divergence_than_llama_quantize():
    rows = {row["settings"]["arm"]: row for row in load_results("language_shrinking")}
    ours, peers = rows["shrink"], [row for arm, row in rows.items() if arm.startswith("llama-quantize")]
    assert 3 * ours["bytes"] <= rows["original"]["bytes"] and ours["bytes"] <= min(row["bytes"] for row in peers)
    for text, most in (("wikitext", 1.05), ("python", 1.08)):
        assert ours[text]["perplexity_ratio"] <= most
        assert ours[text]["divergence"] <= 2 / 3 * min(row[text]["divergence"] for row in peers)
