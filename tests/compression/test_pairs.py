"""Any technique after any other: the result is saved, loaded and exported, or it is refused for the true reason."""

import functools
import itertools

import pytest
import torch
from torchvision import models

from course_utils import CourseError, OnnxModel, Recipe, load_checkpoint, measure, save_checkpoint
from course_utils.compression import batchnorm, blocks, criteria, fastnas, fp4, low_rank, quantization, sparsity
from course_utils.compression.distillation import distill
from course_utils.data import load_data
from course_utils.models import ResNet
from course_utils.storage.export import onnx_bytes
from shrinker.core.devices import device_of
from tests.helpers import narrowed, same_weights, with_random_statistics

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tracing_once")]

DATA = load_data("shapes", images=(4, 2, 4))
IMAGES = DATA.test.images / 255
STEP = Recipe(epochs=1, learning_rate=1e-3, weight_decay=0, mixed_precision=False)


def resnet20():
    return ResNet(widths=(8, 8, 8), seed=0)


def torchvision():
    """Without strided 1x1 convolutions: on AVX2, PyTorch 2.14 can crash in the backward pass of a narrow one."""
    return models.regnet.RegNet(models.regnet.BlockParams([1, 1], [16, 32], [8, 8], [1.0, 1.0], [1, 1]), 10, 24)


def searched(model):
    is_second_search = hasattr(model, "_modelopt_state")  # the first leaves nothing to take in multiples of 4
    return fastnas.prune(model, DATA, "97%", channel_divisor=2 if is_second_search else 4)


def factored(model):
    return low_rank.factor(model, low_rank.choose_ranks(model, "90%", method="tucker", multiple=1))


TECHNIQUES = {
    "fastnas": searched,
    "channels": functools.partial(narrowed, share=0.2),
    "blocks": lambda model: blocks.remove(model, blocks.removable(model)[:1]),
    "masks": lambda model: sparsity.apply_masks(model, sparsity.select(criteria.magnitude(model), 0.3, scope="local")),
    "factor": factored,
    "fold": quantization.fold_batchnorm,
    "distill": lambda model: distill(model, resnet20(), DATA, STEP).model,
    "int8": lambda model: quantization.to_int8(model, [IMAGES]),
    "fp4": lambda model: fp4.quantize(model, "nvfp4", IMAGES),
    "packed": lambda model: fp4.pack(fp4.quantize(model)),
}
FORMATS = {"int8": "int8", "fp4": "nvfp4", "packed": "nvfp4"}


def refusal(build, first, second):
    """Why the pair makes no sense, if it does not."""
    if first in FORMATS and second in ("fastnas", "channels", "factor", *FORMATS):
        return f"in {FORMATS[first]} already"
    if (first, second) == ("int8", "blocks"):
        return "in int8 already"
    if (first, second) == ("packed", "masks"):
        return "packed into bytes already"
    if build is torchvision and second == "blocks":
        return "Only the blocks of the course's own ResNet"
    return None


@functools.cache
def after(build, technique):
    torch.manual_seed(0)
    return TECHNIQUES[technique](fastnas.recalibrate(with_random_statistics(build()), [IMAGES]).eval())


@pytest.mark.filterwarnings("ignore:modelopt data queue not filled")
@pytest.mark.parametrize(
    ("build", "first", "second"),
    [
        case
        for case in itertools.product((resnet20, torchvision), TECHNIQUES, TECHNIQUES)
        if case[:2] != (torchvision, "blocks")
    ],
)
def test_a_pair_survives_a_checkpoint_and_an_export(build, first, second, tmp_path, monkeypatch):
    monkeypatch.setattr(batchnorm, "CALIBRATION_BATCHES", 1)
    start = after(build, first)
    if cause := refusal(build, first, second):
        with pytest.raises(CourseError, match=cause):
            TECHNIQUES[second](start)
        return
    before = measure.predict(start, DATA.test)
    model = TECHNIQUES[second](start)
    logits = measure.predict(model, DATA.test)
    assert torch.equal(measure.predict(start, DATA.test), before) and logits.std(dim=0).max() > 1e-3

    save_checkpoint(model, tmp_path / "model", DATA)
    loaded = load_checkpoint(tmp_path / "model", factory=build).model
    assert same_weights(loaded, model) and repr(loaded) == repr(model)
    loaded.to(device_of(model))  # another device can tip a tie where activations are rounded
    torch.testing.assert_close(measure.predict(loaded, DATA.test), logits, atol=1e-4, rtol=1e-4)

    if {first, second} & {"fp4", "packed"}:
        with pytest.raises(CourseError, match="in nvfp4, and the course exports only floats and int8"):
            onnx_bytes(loaded)
        return
    tolerance = (0.1 if "int8" in (first, second) else 1e-3) * logits.abs().max()
    torch.testing.assert_close(OnnxModel(onnx_bytes(loaded))(IMAGES), logits, atol=tolerance, rtol=0)
