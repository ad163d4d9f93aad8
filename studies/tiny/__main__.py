"""The command line, and each product's recipe."""

import argparse
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from course_utils import OnnxModel, Recipe, load_checkpoint, load_results, measure, save_checkpoint, train
from course_utils.compression.distillation import distillation_loss
from course_utils.compression.quantization import fold_batchnorm, to_int8
from course_utils.data import ImageData, load_data
from course_utils.profiles import PROFILES
from course_utils.storage.checkpoints import REFERENCE_FOLDER, SUFFIX
from course_utils.storage.export import onnx_bytes
from course_utils.storage.results import RESULTS_FOLDER
from course_utils.training import Loss, TrainingResult
from shrinker.core import progress_bar, user_path
from shrinker.core.allocator import keep_freed_memory
from shrinker.core.devices import default_device, half_precision
from shrinker.core.tensor_files import read_tensors, write_tensors
from shrinker.loading.images.splits import Split
from studies import tiny
from studies.common import Row, fill_in, image_options, provenance, work_folder
from studies.tiny.shapes import SHAPES, cut
from studies.tiny.teacher import Ensemble, wide_network
from studies.tiny.views import labelled_views

# An epoch here is as many views as there are training images. A mirrored view keeps its logits.
_ON_VIEWS = Recipe(epochs=1, learning_rate=0.05, weight_decay=1e-4, warmup=0.02, linear_decay=True, shift=0)
TEACHING = replace(_ON_VIEWS, epochs=24, batch_size=512, muon_rate=0.04, momentum=0.85, check_every=2)
RACING = replace(_ON_VIEWS, epochs=8, muon_rate=0.015, check_every=8)
DISTILLING = replace(_ON_VIEWS, epochs=150, batch_size=256, muon_rate=0.012, check_every=5)
# The first round's loss falls fastest at its very end, so the second stays at such rates for longer.
REFINING = replace(DISTILLING, epochs=180, muon_rate=0.004, learning_rate=0.02, weight_decay=2e-5, check_every=10)
INT8_TUNING = replace(PROFILES["full"].int8_tuning, epochs=1, shift=0)
TEMPERATURE = 2
MOST_BYTES = 110 * 1024
LEAST_SPEED_UP = 1.25  # over `compact`, at batch 64


@dataclass(frozen=True)
class Workshop:
    """The data, the teacher's logits and the folders that both products share."""

    data: ImageData
    copies: int
    effort: float
    checkpoints: Path
    rows: Path

    @cached_property
    def baseline(self) -> Any:
        return load_checkpoint("baseline", self.data.name).model

    @cached_property
    def compact(self) -> OnnxModel:
        return OnnxModel(onnx_bytes(load_checkpoint("compact", self.data.name).model))

    @cached_property
    def views(self) -> Split:
        """The augmented training images, with the teacher's logits in place of labels."""
        views = labelled_views(self.data, self.copies)
        path = self.work_file("logits")
        if not path.exists():
            wide = self.train("teacher", wide_network(self.data), views, TEACHING, _on_labels).model
            teacher = Ensemble([wide, fold_batchnorm(self.baseline)]).eval()
            figures = {"wide": self.figures(wide), "teacher": self.figures(teacher)}
            write_tensors(path, {"logits": _logits(teacher, views)}, "logits", 1, figures)
        return replace(views, labels=read_tensors(path, "logits", 1)[0]["logits"])

    def work_file(self, name: str) -> Path:
        return work_folder() / f"{self.data.name}-tiny-{self.copies}-{self.effort:g}" / name

    def train(self, name: str, model: nn.Module, views: Split, recipe: Recipe, loss: Loss) -> TrainingResult:
        """Train on the views, resumably. The recipe's epochs are counted in training sets, not in all the views."""
        scale = self.effort / self.copies
        recipe = replace(recipe, epochs=scale * recipe.epochs, check_every=scale * recipe.check_every)
        data = replace(self.data, train=views)
        return train(model, data, recipe, loss=loss, resume_file=self.work_file(f"{name}.state"), label=name)

    def student(self, name: str, shape: str, recipe: Recipe) -> TrainingResult:
        """Cut `baseline` to a shape, and distil it.

        BatchNorm keeps the statistics of the views, because those of the real images cost it accuracy.
        """
        return self.train(name, cut(self.baseline, SHAPES[shape]), self.views, recipe, _on_logits)

    def figures(self, model: nn.Module) -> Row:
        """Return a model's validation scores and its size."""
        validation = self.data.validation
        logits = measure.predict(model, validation)
        return {
            "validation_accuracy": validation.score([logits]),
            "validation_loss": F.cross_entropy(logits, validation.labels).item(),
            "parameters": measure.count_parameters(model),
            "flops": measure.count_flops(model),
        }


def race(shop: Workshop) -> None:
    """Distil every shape briefly, and write its row."""
    fill_in(shop.rows, ({"dataset": shop.data.name, "shape": shape} for shape in SHAPES), partial(_racer, shop))


def _racer(shop: Workshop, settings: Row) -> Row:
    result = shop.student(settings["shape"], settings["shape"], RACING)
    content = onnx_bytes(to_int8(result.model, shop.data.train.batches(32)), shop.data.classes)
    files = {"racer": OnnxModel(content), "compact": shop.compact}
    rounds = (measure.latencies(files, batch_size=64, repeats=15) for _ in range(3))
    return {
        "images_seen": result.images_seen,
        "seconds": result.seconds,
        "bytes": len(content),
        "speed_up": median(times["compact"].median / times["racer"].median for times in rounds),
        **shop.figures(result.model),
    }


def winner(rows: list[Row]) -> str:
    """Return the best shape: by size, then speed, then the loss, which is less noisy than the accuracy."""
    best = min(rows, key=lambda r: (r["bytes"] > MOST_BYTES, r["speed_up"] < LEAST_SPEED_UP, r["validation_loss"]))
    return str(best["settings"]["shape"])


def checkpoint(shop: Workshop) -> None:
    """Distil the best shape in full, tune it in int8, and save it."""
    data = shop.data
    shape = winner([row for row in load_results(shop.rows) if row["settings"]["dataset"] == data.name])
    distilled = shop.student("tiny", shape, DISTILLING)
    refined = shop.train("tiny, refined", distilled.model, shop.views, REFINING, _on_logits)
    rounded = to_int8(refined.model, data.train.batches(32))
    tuned = shop.train("tiny, int8", rounded, shop.views, INT8_TUNING, _on_logits)
    stages = (distilled, refined, tuned)
    model = tuned.model
    record = {
        "script": "studies/tiny",
        "shape": shape,
        "images_seen": sum(stage.images_seen for stage in stages),
        "seconds": sum(stage.seconds for stage in stages),
        "teacher": read_tensors(shop.work_file("logits"), "logits", 1)[1]["teacher"],
        "float_test_accuracy": measure.accuracy(refined.model, data.test),
        "test_accuracy": measure.accuracy(model, data.test),
    }
    path = shop.checkpoints / data.name / f"tiny{SUFFIX}"
    save_checkpoint(model, path, data, record=record | shop.figures(model) | provenance())


@torch.no_grad()
def _logits(teacher: nn.Module, views: Split) -> Tensor:
    device = default_device()
    logits = []
    precision = half_precision(device)
    teacher.to(device).to(memory_format=torch.channels_last)
    bar = progress_bar("the teacher's logits", len(views), unit="view")
    with torch.autocast(device.type, precision, enabled=precision is not None), bar:
        for batch in measure.batch_logits(teacher, views):
            logits.append(batch.cpu())
            bar.update(len(batch))
    return torch.cat(logits)


def _on_labels(model: nn.Module, images: Tensor, probabilities: Tensor) -> Tensor:
    return F.cross_entropy(model(images), probabilities)


def _on_logits(model: nn.Module, images: Tensor, teacher_logits: Tensor) -> Tensor:
    return distillation_loss(model(images), teacher_logits, TEMPERATURE)


PRODUCTS = {make.__name__: make for make in (race, checkpoint)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=tiny.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("products", nargs="+", choices=PRODUCTS)
    parser.add_argument("--copies", type=int, default=24, help="views of each training image")
    parser.add_argument("--effort", type=float, default=1, help="multiplies every number of epochs")
    parser.add_argument("--checkpoints", type=user_path, default=REFERENCE_FOLDER)
    parser.add_argument("--rows", type=user_path, default=RESULTS_FOLDER / "tiny_race.jsonl")
    keep_freed_memory()
    with image_options(parser) as options:
        data = load_data(options.data)
        shop = Workshop(data, options.copies, options.effort, options.checkpoints, options.rows)
        for product in options.products:
            PRODUCTS[product](shop)
