import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from course_utils import CourseError
from course_utils.compression import criteria
from tests.helpers import same_weights, with_random_statistics


@pytest.fixture
def tiny():
    layers = [nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 2, 2), nn.ReLU()]
    return with_random_statistics(nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 4))).eval()


@pytest.fixture
def batch():
    return torch.randn(12, 2, 4, 4), torch.randint(4, (12,))


def loss_of(model, name, batch):
    return lambda weight: F.cross_entropy(
        torch.func.functional_call(model, {f"{name}.weight": weight}, batch[0]), batch[1]
    )


def test_the_hessians_diagonal_is_autograds_in_every_layer(tiny, batch):
    exact = criteria.hessian_diagonal(tiny, [batch], exact=True)
    estimate, saliency = criteria.hessian_diagonal(tiny, [batch] * 60), criteria.obd(tiny, [batch] * 60)
    assert list(exact) == ["0", "3", "6"]
    for name, diagonal in exact.items():
        weight = tiny.get_submodule(name).weight
        hessian = torch.autograd.functional.hessian(loss_of(tiny, name, batch), weight)
        torch.testing.assert_close(diagonal.flatten(), hessian.view(weight.numel(), -1).diagonal())
        assert (estimate[name] - diagonal).norm() < 0.15 * diagonal.norm()
        assert (saliency[name] - diagonal * weight**2 / 2).norm() < 0.15 * saliency[name].norm()


@pytest.mark.parametrize(("criterion", "training"), [(criteria.taylor, False), (criteria.snip, True)])
def test_first_order_scores_average_each_batchs_size(tiny, batch, criterion, training):
    halves = list(zip(*(tensor.chunk(2) for tensor in batch), strict=True))
    with torch.no_grad():  # a caller's no_grad must not matter
        scores = criterion(tiny, halves)
    weight = tiny.train(training)[0].weight
    sizes = [(torch.autograd.functional.jacobian(loss_of(tiny, "0", half), weight) * weight).abs() for half in halves]
    torch.testing.assert_close(scores["0"], (sizes[0] + sizes[1]) / 2)


def test_a_silent_channel_scores_zero_and_an_unread_one_fools_only_activation(tiny, batch):
    tiny[1].bias.data[:] = torch.tensor([-100.0, 5, 5])
    tiny[3].weight.data[:, 1] = 0
    tiny[3].bias.data[:] = 10
    assert (criteria.activation(tiny, [batch])["0"] > 0).tolist() == [False, True, True]
    assert (criteria.ablation(tiny, [batch])["0"] > 0).tolist() == [False, False, True]


@pytest.mark.parametrize("name", ["taylor", "snip", "obd", "activation", "ablation"])
def test_scoring_changes_nothing_and_needs_data(tiny, batch, name):
    before = copy.deepcopy(tiny.train().requires_grad_(False))
    assert getattr(criteria, name)(tiny, iter([batch]))["0"].any()
    assert same_weights(tiny, before) and tiny.training and not tiny[0].weight.requires_grad
    with pytest.raises(CourseError, match="needs data"):
        getattr(criteria, name)(tiny, [])
