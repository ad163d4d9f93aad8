import pytest
import torch
from torch import nn

from course_utils.compression.low_rank import factor_layer
from shrinker.passes.factoring import Decomposition
from shrinker.passes.statistics import LayerStatistics


def decomposition_for(layer, inputs):
    """Return the decomposition that is whitened by `inputs`, with all outputs equally important."""
    rows = inputs.movedim(1, -1).flatten(0, -2)
    return Decomposition(layer, LayerStatistics(rows.T @ rows / len(rows), torch.ones(len(layer.weight))))


@pytest.mark.parametrize(
    ("layer", "rank"), [(nn.Conv2d(6, 8, 3, 2, 1), (8, 6)), (nn.Conv2d(6, 8, 1, 2), 6), (nn.Linear(6, 8), 6)]
)
def test_the_full_rank_gives_the_same_outputs(layer, rank):
    inputs = torch.randn(50, 6) if isinstance(layer, nn.Linear) else torch.randn(50, 6, 5, 5)
    factored = decomposition_for(layer, inputs).truncate(rank)
    torch.testing.assert_close(factored(inputs), layer(inputs), atol=1e-4, rtol=1e-4)


def test_the_predicted_error_is_the_one_on_the_outputs():
    layer = nn.Linear(12, 9)
    inputs = torch.randn(300, 12) @ torch.randn(12, 12)
    decomposition = decomposition_for(layer, inputs)
    actual = (decomposition.truncate(4)(inputs) - layer(inputs)).square().sum(dim=1).mean()
    assert decomposition.error(4) == pytest.approx(actual.item(), rel=1e-3)


def test_it_beats_plain_tucker_when_some_inputs_are_small():
    layer = nn.Conv2d(16, 16, 3)
    inputs = torch.randn(20, 16, 8, 8) * torch.logspace(0, -2, 16).view(-1, 1, 1)

    def error(factored):
        return (factored(inputs) - layer(inputs)).square().mean()

    whitened = decomposition_for(layer, inputs).truncate((12, 6))
    assert error(whitened) < error(factor_layer(layer, (12, 6))) / 2
