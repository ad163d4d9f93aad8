import pytest
import torch
from torch import nn

from course_utils.data import ImageData, Split
from course_utils.run.losses import class_scores, heavy_class_loss
from shrinker.tasks.classification.class_scores import ClassScore, largest_class_loss

COMMON = [ClassScore(name, 1000, 900, 899, 20) for name in "abc"]


def test_each_class_is_counted_also_one_without_test_images():
    class Reader(nn.Module):
        """Answers with the number in one colour channel."""

        def __init__(self, channel):
            super().__init__()
            self.channel = channel

        def forward(self, images):
            return torch.eye(3)[(255 * images[:, self.channel, 0, 0]).round().long()]

    rows = torch.tensor([[0, 0, 0], [1, 0, 0], [1, 0, 1], [1, 2, 1], [0, 1, 1]])  # baseline, result, label
    split = Split(rows.byte().view(5, 3, 1, 1), rows[:, 2])
    scores = class_scores(Reader(0), Reader(1), ImageData("it", ("a", "b", "c"), split, split, split))
    assert scores == [ClassScore("a", 2, 1, 2, 0), ClassScore("b", 3, 2, 1, 2), ClassScore("c", 0, 0, 0, 0)]
    assert "'b' fell from 67% to 33%" in largest_class_loss(scores)


@pytest.mark.parametrize(
    ("score", "is_warned_of"),
    [
        (ClassScore("rare", 30, 28, 20, 8), True),
        (ClassScore("rare", 3, 3, 2, 1), False),  # large, but it may be luck
        (ClassScore("rare", 1000, 900, 870, 30), False),  # certain, but small
    ],
)
def test_a_class_is_always_named_and_warned_of_if_its_loss_is_large_and_certain(score, is_warned_of):
    assert "'rare' fell" in largest_class_loss([*COMMON, score])
    assert ["'rare' fell from 93% to 67%" in line for line in heavy_class_loss([*COMMON, score])] == [
        True
    ] * is_warned_of
