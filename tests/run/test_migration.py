"""Releases 1 and 2 stored a budget from too few FLOPs. Their folders are still found, and new ones store the truth."""

import json
import shutil

import pytest
from torch import nn

from course_utils import CourseError, compress, measure
from course_utils.run import pipeline
from course_utils.run.pruning_plan import PruningPlan
from course_utils.run.steps import StepRunner
from tests.released.cases import STORED, run_undercounted


@pytest.fixture(autouse=True)
def stopped_before_the_first_stage(monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(StepRunner, "run", stop)
    monkeypatch.setattr(pipeline, "onnx_bytes", lambda *_, **__: b"")
    monkeypatch.setattr(pipeline, "require_better_than_chance", lambda _: None)


def stored_budget(folder):
    return json.loads((folder / "run.json").read_bytes())["settings"]["flops"]


def test_an_old_folder_is_found_every_time_and_keeps_its_budget(tmp_path):
    (folder,) = (shutil.copytree(STORED / "undercounted", tmp_path / "stored") / "runs").iterdir()
    before = stored_budget(folder)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run_undercounted(tmp_path / "stored")
    assert list(folder.parent.iterdir()) == [folder] and stored_budget(folder) == before


def test_a_new_folder_stores_the_true_budget_and_is_not_taken_for_an_old_one(shapes, tmp_path, monkeypatch):
    layers = [nn.Conv2d(3, 8, 1), nn.ConvTranspose2d(8, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)]
    network = nn.Sequential(*layers)
    half = measure.count_flops(network) / 2
    undercounted_half = half - 8 * 8 * 32 * 32  # without the transposed convolution
    budgets = {"50%": half, undercounted_half: undercounted_half}
    monkeypatch.setattr(pipeline, "pruning_plan", lambda _, flops, *__: PruningPlan(budgets[flops], 4))

    for name, flops in [("percentage", "50%"), ("count", undercounted_half)]:
        with pytest.raises(KeyboardInterrupt):
            compress(network, shapes, normalize="none", flops=flops, out=tmp_path / name)
        assert stored_budget(tmp_path / name) == budgets[flops]
    with pytest.raises(CourseError, match="flops was"):
        compress(network, shapes, normalize="none", flops="50%", out=tmp_path / "count")
