import pytest
import timm
import torch
from torch import nn

from course_utils import load_checkpoint, measure, save_checkpoint
from shrinker.passes.narrowing import coupled_groups, elimination, narrow, refitted
from shrinker.passes.statistics import layer_statistics
from tests.helpers import same_weights, with_random_statistics
from tests.networks import COUPLINGS, ending


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setattr("shrinker.passes.statistics.half_precision", lambda _: None)


def halved(model, images, name=None):
    statistics = layer_statistics(model, [images])
    groups = [each for each in coupled_groups(model, images[:2]) if name in (None, each.name)]
    plans = [(each, elimination(model, each, statistics, [each.size // 2])) for each in groups]
    return narrow(model, [(group, steps[0][0]) for group, steps in plans if steps], statistics)


def test_the_refit_is_the_least_squares_solution():
    inputs, weight = torch.randn(500, 6) @ torch.randn(6, 6), torch.randn(4, 6)
    expected = torch.linalg.lstsq(inputs[:, [0, 2, 3, 5]], inputs @ weight.T).solution.T
    torch.testing.assert_close(
        refitted(weight, inputs.T @ inputs, torch.tensor([1, 4])), expected, atol=1e-3, rtol=1e-3
    )


def test_one_of_each_pair_of_twin_channels_goes_and_the_function_stays(shapes):
    model = nn.Sequential(nn.Conv2d(3, 8, 5), nn.Tanh(), nn.Conv2d(8, 8, 3), ending(8, 10)).eval()
    model[0].weight.data = 5 * model[0].weight.data[:4].repeat(2, 1, 1, 1)
    model[0].bias.data = model[0].bias.data[:4].repeat(2)
    images = shapes.train.images / 127.5 - 1
    narrower = halved(model, images, "0")
    assert len(narrower[0].weight.unique(dim=0)) == narrower[0].out_channels == 4
    assert (narrower[:3](images) - model[:3](images)).norm() < 0.03 * model[:3](images).norm()


def test_on_a_trained_network_it_beats_dropping_the_smallest_filters(shapes):
    model, images = load_checkpoint("baseline", "shapes").model.cpu(), shapes.train.images / 255
    (group,) = (each for each in coupled_groups(model, images[:2]) if each.name == "layer2.1.conv1")
    smallest = model.layer2[1].conv1.weight.flatten(1).norm(dim=1).argsort()[:16]
    expected, rivals = (
        measure.predict(model, shapes.test),
        (halved(model, images, group.name), narrow(model, [(group, smallest)], {})),
    )
    ours, plain = ((measure.predict(each, shapes.test) - expected).square().mean() for each in rivals)
    assert ours < 0.8 * plain


@pytest.mark.parametrize("coupling", COUPLINGS)
def test_coupled_channels_go_together_and_the_checkpoint_opens(coupling, shapes, tmp_path):
    model, images = with_random_statistics(COUPLINGS[coupling]()).eval(), shapes.train.images[:16] / 255
    before = measure.count_parameters(model)
    narrower = halved(model, images)
    assert measure.count_parameters(narrower) < 0.6 * before == 0.6 * measure.count_parameters(model)
    save_checkpoint(narrower, tmp_path / "file", shapes)
    opened = load_checkpoint(tmp_path / "file", factory=COUPLINGS[coupling]).model.cpu()
    assert same_weights(opened, narrower) and opened(images).shape == (16, 10)


def test_a_head_that_says_nothing_goes_whole_and_the_count_follows(shapes, tmp_path):
    def factory():
        return timm.models.VisionTransformer(32, 8, num_classes=10, embed_dim=48, depth=1, num_heads=3).eval()

    model, images = factory(), shapes.train.images[:16] / 255
    model.blocks[0].attn.proj.weight.data[:, 16:32] = 0
    narrower = halved(model, images, "blocks.0.attn")
    save_checkpoint(narrower, tmp_path / "file", shapes)
    opened = load_checkpoint(tmp_path / "file", factory=factory).model.cpu()
    assert (opened.blocks[0].attn.num_heads, opened.blocks[0].attn.qkv.out_features) == (2, 96)
    torch.testing.assert_close(opened(images), model(images), atol=1e-5, rtol=1e-4)
