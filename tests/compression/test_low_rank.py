import copy

import pytest
import torch
from torch import nn

from course_utils import CourseError, OnnxModel, export_onnx, load_checkpoint, measure, save_checkpoint
from course_utils.compression import low_rank
from course_utils.models import ResNet
from shrinker.layers.own import OwnNetwork
from tests.helpers import same_weights

IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("rank", [8, (8, 3)])
@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding": 1, "padding_mode": "reflect"}, {"dilation": 2}])
def test_at_full_rank_a_convolution_is_unchanged(rank, options):
    layer = nn.Conv2d(3, 8, (3, 2), **options)
    torch.testing.assert_close(low_rank.factor_layer(layer, rank)(IMAGES), layer(IMAGES))


@pytest.mark.parametrize("rank", [1, 3, 6])
def test_the_error_is_that_of_the_dropped_singular_values(rank):
    layer = nn.Linear(9, 6)
    first, second = low_rank.factor_layer(layer, rank)
    error = (second.weight @ first.weight - layer.weight).norm()
    torch.testing.assert_close(error, torch.linalg.svdvals(layer.weight)[rank:].norm())
    assert torch.equal(second.bias, layer.bias)


@pytest.mark.parametrize("rank", [2, (2, 2), (16, 1)])
def test_a_layer_of_zeros_stays_one(rank):
    layer = nn.Conv2d(3, 16, 3, bias=False)
    layer.weight.data.zero_()
    assert not low_rank.factor_layer(layer, rank)(IMAGES).any()


@pytest.mark.parametrize("method", ["svd", "tucker"])
@pytest.mark.parametrize("percent", [30, 50, 90])
def test_ranks_fill_the_budget_without_passing_it(method, percent):
    model = ResNet(depth=8, seed=0).eval()
    before = copy.deepcopy(model)
    factored = low_rank.factor(model, low_rank.choose_ranks(model, f"{percent}%", method=method))
    assert percent - 5 < 100 * measure.count_flops(factored) / measure.count_flops(model) <= percent
    assert same_weights(model, before)


def test_the_layer_that_has_a_low_rank_is_the_one_cut():
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1))
    model[2].weight.data = (torch.randn(16, 4) @ torch.randn(4, 144)).view(16, 16, 3, 3)
    assert low_rank.choose_ranks(model, "66%") == {"2": 4}


def own_network():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 4), nn.Flatten(), nn.Linear(512, 10))


def test_a_factored_network_saves_loads_and_exports(small_resnet, shapes, tmp_path):
    own = OwnNetwork(own_network(), "own_network()", 10, (0.5,) * 3, (0.2,) * 3).eval()
    twice = low_rank.factor(small_resnet, {"layer2.0.conv1": (4, 2), "layer1.0.conv2": 2})
    for model in (low_rank.factor(twice, {"layer1.0.conv2.0": 1}), low_rank.factor(own, {"network.2": 3})):
        save_checkpoint(model, tmp_path / "model", shapes)
        loaded = load_checkpoint(tmp_path / "model", factory=own_network).model.cpu()
        assert torch.equal(loaded(IMAGES), model(IMAGES))
        export_onnx(loaded, tmp_path / "model.onnx")
        torch.testing.assert_close(OnnxModel(tmp_path / "model.onnx")(IMAGES), model(IMAGES), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rank", [0, -1, 9, 2.5, "4", (9, 2), (2, 5), (2,), None])
def test_an_impossible_rank_names_the_layer_and_the_range(small_resnet, rank):
    with pytest.raises(CourseError, match=r"(?s)layer2\.0\.conv1: .*from 1 to 8.*\(8, 4\)"):
        low_rank.factor(small_resnet, {"layer2.0.conv1": rank})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: low_rank.choose_ranks(model, "1%"), "smallest network has"),
        (lambda model: low_rank.choose_ranks(model, "50%", method="cp"), "no method"),
        (lambda model: low_rank.choose_ranks(model, "50%", multiple=0), "multiples of 0"),
        (lambda model: low_rank.factor(model, {"bn1": 2}), "no layer 'bn1'"),
        (lambda model: low_rank.factor_layer(nn.Conv2d(4, 4, 3, groups=4), 1), "groups=1"),
    ],
)
def test_misuse_is_explained(small_resnet, call, message):
    with pytest.raises(CourseError, match=message):
        call(small_resnet)


def test_broken_weights_are_named(small_resnet):
    small_resnet.conv1.weight.data[0] = torch.nan
    for call in (
        lambda: low_rank.choose_ranks(small_resnet, "50%"),
        lambda: low_rank.factor(small_resnet, {"conv1": 2}),
    ):
        with pytest.raises(CourseError, match=r"conv1.*NaN or infinite"):
            call()
