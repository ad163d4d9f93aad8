import os

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.utils import prune

from course_utils import CourseError, Recipe, load_checkpoint, measure, save_checkpoint
from course_utils.compression import criteria, sparsity
from course_utils.data import load_data
from course_utils.layers.int8 import Int8Network
from course_utils.models import ResNet
from course_utils.storage import checkpoints
from tests.helpers import same_weights

NAMES = ("baseline", "subnet", "pruned", "distilled", "compact", "tiny", "transformer")


@pytest.fixture
def saved(shapes, small_resnet, tmp_path):
    save_checkpoint(small_resnet, tmp_path / "model.safetensors", shapes)
    return tmp_path / "model.safetensors"


def test_a_narrowed_channels_last_model_comes_back_whole(shapes, tmp_path):
    model = ResNet(8, (4, 8, 8), inner_widths=[2, 3, 5], mean=(0.1, 0.2, 0.3)).to(memory_format=torch.channels_last)
    recipe = Recipe(epochs=1.5, learning_rate=0.1, patience=2)
    save_checkpoint(model, tmp_path / "new" / "file", shapes, recipe=recipe, record={"note": "café"})
    loaded = load_checkpoint(tmp_path / "new" / "file", "shapes")
    assert same_weights(loaded.model, model) and not loaded.model.training
    assert (loaded.dataset, loaded.classes, loaded.recipe) == ("shapes", shapes.classes, recipe)
    assert loaded.record == {"note": "café"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-10],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b"inner_widths", b"inner_wid7hs"),
        lambda content: b"<html>Not found</html>",
    ],
)
def test_damage_is_noticed(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(CourseError, match="damaged"):
        load_checkpoint(saved)


def test_the_wrong_file_is_explained(saved, tmp_path):
    with pytest.raises(CourseError, match="trained on shapes, but the data is cifar10"):
        load_checkpoint(saved, "cifar10")
    with pytest.raises(
        CourseError, match="name one of: baseline, compact, distilled, pruned, subnet, supernet, tiny, transformer"
    ):
        load_checkpoint("basline")
    save_file({"weight": torch.ones(1)}, tmp_path / "foreign")
    with pytest.raises(CourseError, match="not a checkpoint of this course"):
        load_checkpoint(tmp_path / "foreign")


def test_a_newer_format_asks_for_an_upgrade(shapes, small_resnet, tmp_path, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(checkpoints, "FORMAT", checkpoints.FORMAT + 1)
        save_checkpoint(small_resnet, tmp_path / "file", shapes)
    with pytest.raises(CourseError, match="Upgrade"):
        load_checkpoint(tmp_path / "file")


def test_a_failed_save_keeps_the_old_file(saved, shapes, small_resnet, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(CourseError, match="The disk is full"):
        save_checkpoint(ResNet(8), saved, shapes)
    prune.l1_unstructured(small_resnet.conv1, "weight", 0.5)
    with pytest.raises(CourseError, match="Remove any masks"):
        save_checkpoint(small_resnet, saved, shapes)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["shapes", pytest.param("cifar10", marks=pytest.mark.cifar10)])
def test_every_shipped_checkpoint_scores_what_it_records(request, dataset):
    data = request.getfixturevalue("cifar10") if dataset == "cifar10" else load_data("shapes", images=(1, None, None))
    assert set(checkpoints.reference_names(dataset)) >= set(NAMES)
    for name in checkpoints.reference_names(dataset):
        checkpoint = load_checkpoint(name, dataset)
        model, record = checkpoint.model, checkpoint.record
        # Another processor rounds differently, which can tip an image or two.
        slack = 0.2 if isinstance(model, Int8Network) else 0.05  # one tipped tie changes the rounding after it
        assert measure.accuracy(model, data.test) == pytest.approx(record["test_accuracy"], abs=slack)
        assert measure.accuracy(model, data.validation) == pytest.approx(record["validation_accuracy"], abs=2 * slack)
        assert (measure.count_parameters(model), measure.count_flops(model)) == (record["parameters"], record["flops"])


def test_the_shipped_checkpoints_meet_their_targets():
    baseline, _, pruned, *_ = (load_checkpoint(name).record for name in NAMES)
    assert baseline["test_accuracy"] >= 91.75 and baseline["parameters"] == 269_722
    assert pruned["test_accuracy"] >= 91.0 and pruned["flops"] <= 60e6


def test_a_sparse_file_is_small_and_comes_back_whole(shapes, tmp_path):
    dense = ResNet(seed=0)
    masked = sparsity.apply_masks(dense, sparsity.select(criteria.magnitude(dense), 0.9))
    masked.linear.weight.data.zero_()
    sizes = []
    for model, sparse in [(dense, False), (dense, True), (masked, True)]:
        save_checkpoint(model, tmp_path / "file", shapes, sparse=sparse)
        assert same_weights(load_checkpoint(tmp_path / "file").model, model)
        sizes.append((tmp_path / "file").stat().st_size)
    assert sizes[0] == sizes[1] > 6 * sizes[2]
