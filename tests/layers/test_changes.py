import copy
import json
from collections import OrderedDict
from functools import partial

import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.nn.utils import prune

from course_utils import CourseError, load_checkpoint, save_checkpoint
from course_utils.compression import blocks, fp4, low_rank, quantization
from course_utils.models import ResNet, plain_cnn
from shrinker.layers.changes import record_of, replay_changes
from shrinker.layers.own import OwnNetwork
from tests.helpers import narrowed

IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def assert_comes_back(model, path, data, factory=None):
    """Check that `model` gives the same logits after saving and loading, and return the loaded one."""
    save_checkpoint(model, path, data)
    loaded = load_checkpoint(path, factory=factory).model.cpu()
    assert torch.equal(loaded(IMAGES), getattr(model, "module", model).cpu().eval()(IMAGES))
    return loaded


def test_a_checkpoint_lists_the_original_and_each_change_and_the_list_goes_on_after_loading(shapes, tmp_path):
    original = ResNet(14, (4, 4, 8), seed=0).eval()
    model = low_rank.factor(blocks.remove(original, "layer1.1"), {"linear": 2})
    model = quantization.to_int8(narrowed(assert_comes_back(model, tmp_path / "model", shapes)), [IMAGES])
    assert_comes_back(model, tmp_path / "model", shapes)
    with safe_open(tmp_path / "model", "pt") as file:
        architecture = json.loads(file.metadata()["architecture"])
        changes = json.loads(file.metadata()["changes"])
    assert architecture == {"family": "resnet", **original.architecture()}
    assert not record_of(original).changes
    assert changes[:2] == [["remove", {"layer1.1": True}], ["factor", {"linear": 2}]]
    assert [kind for kind, _ in changes[2:]] == ["resize", "int8"]


def remove_block(model):
    model.layer2[1] = nn.Identity()


def replace_head(model):
    model.linear = nn.Linear(8, 3)


def factor_layer(model):
    model.layer3[0].conv1 = low_rank.factor_layer(model.layer3[0].conv1, (2, 2))


def narrow_block(model):
    model.layer3[1] = narrowed(model.layer3[1])


def round_layer(model):
    model.conv1 = fp4.pack(fp4.quantize(model.conv1, "int8", IMAGES))


@pytest.mark.parametrize("edit", [remove_block, replace_head, factor_layer, narrow_block, round_layer])
@pytest.mark.parametrize("is_own", [False, True])
def test_a_change_by_hand_is_kept_before_between_and_after_techniques(edit, is_own, shapes, tmp_path):
    def factory():
        return ResNet(14, (4, 4, 8), seed=0).eval()

    prefix = "network." if is_own else ""
    for techniques_before in range(3):
        model = OwnNetwork(factory(), "factory()", 10, (0.0,) * 3, (1.0,) * 3).eval() if is_own else factory()
        for count in range(3):
            if count == techniques_before:
                edit(model.network if is_own else model)
            if count < 2:
                model = low_rank.factor(model, {f"{prefix}layer1.{count}.conv2": 2})
        assert_comes_back(model, tmp_path / "model", shapes, factory)


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize(
    ("technique", "name", "replacement"),
    [
        (fp4.quantize, "linear", lambda layer: layer),
        (fp4.quantize, "conv1", lambda layer: fp4.quantize(layer, "int8")),
        (partial(low_rank.factor, ranks={"conv1": 2}), "conv1", lambda layer: layer),
        (partial(low_rank.factor, ranks={"conv1": 2}), "conv1", lambda layer: low_rank.factor_layer(layer, (2, 2))),
    ],
)
def test_a_technique_can_be_undone_or_redone_by_hand(technique, name, replacement, is_own, shapes, tmp_path):
    def factory():
        network = ResNet(8, (4, 4, 8), seed=0).eval()
        if is_own:
            return nn.Sequential(OrderedDict(conv1=network.conv1, flat=nn.Flatten(), linear=nn.Linear(4096, 2)))
        return network

    original = factory()
    model = technique(original)
    setattr(model, name, replacement(getattr(original, name)))
    assert_comes_back(model, tmp_path / "model", shapes, factory)


def test_a_loaded_network_can_be_cut_short_by_hand(shapes, tmp_path):
    model = load_checkpoint("transformer", "shapes").model.cpu()
    model.blocks = model.blocks[:2]
    assert_comes_back(model, tmp_path / "model", shapes)


def test_a_network_that_was_folded_before_it_was_wrapped_opens_with_its_plain_factory(shapes, tmp_path):
    folded = quantization.fold_batchnorm(plain_cnn((4, 8)))
    assert_comes_back(
        OwnNetwork(folded, "own()", 10, (0.0,) * 3, (1.0,) * 3), tmp_path / "model", shapes, lambda: plain_cnn((4, 8))
    )


def test_a_factory_may_build_the_changed_network_itself(shapes, tmp_path):
    changed = fp4.quantize(low_rank.factor(plain_cnn((4, 8)).eval(), {"1": 2}), {"1.0": "nvfp4"})
    assert_comes_back(changed, tmp_path / "model", shapes, lambda: copy.deepcopy(changed))


def test_any_network_is_saved_and_asks_for_its_factory(shapes, tmp_path):
    assert_comes_back(
        nn.DataParallel(narrowed(plain_cnn((4, 8)))), tmp_path / "model", shapes, lambda: plain_cnn((4, 8))
    )
    with pytest.raises(CourseError, match="factory="):
        load_checkpoint(tmp_path / "model")
    with pytest.raises(CourseError, match="other layers"):
        load_checkpoint(tmp_path / "model", factory=plain_cnn)


def test_another_librarys_masks_are_refused_before_they_are_lost(shapes, tmp_path):
    model = plain_cnn((4, 8))
    prune.l1_unstructured(model[1], "weight", 0.5)
    with pytest.raises(CourseError, match="Remove any masks"):
        save_checkpoint(model, tmp_path / "model", shapes)


def test_an_unknown_change_asks_for_an_upgrade(small_resnet):
    with pytest.raises(CourseError, match="Upgrade"):
        replay_changes(small_resnet, {}, [("teleport", {})], {})
