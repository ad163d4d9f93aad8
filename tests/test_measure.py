import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import SwinTransformer

from course_utils import measure
from course_utils.data import Split
from course_utils.models import ResNet


def test_resnet20s_costs():
    model = ResNet(seed=0)
    assert measure.count_flops(model) == 81_102_080
    assert measure.count_nonzero_weights(model) == 268_336
    model.conv1.weight.data[0] = 0
    assert measure.count_nonzero_weights(model) == 268_336 - 27


@given(st.sampled_from([1, 3]), st.integers(1, 4), st.integers(1, 5), st.integers(1, 3))
def test_flops_agree_with_pytorchs_counter(groups, filters, kernel, stride):
    model = nn.Sequential(
        nn.Conv2d(3, groups * filters, kernel, stride, groups=groups), nn.Flatten(2), nn.LazyLinear(3)
    )
    model(torch.zeros(1, 3, 32, 32))
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, 32, 32))
    assert measure.count_flops(model) == counter.get_total_flops()


class Attending(nn.Module):
    def __init__(self, **sizes):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True, **sizes)

    def forward(self, images):
        rows = images.flatten(1, 2)  # 96 tokens of width 32
        return self.attention(rows[:, :5], rows[..., : self.attention.kdim], rows[..., : self.attention.vdim])[0]


class Functional(nn.Linear):
    def forward(self, images):
        return nn.functional.linear(images, weight=self.weight)


@pytest.mark.parametrize(
    ("model", "macs"),
    [
        (nn.ConvTranspose2d(3, 6, 4, stride=2), 3 * 32 * 32 * 6 * 16),
        (nn.ConvTranspose2d(3, 6, 4, groups=3), 3 * 32 * 32 * 2 * 16),
        (nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 5, 7)), 1018 * 5 * 3 * 7),
        (Attending(), 2 * (5 + 96) * 32 * 32),
        (Attending(kdim=8, vdim=16), 2 * 5 * 32 * 32 + 96 * (8 + 16) * 32),
        (nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)), 96 * 32 * 256),
        (Functional(32, 3), 96 * 32 * 3),
    ],
)
def test_every_product_with_weights_counts(model, macs):
    assert measure.count_flops(model) == 2 * macs
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    assert measure.count_nonzero_weights(model) == sum(int(weight.count_nonzero()) for weight in matrices)


def test_weights_that_a_layer_uses_without_calling_their_owner_count():
    swin = SwinTransformer([4, 4], 8, [2], [2], [4, 4], num_classes=10)
    assert measure.count_flops(swin) == 2 * (64 * 48 * 8 + 2 * 64 * 12 * 8 * 8 + 8 * 10)


@given(st.integers(0, 200), st.integers(0, 200))
def test_the_interval_is_wilsons(right, wrong):
    images = max(1, right + wrong)
    expected = binomtest(right, images).proportion_ci(method="wilson")
    assert measure.accuracy_interval(100 * right / images, images) == pytest.approx(
        [100 * x for x in expected], abs=0.01
    )


def test_accuracy_counts_a_last_short_batch():
    images = torch.eye(3, dtype=torch.uint8)[torch.zeros(125, dtype=torch.long)].view(125, 3, 1, 1)
    labels = (torch.arange(125) < 100).long()
    assert measure.accuracy(nn.Flatten(), Split(images, labels)) == 20


def test_measuring_changes_nothing(shapes, small_resnet):
    small_resnet.train().bn1.eval()
    threads = torch.get_num_threads()
    measure.accuracy(small_resnet, shapes.test)
    measure.count_flops(small_resnet)
    measure.latencies({"model": small_resnet}, repeats=2)
    assert small_resnet.training and not small_resnet.bn1.training
    assert small_resnet.layer1[0].bn1.num_batches_tracked == 0 and torch.get_num_threads() == threads


def test_timing_interleaves_and_drops_the_warm_up(monkeypatch):
    order, clock = [], [0.0]
    costs = iter([9, 9, 9, 9, 9, 9, 1, 10, 2, 10, 3, 10])

    def call(name):
        order.append(name)
        clock[0] += next(costs)

    monkeypatch.setattr(measure.time, "perf_counter", lambda: clock[0])
    times = measure.time_calls({"a": lambda: call("a"), "b": lambda: call("b")}, repeats=3)
    assert order == ["a", "b"] * 6
    assert times == {"a": measure.Latency(2000, 1500, 2500), "b": measure.Latency(10_000, 10_000, 10_000)}
