"""A trained network that PyTorch can run and export gets at least int8 from `run`."""

import pytest
import torch
from torch import nn

from course_utils import CourseError, compress, load_checkpoint, measure, save_checkpoint
from course_utils.compression import batchnorm, quantization
from course_utils.layers.int8 import Int8Network
from shrinker.layers.changes import record_change
from shrinker.loading.classifiers.own_network import wrapped
from shrinker.loading.classifiers.weights import load_weights, read_weights
from tests import networks
from tests.helpers import with_random_statistics

NONE = (0.0,) * 3, (1.0,) * 3


@pytest.fixture(autouse=True)
def random_weights_count_as_trained(monkeypatch):
    monkeypatch.setattr("course_utils.run.pipeline.require_better_than_chance", lambda _: None)


@pytest.mark.slow
@pytest.mark.usefixtures("tracing_once")
@pytest.mark.filterwarnings("ignore:modelopt data queue not filled")
@pytest.mark.parametrize(
    ("factory", "note", "is_pruned"),
    [
        (networks.grey, None, True),
        (networks.with_prelu, "FastNAS fails", True),
        (networks.Auxiliary, None, True),
        (networks.UntraceableDictionary, "cannot trace", True),
        (networks.Encoder, "nothing to prune", False),
    ],
)
def test_it_goes_through_every_stage(factory, note, is_pruned, shapes, monkeypatch):
    monkeypatch.setattr(batchnorm, "CALIBRATION_BATCHES", 2)
    result = compress(factory(10), shapes, flops="70%", effort=0.3)
    first, last = result.board["baseline"], result.board["int8"]
    assert last.bytes < first.bytes and (last.flops <= 0.72 * first.flops) == is_pruned
    notes = " ".join(line for line in result.notes if not line.startswith("WARNING"))
    assert note in notes if note else not notes


@pytest.mark.parametrize(
    "factory", [networks.in_half_precision, networks.masked, networks.Dictionary, networks.FirstCnn]
)
def test_a_live_network_keeps_its_logits_on_the_way_in(factory, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("course_utils.run.pipeline.pruning_plan", stop_with)
    network = factory(10).eval()
    with pytest.raises(Stopped) as stopped:
        compress(network, shapes, normalize="none")
    expected = network((shapes.test.images / 255).to(next(network.parameters()).dtype))
    expected = expected["logits"] if isinstance(expected, dict) else expected
    model = stopped.value.args[0].model
    torch.testing.assert_close(measure.predict(model, shapes.test), expected.float(), atol=2e-3, rtol=0)
    assert measure.latencies({"it": model}, repeats=2)["it"].median > 0


class Stopped(Exception):
    pass


def stop_with(start, *_):
    raise Stopped(start)


def test_weights_that_were_saved_with_their_masks_load_masked():
    pruned, fresh = networks.masked(10), networks.plain(10)
    assert load_weights(fresh, read_weights(pruned.state_dict()))
    assert torch.equal(fresh[1][0].weight, pruned[1][0].weight)


@pytest.mark.parametrize(
    ("network", "advice"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10)), "pass --image-size 28"),
        (nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(5, 4, 1)), "5 channels.*\nHave its forward pass"),
        (networks.Applied(lambda x, part: part(x.view(-1, 3 * 64 * 64 // 16)), nn.Linear(768, 10)), r"shape \(8, 10\)"),
        (networks.Applied(lambda x: None), "returns a NoneType"),
    ],
)
def test_the_advice_for_a_network_that_fails_is_its_cause(network, advice, shapes):
    with pytest.raises(CourseError, match=advice):
        wrapped(network, "it", NONE, shapes)


def test_a_grey_perceptron_that_flattens_with_minus_one_is_recognised(shapes):
    assert wrapped(
        networks.Applied(lambda x, part: part(x.view(-1, 1024)), nn.Linear(1024, 10)), "it", NONE, shapes
    ).grey


def test_a_failure_in_training_mode_ends_in_a_message(shapes):
    network = networks.Encoder(10)
    network.linear = networks.Applied(lambda x, part: part(x[:, :1] if part.training else x), network.linear)
    with pytest.raises(CourseError, match=r"fails in this stage: RuntimeError.*\n.*shrink"):
        compress(network, shapes)


def test_subclasses_keep_their_own_forward_pass_through_folding_and_int8(shapes, tmp_path):
    model = with_random_statistics(networks.with_subclasses(10)).eval()
    expected = measure.predict(model, shapes.test)
    for made in (quantization.fold_batchnorm(model), quantization.to_int8(model, shapes.train.batches(50))):
        save_checkpoint(made, tmp_path / "file", shapes)
        opened = load_checkpoint(tmp_path / "file", factory=networks.with_subclasses).model
        torch.testing.assert_close(measure.predict(opened, shapes.test), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("normalized", [nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm])
def test_a_layer_that_makes_its_weight_at_each_call_stays_in_float(normalized, shapes):
    model = networks.plain(10, normalized(nn.Conv2d(48, 48, 1)), nn.BatchNorm2d(48))
    with torch.no_grad():
        model(shapes.train.images / 255)  # the spectral norm is estimated in training mode
    made = quantization.to_int8(model.eval(), shapes.train.batches(50))
    expected = measure.predict(model, shapes.test)
    torch.testing.assert_close(measure.predict(made, shapes.test), expected, atol=0.01, rtol=0)


def test_an_int8_checkpoint_that_spared_no_subclass_still_opens(shapes, tmp_path):
    model = networks.with_subclasses(10).eval()
    save_checkpoint(older := record_change("int8", model, Int8Network(model)), tmp_path / "file", shapes)
    opened = load_checkpoint(tmp_path / "file", factory=networks.with_subclasses).model
    assert opened.state_dict().keys() == older.state_dict().keys()


def test_a_fold_that_changes_the_logits_is_caught(shapes):
    model = networks.plain(10).eval()
    model[1][1].register_forward_hook(lambda *call: call[2] + 5)
    with pytest.raises(CourseError, match="Folding BatchNorm changes"):
        quantization.to_int8(model, shapes.train.batches(50))
