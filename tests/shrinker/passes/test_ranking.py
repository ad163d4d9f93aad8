import math

import pytest
import torch
from shrinker.passes.levers import BLOCKS, CHANNELS, LOW_RANK, PLACES, RESOLUTION, Cut, Subject, sample_batches
from shrinker.runtimes.onnx.layer_times import LayerTimes

from course_utils import load_checkpoint, measure, save_checkpoint
from course_utils.models import ResNet
from shrinker.layers.calls import Call, calls_of
from shrinker.layers.own import OwnNetwork
from shrinker.passes.ranking import Cutter, Depth
from tests.networks import TRAPS, FirstCnn


def macs(call):
    return call.weights * math.prod(call.output_size)


def cut(model, shapes, levers=tuple(PLACES), share=0.8, cost=macs):
    cutter = Cutter(cost, levers)
    return cutter.cut(model.eval(), sample_batches(shapes.train, 8), Depth(share, share), math.inf), cutter


def test_the_calls_account_for_every_multiplication(small_resnet):
    calls = calls_of(small_resnet, (3, 32, 32))
    assert 2 * Cutter(macs).total(calls) == measure.count_flops(small_resnet)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    "call", [Call(8, 16, (9, 9), (3, 3), (2, 2)), Call(8, 8, (4, 4), (3, 1), groups=8), Call(8, 4, (5,))]
)
def test_every_kind_of_layer_can_be_timed(call, int8):
    assert 0 < LayerTimes(2, 1, int8)(call) < math.inf


def test_cuts_are_ranked_by_divergence_for_each_saving_and_savings_multiply():
    def option(name, layer, outputs, divergence):
        return Cut(CHANNELS, name, outputs, {layer: [Call(1, outputs, (1,))]}), divergence

    calls = {"a": [Call(1, 100, (1,))], "b": [Call(1, 10, (1,))]}
    places = [[option("dear", "b", 5, 1)], [option("cheap", "a", 50, 2)], [option("fair", "a", 50, 3)]]
    selections = list(Cutter(macs).ranked(calls, places, goal=1))
    assert [each.place for each in selections[-1].cuts] == ["cheap", "fair", "dear"]
    assert [(each.cost, each.divergence) for each in selections] == [(60, 2), (35, 5), (30, 6)]


def test_the_block_that_does_nothing_is_the_one_that_goes(shapes):
    model = ResNet(14, seed=0)
    model.layer2[1].bn2.weight.data.zero_()
    shorter, _ = cut(model, shapes, [BLOCKS], 0.9)
    assert set(model.blocks()) - set(shorter.blocks()) == {"layer2.1"}


def test_a_resolution_is_judged_on_more_images_than_the_first_few(shapes):
    model, batches = ResNet(8, seed=0).eval(), sample_batches(shapes.train, 8)

    def divergences(batches):
        (cuts,) = Cutter(macs, [RESOLUTION]).tried(Subject(model, batches))
        return [divergence for _, divergence in cuts]

    assert divergences([*batches[3::-1], batches[4]]) == pytest.approx(divergences(batches), rel=1e-3)


def test_only_what_saves_time_is_cut_however_many_flops_it_has(shapes):
    def cost(call):
        return call.outputs if call.size == (8, 8) else 1

    narrower, _ = cut(
        ResNet(8, seed=0), shapes, [CHANNELS], 0.9, lambda call: cost(call._replace(size=call.output_size))
    )
    assert narrower.layer2[0].conv1.out_channels == 32 and narrower.layer3[0].conv1.out_channels < 64


@pytest.mark.parametrize("lever", PLACES)
def test_each_lever_reaches_its_share_twice_over_and_its_checkpoint_opens(lever, shapes, tmp_path):
    model = ResNet(14, (16, 48, 64), seed=0)
    smaller, cutter = cut(cut(model, shapes, [lever], 0.9)[0], shapes, [lever], 0.9)
    save_checkpoint(smaller, tmp_path / "file", shapes)
    opened = load_checkpoint(tmp_path / "file").model
    assert cutter.fitting == {lever} and measure.count_flops(opened) <= 0.83 * measure.count_flops(model)
    assert torch.equal(measure.predict(opened, shapes.test), measure.predict(smaller, shapes.test))


@pytest.mark.parametrize("trap", TRAPS)
def test_a_step_that_misleads_the_dependency_graph_never_breaks_the_network(trap, shapes):
    model = TRAPS[trap]()
    smaller, _ = cut(model, shapes, [CHANNELS, LOW_RANK])
    assert measure.count_flops(smaller) < measure.count_flops(model)
    assert measure.predict(smaller, shapes.test).shape == (50, 10)


def test_a_layer_that_reads_a_whole_feature_map_is_pruned_without_a_huge_matrix(shapes):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 64, 3, padding=1), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(65536, 10)
    )
    smaller, cutter = cut(model, shapes, [CHANNELS, LOW_RANK])
    assert smaller[3].in_features == 48 * 1024 and not cutter.faults


def test_a_lever_that_does_not_fit_is_noted_with_its_cause(shapes):
    model = OwnNetwork(FirstCnn(10), "it", 10, (0.0,) * 3, (1.0,) * 3)
    same, cutter = cut(model, shapes, [RESOLUTION])
    assert same is model and "shapes cannot be multiplied" in cutter.faults[RESOLUTION]
