from torch import nn

from course_utils.run.pruning_plan import pruning_plan
from shrinker.loading.classifiers.starting_point import StartingPoint


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1)

    def forward(self, x):
        return self.conv(x) if x.shape[-1] > 8 else x


def test_many_layers_that_cannot_be_traced_make_a_short_note(shapes):
    model = nn.Sequential(*(Branching() for _ in range(8)), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10))
    note = pruning_plan(StartingPoint(shapes, model, "it", True), "74%", None, False).notes[0]
    assert "trace 5 (Branching), 6 (Branching), 7 (Branching) and 5 more, so" in note
