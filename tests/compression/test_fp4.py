import copy

import pytest
import torch
from torch import nn

from course_utils import CourseError, Recipe, load_checkpoint, measure, save_checkpoint, train
from course_utils.compression import criteria, fp4, low_rank, sparsity
from course_utils.compression.quantization import to_int8
from course_utils.compression.sparse_training import train_masked
from tests.helpers import same_weights

IMAGES = torch.rand(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("format", fp4.FORMATS)
def test_a_convolutions_blocks_run_along_its_input_channels(format):
    layer = nn.Conv2d(32, 4, 3)
    expected = fp4.round_to(layer.weight.permute(0, 2, 3, 1).reshape(4, -1), format).view(4, 3, 3, 32)
    assert torch.equal(fp4.quantize(layer, format).weight, expected.permute(0, 3, 1, 2))


def test_inputs_are_rounded_in_blocks_of_channels():
    layer = nn.Conv2d(16, 4, 1)
    x = torch.randn(2, 16, 3, 3)
    rounded = fp4.round_to(x.permute(0, 2, 3, 1), "nvfp4").permute(0, 3, 1, 2)
    torch.testing.assert_close(fp4.quantize(layer, "nvfp4", x)(x), fp4.quantize(layer, "nvfp4")(rounded))


def test_an_images_result_does_not_depend_on_its_batch():
    x = torch.randn(4, 32)
    model = fp4.quantize(nn.Linear(32, 3), "nvfp4", x)
    torch.testing.assert_close(model(torch.cat([x, 1000 * x]))[:4], model(x))


@pytest.mark.parametrize("calibration", [None, IMAGES])
def test_packing_changes_the_bytes_and_nothing_else(small_resnet, calibration):
    before = copy.deepcopy(small_resnet)
    rounded = fp4.quantize(small_resnet, "nvfp4", calibration)
    packed = fp4.pack(rounded)
    torch.testing.assert_close(packed(IMAGES), rounded(IMAGES))
    assert measure.count_bytes(packed) < measure.count_bytes(small_resnet) / 3
    for count in (measure.count_parameters, measure.count_flops):
        assert count(packed) == count(rounded) == count(small_resnet)
    assert same_weights(before, small_resnet) and torch.equal(before(IMAGES), small_resnet(IMAGES))


@pytest.mark.parametrize("finish", [fp4.pack, copy.deepcopy])
def test_checkpoints_rebuild_mixed_and_factored_layers(small_resnet, shapes, tmp_path, finish):
    model = low_rank.factor(small_resnet, {"layer2.0.conv1": (4, 2)})
    formats = {"conv1": "int8", "layer1.0.conv1": "mxfp4", "layer2.0.conv1.1": "nvfp4", "linear": "int4"}
    model = finish(fp4.quantize(model, formats, IMAGES))
    save_checkpoint(model, tmp_path / "model", shapes)
    loaded = load_checkpoint(tmp_path / "model").model.cpu()
    assert same_weights(loaded, model) and torch.equal(loaded(IMAGES), model(IMAGES))


def test_training_reaches_the_first_layer_through_all_the_rounding(small_resnet, shapes):
    model = fp4.quantize(small_resnet, "nvfp4", IMAGES)
    trained = train(model, shapes, Recipe(epochs=1, learning_rate=0.1, batch_size=50, weight_decay=0)).model.cpu()
    assert not torch.equal(trained.conv1.weight, model.conv1.weight)


def test_sensitivity_finds_the_only_layer_that_rounding_changes():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 4))
    for exact in (model[0], model[2]):
        exact.weight.data.sign_()
    damage = fp4.sensitivity(model, torch.randn(20, 32), "mxfp4")
    assert damage["0"] == damage["2"] == 0 < damage["1"]
    assert fp4.sensitivity(model, torch.randn(20, 32), "mxfp4", activations=True)["0"] > 0


def test_the_budget_removes_as_much_damage_as_it_can():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 256), nn.Linear(256, 16))
    damage = {"0": 1.0, "1": 2.0, "2": 0.1}
    assert fp4.choose_formats(model, damage, 5.3) == {"0": "int8", "1": "nvfp4", "2": "nvfp4"}
    assert fp4.choose_formats(model, damage, 7.3) == {"0": "nvfp4", "1": "int8", "2": "nvfp4"}
    assert fp4.choose_formats(model, damage, 5.3, protect="2") == {"0": "nvfp4", "1": "nvfp4", "2": "int8"}
    assert set(fp4.choose_formats(model, damage, 16).values()) == {"int8"}
    for bits in (4.6, 5.5, 7, 8):
        formats = fp4.choose_formats(model, damage, bits)
        weights = measure.count_bytes(fp4.pack(fp4.quantize(model, formats))) - 4 * (64 + 256 + 16)
        assert 8 * weights / 24576 == pytest.approx(fp4.bits_per_weight(model, formats))
        assert fp4.bits_per_weight(model, formats) <= bits


@pytest.mark.parametrize("bits", [4, -1, float("nan"), "5"])
def test_an_impossible_budget_names_the_floor(bits):
    with pytest.raises(CourseError, match=r"nvfp4 takes 4\.51"):
        fp4.choose_formats(nn.Sequential(nn.Linear(64, 64)), {"0": 1}, bits)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_weight_is_named(small_resnet, value):
    small_resnet.layer2[0].conv1.weight.data[0, 0, 0, 0] = value
    with pytest.raises(CourseError, match=r"layer2\.0\.conv1 hold NaN or infinite"):
        fp4.quantize(small_resnet)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: fp4.quantize(model, {"conv9": "nvfp4"}), "no layer 'conv9'"),
        (lambda model: fp4.quantize(model, "nf4"), "no number format"),
        (lambda model: fp4.quantize(fp4.quantize(model)), "no float layer"),
        (lambda model: fp4.quantize(model, "nvfp4", [IMAGES]), "not one batch"),
        (lambda model: fp4.quantize(model, "nvfp4", IMAGES * torch.nan), "Calibration met NaN"),
        (lambda model: fp4.choose_formats(model, {}, 6), "damage of some layers"),
        (fp4.pack, "Call quantize first"),
    ],
)
def test_misuse_is_explained(small_resnet, call, message):
    with pytest.raises(CourseError, match=message):
        call(small_resnet)


def test_masks_hold_while_a_rounded_model_trains(small_resnet, shapes):
    masks = sparsity.select(criteria.magnitude(small_resnet), 0.5)
    recipe = Recipe(epochs=1, learning_rate=0.1, batch_size=50)
    trained = train_masked(fp4.quantize(small_resnet), masks, shapes, recipe).model
    assert all(not trained.get_submodule(name).weight[~mask].any() for name, mask in masks.items())
    assert trained.conv1.weight.any()


def test_gradients_are_not_mistaken_for_zero_on_rounded_weights(small_resnet, shapes):
    with pytest.raises(CourseError, match="conv1 are in nvfp4 already"):
        criteria.taylor(fp4.quantize(small_resnet), shapes.train.batches())


def test_the_float_layers_of_a_partly_rounded_model_can_still_be_narrowed_and_factored(small_resnet):
    model = fp4.quantize(small_resnet, {"layer1.0.conv2": "nvfp4"})
    assert list(sparsity.per_channel(model, criteria.magnitude(model))) == ["layer2.0.conv1", "layer3.0.conv1"]
    assert "layer1.0.conv2" not in low_rank.choose_ranks(model, "80%", multiple=1)
    with pytest.raises(CourseError, match="in nvfp4 already"):
        low_rank.factor(model, {"layer1.0.conv2": 2})


def test_int8_names_the_rounding_even_where_attention_kept_a_float_layer():
    model = nn.Sequential(nn.Flatten(1, 2), nn.Linear(32, 32), nn.TransformerEncoderLayer(32, 2, 32, batch_first=True))
    with pytest.raises(CourseError, match="in nvfp4 already"):
        to_int8(fp4.quantize(model), [IMAGES])
