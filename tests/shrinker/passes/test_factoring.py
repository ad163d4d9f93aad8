import pytest
import torch
from torch import nn

from course_utils.compression.low_rank import factor_layer
from shrinker.passes.factoring import Decomposition
from shrinker.passes.statistics import Statistics


def with_inputs(layer, inputs):
    rows = inputs.movedim(1, -1).flatten(0, -2)
    return Decomposition(layer, Statistics(rows.T @ rows / len(rows), torch.ones(len(layer.weight))))


@pytest.mark.parametrize(
    ("layer", "rank"), [(nn.Conv2d(6, 8, 3, 2, 1), (8, 6)), (nn.Conv2d(6, 8, 1, 2), 6), (nn.Linear(6, 8), 6)]
)
def test_the_full_rank_gives_the_same_outputs(layer, rank):
    inputs = torch.randn(50, 6, *[5, 5][: layer.weight.ndim - 2])
    torch.testing.assert_close(with_inputs(layer, inputs).at(rank)(inputs), layer(inputs), atol=1e-4, rtol=1e-4)


def test_the_error_that_it_predicts_is_the_one_on_the_outputs():
    layer, inputs = nn.Linear(12, 9), torch.randn(300, 12) @ torch.randn(12, 12)
    decomposition = with_inputs(layer, inputs)
    actual = (decomposition.at(4)(inputs) - layer(inputs)).square().sum(dim=1).mean()
    assert decomposition.error(4) == pytest.approx(actual.item(), rel=1e-3)


def test_it_beats_plain_tucker_when_some_inputs_are_quiet():
    layer, inputs = nn.Conv2d(16, 16, 3), torch.randn(20, 16, 8, 8) * torch.logspace(0, -2, 16).view(-1, 1, 1)
    rivals = with_inputs(layer, inputs).at((12, 6)), factor_layer(layer, (12, 6))
    ours, plain = ((each(inputs) - layer(inputs)).square().mean() for each in rivals)
    assert ours < plain / 2
