"""What `run` lost in accuracy, overall and by class. The mean can hold while a rare class collapses."""

from collections.abc import Sequence
from dataclasses import dataclass

from scipy.stats import binomtest
from torch import Tensor, nn

from course_utils.data import ImageData
from course_utils.lesson.scoreboard import Scoreboard
from course_utils.measure import predict

_HEAVY_POINTS, _HEAVY_CLASS_POINTS = 2, 10
_ADVICE = "To set a limit on the loss, use `shrink --max-drop 1` on this run's baseline.safetensors."


@dataclass(frozen=True)
class ClassScore:
    """Counts of one class's test images: all, those right `before` and `after`, and those that `became_wrong`."""

    name: str
    images: int
    before: int
    after: int
    became_wrong: int

    @property
    def points_lost(self) -> float:
        return 100 * (self.before - self.after) / max(1, self.images)

    def __str__(self) -> str:
        return (
            f"{self.name!r} fell from {self.before / self.images:.0%} to {self.after / self.images:.0%} "
            f"on its {self.images:,} test image{'s' * (self.images > 1)}"
        )


def class_scores(baseline: nn.Module, result: nn.Module, data: ImageData) -> list[ClassScore]:
    """Compare two models on each class's test images, in the order of the logits."""
    labels = data.test.labels
    before, after = (predict(model, data.test).argmax(dim=1) == labels for model in (baseline, result))

    def by_class(chosen: Tensor) -> list[int]:
        return chosen.bincount(minlength=len(data.classes)).tolist()

    counts = map(by_class, (labels, labels[before], labels[after], labels[before & ~after]))
    return [ClassScore(*row) for row in zip(data.classes, *counts, strict=True)]


def largest_class_loss(classes: Sequence[ClassScore]) -> str:
    """Return a sentence that names the class that lost most."""
    worst = max(classes, key=lambda score: (score.points_lost, score.images))
    return f"The largest loss of any class: {worst}." if worst.points_lost > 0 else "No class lost test accuracy."


def heavy_loss(board: Scoreboard) -> list[str]:
    """Return a warning if the last stage is much worse than the first."""
    lost = round(board.scores[0].test_accuracy - board.scores[-1].test_accuracy, 2)
    warning = (
        f"WARNING: the result lost {lost:.2f} points of test accuracy. `run` follows a fixed recipe, whatever that "
        f"costs. {_ADVICE}"
    )
    return [warning] if lost > _HEAVY_POINTS else []


def heavy_class_loss(classes: Sequence[ClassScore]) -> list[str]:
    """Return a warning if a class lost much, and luck does not explain it."""
    tested = [score for score in classes if score.images]

    def is_beyond_noise(score: ClassScore) -> bool:
        # McNemar's exact test, at 95% for all classes at once.
        became_right = score.after - score.before + score.became_wrong
        test = binomtest(score.became_wrong, score.became_wrong + became_right, alternative="greater")
        return bool(test.pvalue < 0.05 / len(tested))

    heavy = [score for score in tested if score.points_lost >= _HEAVY_CLASS_POINTS and is_beyond_noise(score)]
    if not heavy:
        return []
    worst = max(heavy, key=lambda score: score.points_lost)
    others = f" It is the worst of {len(heavy)} classes with such a loss." if len(heavy) > 1 else ""
    return [f"WARNING: the class {worst}.{others} `shrink` limits the loss of each class, and `run` does not."]
