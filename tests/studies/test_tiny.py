from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from course_utils import load_checkpoint, load_results, measure
from studies.tiny import __main__ as recipes
from studies.tiny.shapes import SHAPES, cut, narrowed
from studies.tiny.teacher import whiten
from studies.tiny.views import labelled_views


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("COURSE_DEVICE", "cpu")


def test_a_whitened_layer_has_uncorrelated_outputs_of_both_signs():
    images = torch.randn(64, 3, 16, 16, generator=torch.Generator().manual_seed(0)).cumsum(dim=3)
    layer = nn.Conv2d(3, 16, 3, bias=False)
    whiten(layer, images)
    outputs, negated = layer(images).transpose(0, 1).flatten(1).chunk(2)
    torch.testing.assert_close(outputs.cov(), torch.eye(8), atol=0.01, rtol=0)
    torch.testing.assert_close(negated, -outputs)


def test_only_the_second_half_of_the_views_is_mixed(shapes):
    plain, mixed = labelled_views(shapes, copies=4).labels.chunk(2)
    assert torch.equal(plain, F.one_hot(shapes.train.labels.repeat(2)).float())
    assert mixed.sum(dim=1).allclose(torch.tensor(1.0)) and (mixed.amax(dim=1) < 1).float().mean() > 0.5


def test_sorting_the_channels_keeps_the_logits(shapes):
    baseline = load_checkpoint("baseline", "shapes").model
    shape = baseline.architecture()
    by_importance = narrowed(baseline, shape["widths"], shape["inner_widths"], projection=False)
    theirs, ours = (measure.predict(model, shapes.test) for model in (baseline, by_importance))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_is_within_the_flops(name):
    assert 20e6 < measure.count_flops(cut(load_checkpoint("baseline").model, SHAPES[name])) <= 22.5e6


@pytest.mark.slow
def test_the_races_winner_is_trained_and_shipped(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("COURSE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(recipes, "SHAPES", {name: SHAPES[name] for name in list(SHAPES)[:2]})
    for name in ("DISTILLING", "REFINING"):
        monkeypatch.setattr(recipes, name, replace(getattr(recipes, name), epochs=4))
    shop = recipes.Workshop(shapes.subset(20, 10, 10), 2, 0.1, tmp_path, tmp_path / "rows.jsonl")
    for make in recipes.PRODUCTS.values():
        make(shop)
    tiny = load_checkpoint(tmp_path / "shapes" / "tiny.safetensors")
    assert tiny.record["shape"] == recipes.winner(load_results(shop.rows))
    assert tiny.record["flops"] == measure.count_flops(cut(shop.baseline, SHAPES[tiny.record["shape"]]))
    assert tiny.record["test_accuracy"] == measure.accuracy(tiny.model, shop.data.test)


def test_a_file_that_is_too_large_or_too_slow_does_not_win():
    racers = ("large", 112_641, 2, 0.2), ("slow", 90_000, 1.24, 0.2), ("good", 112_640, 1.25, 0.3), ("poor", 1, 2, 0.4)
    rows = [
        {"settings": {"shape": shape}, "bytes": size, "speed_up": speed_up, "validation_loss": loss}
        for shape, size, speed_up, loss in racers
    ]
    assert recipes.winner(rows) == "good"
