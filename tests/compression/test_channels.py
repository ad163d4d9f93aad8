import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision import models

from course_utils import CourseError, load_checkpoint, measure, save_checkpoint
from course_utils.compression import criteria
from course_utils.compression.channels import per_channel, remove_channels
from course_utils.compression.fastnas import recalibrate
from course_utils.compression.sparsity import apply_masks, select
from course_utils.models import ResNet, VisionTransformer, plain_cnn
from shrinker.layers.channel_groups import channel_groups
from tests.helpers import same_weights, with_random_statistics


def halved(model):
    return select(per_channel(model, criteria.random(model)), 0.5, scope="local")


@pytest.mark.parametrize(
    "build", [ResNet, VisionTransformer, plain_cnn, models.efficientnet_b0, models.mobilenet_v2, models.resnet18]
)
def test_cutting_channels_out_changes_nothing_that_masking_did_not(build):
    images = torch.rand(8, 3, 32, 32)
    model = recalibrate(with_random_statistics(build()), [images]).double().eval()  # or a deep one's signal dies out
    masks = halved(model)
    narrow, masked = remove_channels(model, masks), apply_masks(model, masks)
    torch.testing.assert_close(narrow(images.double()), masked(images.double()))
    assert not torch.allclose(masked(images.double()), model(images.double()))
    assert measure.count_parameters(narrow) < 0.9 * measure.count_parameters(model)
    assert measure.count_nonzero_weights(narrow) == measure.count_nonzero_weights(masked)


@pytest.mark.parametrize(
    ("build", "key", "widths"),
    [(ResNet, "inner_widths", [8] * 3 + [16] * 3 + [32] * 3), (VisionTransformer, "hidden_widths", [64] * 4)],
)
def test_only_inner_channels_go_and_the_result_can_be_saved(build, key, widths, shapes, tmp_path):
    model = build()
    narrow = remove_channels(model, halved(model))
    assert narrow.architecture() == model.architecture() | {key: widths}
    save_checkpoint(narrow, tmp_path / "narrow", shapes)
    assert same_weights(load_checkpoint(tmp_path / "narrow").model, narrow)


def test_a_channels_score_is_the_mean_over_its_row_and_its_column():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
    scores = {"0": torch.tensor([[1.0, 2], [3, 4]]), "2": torch.tensor([[6.0, 8]])}
    assert {name: values.tolist() for name, values in per_channel(model, scores).items()} == {"0": [3, 5]}


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_networks_without_free_channels_are_explained(small_resnet):
    with pytest.raises(CourseError, match="cannot trace this Branching"):
        channel_groups(Branching())
    with pytest.raises(CourseError, match="no channel that can be removed"):
        channel_groups(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(3600, 10)))
    with pytest.raises(CourseError, match="does not select channels"):
        remove_channels(small_resnet, select(criteria.magnitude(small_resnet), 0.5))


class Activated(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.activation, self.second = nn.Conv2d(3, 8, 3), activation, nn.Conv2d(8, 2, 3)

    def forward(self, x):
        return self.second(self.activation(self.first(x)))


LAYERS = "LeakyReLU Tanh ELU CELU SELU Mish Softplus Softsign Hardtanh LogSigmoid RReLU Tanhshrink PReLU Dropout2d"


@pytest.mark.parametrize(
    "activation",
    [
        *(getattr(nn, name)() for name in LAYERS.split()),
        *(nn.PReLU(8), nn.Threshold(0.1, 2), nn.AdaptiveMaxPool2d(4)),
        *(F.leaky_relu, F.tanh, F.elu, F.hardswish, torch.tanh, torch.sigmoid, torch.relu_),
        lambda x: x.relu().tanh(),
    ],
)
def test_channels_are_followed_through_any_activation(activation):
    model, images = Activated(activation).eval(), torch.rand(2, 3, 8, 8)
    narrow = remove_channels(model, masks := halved(model))
    assert narrow.first.out_channels == 4
    torch.testing.assert_close(narrow(images), apply_masks(model, masks)(images))


@pytest.mark.parametrize("mixing", [nn.Softmax(dim=1), nn.LocalResponseNorm(3), nn.ChannelShuffle(2)])
def test_channels_that_are_mixed_stay(mixing):
    with pytest.raises(CourseError, match="no channel that can be removed"):
        channel_groups(Activated(mixing))
