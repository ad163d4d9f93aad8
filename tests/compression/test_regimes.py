import copy
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models import efficientnet_b0

from course_utils import CourseError, Recipe, measure, training
from course_utils.compression import criteria, regimes, sparsity
from course_utils.compression.regimes import REGIMES, prune, schedule
from course_utils.models import ResNet, VisionTransformer
from tests.helpers import same_weights

RECIPE = Recipe(epochs=3, learning_rate=0.05, batch_size=8, weight_decay=0.01, mixed_precision=False)


@pytest.fixture
def data(shapes):
    return shapes.subset(train=32, validation=10)


@given(st.sampled_from(REGIMES), st.floats(0.01, 0.999), st.integers(2, 30))
def test_every_schedule_rises_to_exactly_its_target(regime, target, rounds):
    steps = schedule(regime, target, rounds)
    assert steps[-1] == target and len(steps) == (1 if regime == "one_shot" else rounds)
    assert all(before < after for before, after in pairwise([0, *steps]))


def test_the_schedules_follow_their_definitions():
    assert schedule("constant", 0.9, 3) == pytest.approx([0.3, 0.6, 0.9])
    assert schedule("geometric", 0.875, 3) == pytest.approx([0.5, 0.75, 0.875])
    assert schedule("hybrid", 0.9, 3, first_share=2 / 3) == pytest.approx([0.6, 0.8, 0.9])


@pytest.mark.parametrize("regime", REGIMES)
def test_zeros_survive_momentum_and_decay_and_the_cap_is_spent_exactly(small_resnet, data, regime):
    before = copy.deepcopy(small_resnet)
    result = prune(small_resnet, data, 0.8, RECIPE, regime=regime, rounds=3)
    weights = criteria.magnitude(result.model)
    total = sum(weight.numel() for weight in weights.values())
    assert measure.count_nonzero_weights(result.model) == total - round(0.8 * total)
    assert all(torch.equal(weights[name].cpu() > 0, mask.cpu()) for name, mask in result.masks.items())
    lengths = {"one_shot": [12], "hybrid": [5, 1, 6]}.get(regime, [2, 2, 8])
    assert [done.history[-1].step for done in result.rounds] == lengths
    assert (result.steps, result.images_seen) == (12, 96) and same_weights(small_resnet, before)


def test_patience_ends_rounds_early_and_counts_the_steps_after_the_best(small_resnet, data, monkeypatch):
    monkeypatch.setattr(training, "accuracy", lambda *_: 50.0)
    recipe = replace(RECIPE, epochs=20, check_every=0.25, patience=6)
    result = prune(small_resnet, data, 0.5, recipe, regime="hybrid", rounds=3)
    assert [len(done.history) for done in result.rounds] == [7, 3, 7] and result.steps == 17


@pytest.mark.parametrize("unit", ["weights", "channels"])
@pytest.mark.parametrize("build", [ResNet, VisionTransformer, lambda: efficientnet_b0(num_classes=10)])
def test_three_kinds_of_network_land_on_the_target(build, unit, data):
    recipe = replace(RECIPE, epochs=0.5, learning_rate=1e-3)
    result = prune(build(), data, 0.6, recipe, rounds=2, unit=unit, criterion=criteria.taylor, score_images=8)
    assert result.sparsity == pytest.approx(0.6, abs=0.002)
    assert same_weights(sparsity.apply_masks(result.model, result.masks), result.model)


@pytest.mark.parametrize("name", ["random", "obd", "activation", "ablation"])
def test_any_criterion_prunes_channels_repeatably(small_resnet, data, name):
    options = {"rounds": 2, "unit": "channels", "criterion": getattr(criteria, name), "score_images": 4}
    first, second = (prune(small_resnet, data, 0.5, replace(RECIPE, epochs=0.5), **options) for _ in range(2))
    assert sum(sparsity.remove_channels(first.model, first.masks).architecture()["inner_widths"]) == 10
    assert same_weights(first.model, second.model)


def test_skipped_layers_stay_whole(small_resnet, data):
    result = prune(small_resnet, data, 0.9, replace(RECIPE, epochs=0.25), regime="one_shot", skip="linear")
    assert result.model.linear.weight.all() and result.sparsity == pytest.approx(0.9, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sparsity": 1}, "0.9 means 90%"),
        ({"sparsity": 0.9999}, "would empty a layer"),
        ({"rounds": 0}, "cannot have 0 rounds"),
        ({"rounds": 2.5}, "whole number"),
        ({"rounds": 1, "regime": "hybrid"}, "from 2 up"),
        ({"rounds": 13}, "12 steps, too few for 13 rounds"),
        ({"regime": "iterative"}, "Choose one of: one_shot"),
        ({"first_share": 70}, "between 0 and 1"),
        ({"unit": "filters"}, "no unit"),
        ({"skip": ["head"]}, "no layer 'head'"),
        ({"criterion": criteria.activation}, "scores channels"),
    ],
)
def test_bad_input_is_refused_before_any_training(small_resnet, data, monkeypatch, options, cause):
    monkeypatch.delattr(regimes, "train")
    with pytest.raises(CourseError, match=cause):
        prune(small_resnet, data, recipe=RECIPE, **({"sparsity": 0.5} | options))
