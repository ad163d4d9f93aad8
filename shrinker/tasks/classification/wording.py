"""How a report speaks of an image classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

from shrinker.core.sections import Section
from shrinker.core.tables import Table
from shrinker.core.words import counted
from shrinker.loading.images.splits import ImageData
from shrinker.tasks.base import Scores
from shrinker.tasks.classification.class_drops import CLASS_FACTOR
from shrinker.tasks.classification.try_page import INVITATION
from shrinker.tasks.drops import Drop

# What a candidate can be rejected for, besides its mean drop.
ONE_CLASS = "the loss in one class"
RARE_CLASSES = "the loss in the rare classes"
OUTPUTS = "the error of its outputs"

_WORTH_MENTIONING = 1.5  # the report says how many images would do only if that is so many times more


class ClassificationWording:
    """The `Wording` for accuracy, or without labels for agreement with the original."""

    metric_unit = "(%)"
    advice_after_test_failure = (
        "The file was chosen on the validation images, where it kept the limit. For a safer one, ask again with "
        "a lower --max-drop, or give more validation images that the original was not trained on."
    )

    def __init__(self, data: ImageData, has_labels: bool, views: int, notes: Sequence[str]) -> None:
        self.metric = "accuracy" if has_labels else "agreement"
        self.drop_range = (-100.0 if has_labels else 0.0, 100.0)
        self._data = data
        self._has_labels = has_labels
        self._views = views
        self._notes = notes

    def value_after(self, original_value: float, drop: float) -> float:
        return max(0, min(100, original_value - drop))

    def data(self) -> str:
        return f"{self._data}{'' if self._has_labels else ', without labels'}"

    def validation_data(self) -> str:
        return f"{len(self._data.validation):,} validation images"

    def score(self, scores: Scores) -> str:
        return f"{scores.value:.2f}% {'right' if self._has_labels else 'unchanged'}"

    def test_change(self, original: Scores, chosen: Scores) -> str:
        points = chosen.drop.points
        if self._has_labels:
            change = f"loses {points:.2f} points" if points > 0 else "loses no mean accuracy"
            overall = f"{change} on the test set ({original.value:.2f}% to {chosen.value:.2f}%)."
        else:
            overall = (
                f"changes {points:.2f}% of the answers on the test images. "
                f"The squared error of its outputs is {chosen.other_limits[OUTPUTS]:.2f}% of their variance."
            )
        return f"{overall} {self._worst_class(original, chosen)}"

    def test_failure(self, chosen: Scores, limit: float) -> str | None:
        points = chosen.drop.points
        output_error = chosen.other_limits.get(OUTPUTS, 0)
        if round(points, 6) > limit:
            if self._has_labels:
                return f"the test loss of {points:.2f} points is over the limit of {limit:g}"
            return f"{points:.2f}% changed test answers are over the limit of {limit:g}"
        if output_error > limit:
            return f"the outputs' test error, {output_error:.2f}% of their variance, is over the limit of {limit:g}"
        if chosen.other_limits[ONE_CLASS] > limit:
            return f"the test loss of one class is over its limit of {CLASS_FACTOR * limit:g} points"
        return None

    def validation_change(self, drop: Drop) -> str:
        views = f", each in {self._views} slightly shifted views," if self._views > 1 else ""
        if self._has_labels:
            return f"On {self.validation_data()}{views} the drop is {drop.points:.2f} points"
        return f"On {self.validation_data()}{views} {drop.points:.2f}% of the answers change"

    def confidence(self, drop: Drop, highest_drop: float, limit: float) -> str:
        if highest_drop <= limit:
            return f"All of it is within the limit of {limit:g}."
        doubt = f"These are too few images to be sure of the limit of {limit:g}"
        room = limit - max(0, drop.points)
        # The interval's width falls with the square root of the number of images.
        needed = drop.examples * ((highest_drop - drop.points) / room) ** 2 if room > 0 else 0
        if needed > _WORTH_MENTIONING * drop.examples:
            rounded = float(f"{needed:.1g}")  # to one digit
            return f"{doubt}: that would take about {rounded:,.0f}."
        return f"{doubt}."

    def doubt(self, original: Scores) -> str | None:
        return None  # a classifier near chance is refused before the search

    def notes(self, original: Scores) -> list[str]:
        return list(self._notes)

    def sections(self, report: Mapping[str, Any]) -> list[Section]:
        rows = [
            (row["class"], row["images"], f"{row['original']:.1f}%", f"{row['chosen']:.1f}%")
            for row in report["by_class"]
        ]
        caption = f"{self.metric.capitalize()} by class, on the test images"
        table = Table(caption, ("class", "images", "original", "chosen"), rows)
        return [
            Section(heading="The classes", tables=[table]),
            Section(heading="Using the file", code=report["usage"]),
            INVITATION,
        ]

    def _worst_class(self, original: Scores, chosen: Scores) -> str:
        """Return a sentence on the class with the largest drop."""
        label = max(chosen.by_class, key=lambda label: chosen.by_class[label].drop.points)
        value, drop = chosen.by_class[label]
        if drop.points <= 0:
            return "No class lost anything."
        return (
            f"The class that lost most is {self._data.classes[label]!r}: from {original.by_class[label].value:.0f}% to "
            f"{value:.0f}%, on {counted(drop.examples, 'test image')}."
        )
