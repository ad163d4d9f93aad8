"""Warnings of what `run` lost in accuracy, overall and by class. The mean can hold while a rare class collapses."""

from collections.abc import Sequence

from torch import nn

from course_utils.data import ImageData
from course_utils.lesson.scoreboard import Scoreboard
from course_utils.measure import predict
from shrinker.tasks.classification.class_scores import ClassScore, count_by_class

_HEAVY_POINTS = 2
_HEAVY_CLASS_POINTS = 10


def class_scores(baseline: nn.Module, result: nn.Module, data: ImageData) -> list[ClassScore]:
    """Compare two models on each class's test images, in the order of the logits."""
    before = predict(baseline, data.test).argmax(dim=1)
    after = predict(result, data.test).argmax(dim=1)
    return count_by_class(data.classes, data.test.labels, before, after)


def heavy_loss(board: Scoreboard) -> list[str]:
    """Return a warning if the last stage is much worse than the first."""
    lost = round(board.scores[0].test_accuracy - board.scores[-1].test_accuracy, 2)
    warning = (
        f"WARNING: the result lost {lost:.2f} points of test accuracy. `run` follows a fixed recipe, whatever that "
        "costs. To set a limit on the loss, use `shrink --max-drop 1` on this run's baseline.safetensors."
    )
    return [warning] if lost > _HEAVY_POINTS else []


def heavy_class_loss(classes: Sequence[ClassScore]) -> list[str]:
    """Return a warning if a class lost much, and chance does not explain it."""
    tested = [score for score in classes if score.images]
    large = [score for score in tested if score.points_lost >= _HEAVY_CLASS_POINTS]
    heavy = [score for score in large if score.is_significant_loss(len(tested))]
    if not heavy:
        return []
    worst = max(heavy, key=lambda score: score.points_lost)
    others = f" It is the worst of {len(heavy)} classes with such a loss." if len(heavy) > 1 else ""
    return [f"WARNING: the class {worst}.{others} `shrink` limits the loss of each class, and `run` does not."]
