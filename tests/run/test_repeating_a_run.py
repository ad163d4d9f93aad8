"""`run` when a pruner or the machine fails, and when the user has changed something since the last time."""

import errno
import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from course_utils import CourseError, compress, load_checkpoint, measure, save_checkpoint
from course_utils.compression import batchnorm, fastnas
from course_utils.data import ImageData, Split
from course_utils.profiles import PROFILES
from course_utils.run import techniques
from course_utils.run.steps import StepContext
from shrinker.loading.classifiers.factories import build
from tests import networks

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tracing_once")]

NETWORK = """
from torch import nn


def small(num_classes):
    layers = [nn.Conv2d(3, 64, 3, stride=2, padding=1), nn.ReLU(), nn.Conv2d(64, 16, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, num_classes))
"""
RESULTS = ("model.onnx", "baseline.onnx", "report.json", "report.html", "try.html")


def greys(count, seed):
    labels = torch.arange(count) % 2
    noise = torch.randint(60, (count, 3, 8, 8), generator=torch.Generator().manual_seed(seed))
    return Split((noise + 190 * labels.view(-1, 1, 1, 1)).byte(), labels)


DATA = ImageData("greys", ("dark", "light"), greys(32, 0), greys(60, 1), greys(40, 2))


def run(place, **options):
    defaults = {"weights": place / "weights.safetensors", "normalize": "half", "flops": "60%", "out": place / "run"}
    return compress(f"{place / 'nets.py'}:small", DATA, profile="smoke", effort=0.1, **defaults | options)


def test_a_rare_class_is_repeated_for_calibration_and_training(tmp_path):
    (tmp_path / "nets.py").write_text(NETWORK)
    many = greys(200, 0)
    kept = (many.labels == 0) | (torch.arange(200) < 4)
    data = ImageData("greys", DATA.classes, Split(many.images[kept], many.labels[kept]), DATA.validation, DATA.test)
    with patch.object(techniques, "train", side_effect=KeyboardInterrupt) as train, pytest.raises(KeyboardInterrupt):
        compress(f"{tmp_path / 'nets.py'}:small", data, profile="smoke")
    assert train.call_args.args[1].train.labels.bincount().tolist() == [100, 26]


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """A finished run, in which FastNAS failed after the planning."""
    place = tmp_path_factory.mktemp("job")
    (place / "nets.py").write_text(NETWORK)
    network = build(f"{place / 'nets.py'}:small", 2)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        measure.cross_entropy(network(DATA.train.images / 127.5 - 1), DATA.train.labels).backward()
        optimizer.step()
    save_file(network.state_dict(), place / "weights.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fastnas, "prune", failing(AssertionError("in the search")))
        return place, run(place)


@pytest.fixture
def place(first_run, tmp_path):
    return Path(shutil.copytree(first_run[0], tmp_path / "job"))


def test_the_other_pruner_takes_over_and_a_repeated_run_still_says_so(first_run, place):
    for result in (first_run[1], run(place)):
        assert "FastNAS fails on this network (AssertionError: in the search)" in result.notes[0]
        assert result.board["int8"].flops <= 0.6 * result.board["baseline"].flops
    assert "FastNAS fails" in (place / "run" / "report.html").read_text("utf-8")
    assert not (place / "run" / "earlier").exists()


@pytest.mark.filterwarnings("ignore:modelopt data queue not filled")
def test_a_network_that_fastnas_plans_for_and_then_fails_on_is_pruned(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(batchnorm, "CALIBRATION_BATCHES", 2)
    model = networks.plain(10, torch.nn.utils.spectral_norm(torch.nn.Conv2d(48, 48, 3))).eval()
    context = StepContext(model, None, {}, shapes, PROFILES["smoke"], 0, tmp_path / "pruned.state")
    result = techniques.prune_channels(context, 0.7 * measure.count_flops(model), 16)
    assert measure.count_flops(result.model) <= 0.7 * measure.count_flops(model)


def test_a_subnet_that_lost_logits_is_a_failure_of_fastnas(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(fastnas, "prune", lambda *_, **__: None)
    monkeypatch.setattr("modelopt.torch.opt.save", lambda *_: None)
    monkeypatch.setattr("modelopt.torch.opt.restore", lambda *_: networks.plain(8))
    context = StepContext(networks.plain(10).eval(), None, {}, shapes, PROFILES["smoke"], 0, tmp_path / "pruned.state")
    result = techniques.prune_channels(context, 0.7 * measure.count_flops(context.model), 16)
    assert "leaves 8 of the 10 logits" in result.record["notes"][0]
    assert measure.predict(result.model, shapes.test).shape[1] == 10 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        ("smallest_flops", MemoryError(), "ran out of memory"),
        ("prune", RuntimeError("DefaultCPUAllocator: can't allocate memory"), "ran out of memory"),
        ("prune", OSError(errno.ENOSPC, "No space left on device"), "disk is full"),
    ],
)
def test_a_failure_of_the_machine_is_not_taken_for_one_of_fastnas(function, error, cause, place, monkeypatch):
    monkeypatch.setattr(fastnas, function, failing(error))
    with pytest.raises(CourseError, match=cause):
        run(place, out=place / "other")
    assert not (place / "other" / "pruned.safetensors").exists()


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_that_the_user_changed_is_not_overwritten(name, place):
    (place / "run" / name).write_text("mine")
    before = contents(place / "run")
    with pytest.raises(CourseError, match=f"{name} was changed"):
        run(place)
    assert contents(place / "run") == before


@pytest.mark.parametrize("is_from_release_2", [False, True])
def test_an_edited_network_is_another_job(is_from_release_2, place):
    if is_from_release_2:
        marker = json.loads((place / "run" / "run.json").read_text())
        del marker["settings"]["computation"]
        (place / "run" / "run.json").write_text(json.dumps(marker))
    # This changes what is computed, and neither the weights nor the FLOPs.
    (place / "nets.py").write_text(NETWORK.replace("padding=1", "padding=2, dilation=2"))
    with pytest.raises(CourseError, match=r"computes something else|from another model"):
        run(place)


def test_weights_in_another_class_order_are_refused_before_anything_is_written(place):
    weights = load_checkpoint(
        place / "run" / "baseline.safetensors", factory=f"{place / 'nets.py'}:small"
    ).model.network
    weights = {
        name: tensor.flip(0) if name.startswith("6.") else tensor for name, tensor in weights.state_dict().items()
    }
    with pytest.raises(CourseError, match="another class order"):
        run(place, weights=weights, out=place / "other")
    assert not (place / "other").exists()


def test_a_heavy_loss_opens_the_page_and_ends_the_notes(place, capsys):
    last = place / "run" / "int8.safetensors"
    model = load_checkpoint(place / "run" / "distilled.safetensors", factory=f"{place / 'nets.py'}:small").model
    model.network[-1].bias.data[0] = 1000  # it never answers "light"
    save_checkpoint(model, last, DATA)
    result = run(place)
    assert "int8.safetensors was changed" in result.notes[-3]
    assert "lost 50.00 points" in result.notes[-2] and "'light' fell from 100% to 0%" in result.notes[-1]
    console, page = capsys.readouterr().out, (place / "run" / "report.html").read_text("utf-8")
    assert [console.count(note) for note in result.notes] == [1] * len(result.notes)
    assert "nets.py:small on greys" in console and "normalised with 'half'" in console
    assert "nets.py:small on greys</h1><p>WARNING: the result lost 50.00 points" in page
    assert "int8 (model.onnx)" in page and "int8 (model.onnx)" in str(result.board) and "normalised with" in page
    assert "<table" not in page.partition("Try it on a photo")[2].partition("<h2>")[0]
