"""Two classifiers' correct answers on a test set, counted by class. `class_drops` estimates losses during a search."""

from collections.abc import Sequence
from dataclasses import dataclass

from scipy.stats import binomtest
from torch import Tensor

_SIGNIFICANCE_LEVEL = 0.05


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
        """Return the drop in this class's accuracy, in percentage points."""
        return 100 * (self.before - self.after) / max(1, self.images)

    def is_significant_loss(self, classes_tested: int) -> bool:
        """Return whether chance does not explain the loss, by McNemar's exact test with Bonferroni's correction."""
        became_right = self.after - self.before + self.became_wrong
        test = binomtest(self.became_wrong, self.became_wrong + became_right, alternative="greater")
        return bool(test.pvalue < _SIGNIFICANCE_LEVEL / classes_tested)

    def __str__(self) -> str:
        noun = "image" if self.images == 1 else "images"
        return (
            f"{self.name!r} fell from {self.before / self.images:.0%} to {self.after / self.images:.0%} "
            f"on its {self.images:,} test {noun}"
        )


def count_by_class(names: Sequence[str], labels: Tensor, before: Tensor, after: Tensor) -> list[ClassScore]:
    """Return each class's score. `before` and `after` hold the class that each model predicts for each image."""
    scores = []
    for label, name in enumerate(names):
        was_right = before[labels == label] == label
        is_right = after[labels == label] == label
        became_wrong = was_right & ~is_right
        scores.append(
            ClassScore(name, len(was_right), int(was_right.sum()), int(is_right.sum()), int(became_wrong.sum()))
        )
    return scores


def largest_class_loss(classes: Sequence[ClassScore]) -> str:
    """Return a sentence that names the class that lost most."""
    worst = max(classes, key=lambda score: (score.points_lost, score.images))
    return f"The largest loss of any class: {worst}." if worst.points_lost > 0 else "No class lost test accuracy."
