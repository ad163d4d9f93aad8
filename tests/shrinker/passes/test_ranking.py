import math

import pytest
import torch
from torch import nn

from course_utils import load_checkpoint, measure, save_checkpoint
from course_utils.models import ResNet
from shrinker.core.devices import device_of
from shrinker.layers.calls import Call, calls_of
from shrinker.layers.own import OwnNetwork
from shrinker.loading.images.class_balance import representative_sample
from shrinker.passes.base import Context, Cut
from shrinker.passes.blocks import BlockRemoval
from shrinker.passes.channels import ChannelPruning
from shrinker.passes.distances import KlDivergence
from shrinker.passes.low_rank import LowRank
from shrinker.passes.pruner import PASSES, Depth, Pruner
from shrinker.passes.ranking import ScoredCut, deepening_selections, total_cost
from shrinker.passes.resolution import LowerResolution
from tests.networks import TRAPS, FirstCnn

CHANNEL_MULTIPLE = 16


def macs(call):
    return call.macs


def pruner_of(*passes, cost=macs):
    return Pruner(cost, KlDivergence(), CHANNEL_MULTIPLE, passes)


def sample_batches(shapes):
    return representative_sample(shapes.train, 40).split(8)


def prune(pruner, model, shapes, kept=0.8, seconds=math.inf):
    return pruner.prune(model.eval(), sample_batches(shapes), Depth(kept, kept), seconds)


def scored_cut(site, layer, outputs, divergence):
    """Return a cut that leaves a linear layer of one input with so many outputs, which are also its cost."""
    return ScoredCut(Cut(ChannelPruning.name, site, outputs, {layer: [Call(1, outputs, (1,))]}), divergence)


def test_the_calls_account_for_every_multiplication(small_resnet):
    calls = calls_of(small_resnet, torch.zeros(1, 3, 32, 32))
    assert 2 * total_cost(calls, macs) == measure.count_flops(small_resnet)


def test_cuts_are_ranked_by_divergence_for_their_saving_and_savings_multiply():
    calls = {"a": [Call(1, 100, (1,))], "b": [Call(1, 10, (1,))]}
    sites = [[scored_cut("worst", "b", 5, 1)], [scored_cut("best", "a", 50, 2)], [scored_cut("fair", "a", 50, 3)]]
    selections = list(deepening_selections(calls, sites, macs, goal=1))
    assert [cut.site for cut in selections[-1].cuts] == ["best", "fair", "worst"]
    assert [(selection.cost, selection.divergence) for selection in selections] == [(60, 2), (35, 5), (30, 6)]


def test_a_deeper_cut_replaces_the_one_at_its_site_and_an_infinite_divergence_is_never_chosen():
    calls = {"a": [Call(1, 100, (1,))]}
    site = [scored_cut("a", "a", 80, 1), scored_cut("a", "a", 40, 10), scored_cut("a", "a", 10, math.inf)]
    selections = list(deepening_selections(calls, [site], macs, goal=1))
    assert [(selection.cost, selection.divergence) for selection in selections] == [(80, 1), (40, 10)]
    assert [cut.setting for cut in selections[-1].cuts] == [40]


def test_the_block_that_does_nothing_is_the_one_that_is_removed(shapes):
    model = ResNet(14, seed=0)
    model.layer2[1].bn2.weight.data.zero_()
    shorter = prune(pruner_of(BlockRemoval()), model, shapes, kept=0.9)
    assert set(model.blocks()) - set(shorter.blocks()) == {"layer2.1"}
    assert BlockRemoval().describe(model, shorter) == "layer2.1"


def test_a_resolution_is_scored_on_more_images_than_the_first_batch(shapes):
    model = ResNet(8, seed=0).eval()
    batches = sample_batches(shapes)

    def divergences(batches):
        (site,) = pruner_of(LowerResolution()).scored_sites(Context(model, batches, CHANNEL_MULTIPLE))
        return [scored.divergence for scored in site]

    first_four_reversed = [*batches[3::-1], batches[4]]
    assert divergences(first_four_reversed) == pytest.approx(divergences(batches), rel=1e-3)


def test_only_what_saves_time_is_cut_however_many_flops_it_has(shapes):
    def cost(call):
        return call.outputs if call.output_size == (8, 8) else 1

    narrower = prune(pruner_of(ChannelPruning(), cost=cost), ResNet(8, seed=0), shapes, kept=0.9)
    assert narrower.layer2[0].conv1.out_channels == 32
    assert narrower.layer3[0].conv1.out_channels < 64


def test_without_time_only_the_first_site_that_can_be_cut_is_tried(shapes):
    model = ResNet(8, seed=0)
    pruner = pruner_of(*PASSES)
    smaller = prune(pruner, model, shapes, seconds=-1)
    assert pruner.examined == pruner.applicable == {LowerResolution.name}
    assert measure.count_flops(smaller) < measure.count_flops(model)


@pytest.mark.parametrize("technique", PASSES, ids=lambda technique: technique.name)
def test_each_pass_reaches_its_fraction_twice_over_and_its_checkpoint_opens(technique, shapes, tmp_path):
    model = ResNet(14, (16, 48, 64), seed=0)
    pruned_once = prune(pruner_of(technique), model, shapes, kept=0.9)
    pruner = pruner_of(technique)
    smaller = prune(pruner, pruned_once, shapes, kept=0.9)
    save_checkpoint(smaller, tmp_path / "file", shapes)
    opened = load_checkpoint(tmp_path / "file").model.to(device_of(smaller))
    assert pruner.applicable == {technique.name}
    assert measure.count_flops(opened) <= 0.83 * measure.count_flops(model)
    assert torch.equal(measure.predict(opened, shapes.test), measure.predict(smaller, shapes.test))
    assert [other for other in PASSES if other.describe(model, opened)] == [technique]


@pytest.mark.parametrize("trap", TRAPS)
def test_an_operation_that_misleads_the_dependency_graph_never_breaks_the_network(trap, shapes):
    model = TRAPS[trap]()
    smaller = prune(pruner_of(ChannelPruning(), LowRank()), model, shapes)
    assert measure.count_flops(smaller) < measure.count_flops(model)
    assert measure.predict(smaller, shapes.test).shape == (50, 10)


def test_a_layer_that_reads_a_whole_feature_map_is_pruned_without_a_huge_matrix(shapes):
    model = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(65536, 10))
    pruner = pruner_of(ChannelPruning(), LowRank())
    smaller = prune(pruner, model, shapes)
    assert smaller[3].in_features == 48 * 1024
    assert not pruner.failures


def test_a_pass_that_fails_on_the_network_is_noted_with_its_cause(shapes):
    model = OwnNetwork(FirstCnn(10), "it", 10, (0.0,) * 3, (1.0,) * 3)
    pruner = pruner_of(LowerResolution())
    assert prune(pruner, model, shapes) is model
    assert "shapes cannot be multiplied" in pruner.failures[LowerResolution.name]
