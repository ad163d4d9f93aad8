import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import prune

from course_utils import CourseError, measure
from course_utils.compression import criteria
from course_utils.compression.sparsity import apply_masks, select, sparsity_of
from tests.helpers import same_weights


def test_a_global_ranking_is_pytorchs(small_resnet):
    layers = measure.weighted_layers(copy.deepcopy(small_resnet))
    prune.global_unstructured([(layer, "weight") for layer in layers.values()], prune.L1Unstructured, amount=0.8)
    before = copy.deepcopy(small_resnet)
    masked = apply_masks(small_resnet, select(criteria.magnitude(small_resnet), 0.8))
    assert all(torch.equal(masked.get_submodule(name).weight, layer.weight) for name, layer in layers.items())
    assert same_weights(before, small_resnet)


@given(st.lists(st.lists(st.integers(-2, 2), min_size=8, max_size=30), min_size=1, max_size=4), st.floats(0, 0.8))
def test_any_scores_land_on_the_target_and_empty_no_layer(layers, target):
    scores = {str(index): torch.tensor(values) for index, values in enumerate(layers)}
    half_way = select(scores, target / 2)
    masks = select({name: -values for name, values in scores.items()}, target, previous=half_way)
    assert sum(int((~mask).sum()) for mask in masks.values()) == round(target * sum(map(len, layers)))
    assert all(mask.any() and not (mask & ~half_way[name]).any() for name, mask in masks.items())


def test_a_local_ranking_takes_the_same_share_of_each_layer():
    masks = select({"low": torch.arange(4.0), "high": 100 - torch.arange(8.0)}, 0.5, scope="local")
    assert masks["low"].tolist() == [0, 0, 1, 1] and masks["high"].tolist() == [1, 1, 1, 1, 0, 0, 0, 0]


def test_ties_are_shared_out_between_the_layers():
    masks = select({"first": torch.ones(100), "second": torch.ones(100)}, 0.5)
    assert [int(mask.sum()) for mask in masks.values()] == [50, 50]


@pytest.mark.parametrize(("scope", "target"), [("global", 0.5), ("local", 0.99)])
def test_a_layer_that_would_be_emptied_keeps_its_best(scope, target):
    masks = select({"weak": torch.tensor([1e-9, 3e-9, 2e-9]), "strong": torch.arange(1.0, 8)}, target, scope=scope)
    assert masks["weak"].tolist() == [False, True, False]


def test_no_sparsity_removes_nothing():
    assert sparsity_of(select({"layer": torch.zeros(5)}, 0)) == 0


@pytest.mark.parametrize("target", [-0.1, 1, 90, math.nan, "90%", None])
def test_a_sparsity_out_of_range_is_explained(target):
    with pytest.raises(CourseError, match=r"0\.9 means 90%"):
        select({"layer": torch.ones(5)}, target)


def test_other_bad_input_is_explained(small_resnet):
    scores = {"a": torch.arange(5.0), "b": torch.arange(5.0)}
    with pytest.raises(CourseError, match=r"would empty a layer.*\n.*at most 0\.8"):
        select(scores, 0.9)
    with pytest.raises(CourseError, match="scores of b are NaN"):
        select(scores | {"b": torch.tensor([1, math.nan])}, 0.5)
    with pytest.raises(CourseError, match="remove 5 already"):
        select(scores, 0.2, previous=select(scores, 0.5))
    with pytest.raises(CourseError, match="no scope 'layer'"):
        select(scores, 0.2, scope="layer")
    with pytest.raises(CourseError, match="nothing to prune"):
        select({}, 0.2)
    with pytest.raises(CourseError, match="fits no layer"):
        apply_masks(small_resnet, {"conv1": torch.ones(2, 2, dtype=torch.bool)})
