"""Image classification, as a task of the search."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shrinker import tuning
from shrinker.core.modules import channels_last, evaluating
from shrinker.core.tensor_files import read_tensors, write_tensors
from shrinker.folders.file_names import MODEL, ORIGINAL, TRY_PAGE
from shrinker.loading.images.class_balance import representative_sample
from shrinker.loading.images.image_files import Framing
from shrinker.loading.images.splits import ImageData, Split
from shrinker.runtimes.base import NetworkSession, Signature
from shrinker.tasks.base import VALIDATION, Candidate, ClassScore, Scores
from shrinker.tasks.classification import class_drops
from shrinker.tasks.classification.student import (
    ClassifierStudent,
    kl_divergence,
    logits_with_features,
    output_variances,
    pooled,
)
from shrinker.tasks.classification.try_page import try_page_html
from shrinker.tasks.classification.usage import usage_lines
from shrinker.tasks.classification.views import TrainingViews, count_scoring_views, draw_views, scoring_view
from shrinker.tasks.classification.wording import ONE_CLASS, OUTPUTS, RARE_CLASSES, ClassificationWording
from shrinker.tasks.drops import Drop

File = Candidate[NetworkSession]

_IMAGES_IN_FLOAT = 128  # at a time, since floats take four times the memory
_TEACHER_BATCH = 4
_INFINITE_ERROR = 1e6  # stands for NaN and infinity


class ClassificationTask:
    """The `TrainableTask` of an image classifier. `tasks/base.py` says what each method does.

    Without labels, the original's predictions take their place. `notes` are for the user, about the original.
    """

    def __init__(
        self, data: ImageData, has_labels: bool, framing: Framing, flip: bool, batch: int, notes: Sequence[str] = ()
    ) -> None:
        self.data = data
        self.dataset = data.name
        self.signature = Signature(data.image_shape, data.classes)
        self.has_labels = has_labels
        self.views = 1
        self._whole_data = data
        self._framing = framing
        self._flip = flip
        self._batch = batch
        self._notes = notes
        # Taken from all the data, because a slow network is scored on the first validation images only.
        self._rare_splits = class_drops.rare_splits(data) if has_labels else {}

    @property
    def wording(self) -> ClassificationWording:
        notes = list(self._notes)
        if self.validation_size + self.test_size < len(self._whole_data.validation) + len(self._whole_data.test):
            notes.append("There was not time to score all the validation and test images, so the first were used.")
        return ClassificationWording(self.data, self.has_labels, self.views, notes)

    @property
    def training_size(self) -> int:
        return len(self.data.train)

    @property
    def validation_size(self) -> int:
        return len(self.data.validation)

    @property
    def test_size(self) -> int:
        return len(self.data.test)

    def limit_scoring(
        self, original: File, example_seconds: float, seconds: float, sizes: dict[str, int], may_grow: bool
    ) -> None:
        """Choose the numbers of scored images and views. If time is short, the validation images come first."""
        if may_grow or not sizes:
            affordable = int(tuning.IMAGE_SCORING_BUDGET_FRACTION * seconds / example_seconds)
            validation = max(tuning.FEWEST_SCORED_IMAGES, int(tuning.VALIDATION_FRACTION * affordable))
            validation = min(len(self._whole_data.validation), validation)
            test = min(len(self._whole_data.test), max(tuning.FEWEST_SCORED_IMAGES, affordable - validation))
            affordable_views = min(int(tuning.VIEWS_FRACTION * affordable), affordable - test)
            views = count_scoring_views(validation, affordable_views)
            for name, size in {"validation": validation, "test": test, "views": views}.items():
                sizes[name] = max(size, sizes.get(name, 0))
        self.data = self._whole_data.subset(None, sizes["validation"], sizes["test"])
        self.views = sizes["views"]

    def evaluate(self, candidate: File, original: File, split: str) -> Scores:
        """Score the candidate's accuracy, and work out its conditions on single classes and on its outputs."""
        reference = self._logits(original, split)
        logits = self._logits(candidate, split)
        before = reference.argmax(dim=-1)
        after = logits.argmax(dim=-1)
        labels = self._split(split).labels[None] if self.has_labels else before
        drops = class_drops.drops_by_class(before, after, labels)
        limits = {ONE_CLASS: class_drops.largest_certain_drop(drops) / class_drops.CLASS_FACTOR}
        if not self.has_labels:
            # Nothing shows that these outputs are classes. If they are quantities, the largest of them means nothing.
            limits[OUTPUTS] = _output_error(logits, reference, self._logits(original, VALIDATION))
        if self._rare_splits and split == VALIDATION:
            usual_drop = class_drops.probability_drop(reference, logits, labels[0])
            limits[RARE_CLASSES] = self._rare_drop(candidate, original, usual_drop) / class_drops.CLASS_FACTOR
        is_right = after[0] == labels[0]
        by_class = {label: ClassScore(_percent(is_right[labels[0] == label]), drop) for label, drop in drops.items()}
        divergence = float(kl_divergence(logits, reference))
        return Scores(_percent(is_right), Drop.between(before, after, labels), divergence, limits, by_class)

    def report_fields(self, original: File, chosen: File, test_scores: tuple[Scores, Scores]) -> dict[str, Any]:
        """Return the accuracy by class, the amounts of data, and the lines that use the file."""
        before, after = test_scores
        by_class = [
            {
                "class": self.data.classes[label],
                "images": score.drop.examples,
                "original": score.value,
                "chosen": after.by_class[label].value,
            }
            for label, score in before.by_class.items()
        ]
        return {
            "by_class": by_class,
            "validation_images": self.validation_size,
            "validation_views": self.views,
            "test_images": self.test_size,
            "image_shape": list(self.data.image_shape),
            "classes": list(self.data.classes),
            "usage": usage_lines(self.data.image_shape, self._framing),
        }

    def extra_files(self) -> dict[str, bytes]:
        """Return the page on which the user can try both files in a browser."""
        files = {"Original": ORIGINAL, "Compressed": MODEL}
        return {TRY_PAGE: try_page_html(files, self.data.classes, self.data.image_shape, self._framing).encode()}

    def sample(self, count: int) -> Tensor:
        return representative_sample(self.data.train, count)

    def validation_sample(self, count: int) -> Tensor:
        return self.data.validation.images[:count] / 255

    def validation_outputs(self, candidate: File, count: int) -> Tensor:
        return self._logits_of_view(candidate, VALIDATION, view=0)[:count]

    @staticmethod
    def distance(outputs: Tensor, reference: Tensor) -> Tensor:
        return kl_divergence(outputs, reference, tuning.TEMPERATURE)

    def targets_of(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return logits_with_features(model, inputs)

    def targets_of_file(self, session: NetworkSession, inputs: Tensor) -> Tensor:
        outputs = session.run(inputs.split(_TEACHER_BATCH))
        logits = outputs[0]
        return torch.cat([logits, pooled(outputs[-1], logits)], dim=1)

    def with_more_examples(
        self, examples: TrainingViews | None, targets_of: Callable[[Tensor], Tensor], numbers: Sequence[int], seed: int
    ) -> TrainingViews:
        views = draw_views(self.data.train, self.has_labels, self._flip, targets_of, numbers, seed)
        return examples.followed_by(views) if examples else views

    def student(self, model: nn.Module, examples: TrainingViews) -> ClassifierStudent:
        with evaluating(model):
            classes = model(channels_last(self.sample(1), model)).shape[1]
        return ClassifierStudent(model, examples, classes)

    def _split(self, name: str) -> Split:
        return self._rare_splits[name] if name in self._rare_splits else getattr(self.data, name)

    def _rare_drop(self, candidate: File, original: File, usual_drop: float) -> float:
        """Return the rare classes' drop, on the split where it is largest."""
        drops = []
        for name, split in self._rare_splits.items():
            reference = self._logits(original, name)
            logits = self._logits(candidate, name)
            drops.append(class_drops.rare_drop(reference, logits, split.labels, usual_drop))
        return max(drops)

    def _logits(self, candidate: File, split: str) -> Tensor:
        """Return the logits as views x images x classes. The test images have one view."""
        views = self.views if split == VALIDATION else 1
        if split in self._rare_splits:
            views = count_scoring_views(len(self._rare_splits[split]), tuning.RARE_CLASS_VIEWS)
        return torch.stack([self._logits_of_view(candidate, split, view) for view in range(views)])

    def _logits_of_view(self, candidate: File, split: str, view: int) -> Tensor:
        """Return the logits, and keep them in a file. A call with a shorter budget may have kept only the first."""
        images = self._split(split).images
        batch = self._batch if candidate.depends_on_batch else tuning.SCORING_BATCH
        path = candidate.folder / f"{candidate.number}.{split}{view}.batch{batch}.logits"
        logits = read_tensors(path, "logits", 1)[0]["logits"] if path.exists() else torch.zeros(0)
        if len(logits) < len(images):
            parts = [logits]
            with candidate.open() as session:
                for part in images[len(logits) :].split(batch * max(1, _IMAGES_IN_FLOAT // batch)):
                    inputs = scoring_view(part, view) / 255
                    parts.append(session.run(inputs.split(batch))[0])
            logits = torch.cat(parts)
            write_tensors(path, {"logits": logits}, "logits", 1, {})
        return logits[: len(images)]


def _percent(is_right: Tensor) -> float:
    return 100 * int(is_right.sum()) / len(is_right)


def _output_error(outputs: Tensor, reference: Tensor, validation_reference: Tensor) -> float:
    """Return the outputs' squared difference from the original's, in percent of their variance over the images."""
    squared_errors = (outputs - reference).flatten(0, 1).square().mean(dim=0)
    variances = output_variances(validation_reference.flatten(0, 1))
    relative_error = (squared_errors / variances).mean()
    return 100 * float(relative_error.nan_to_num(_INFINITE_ERROR, _INFINITE_ERROR))
