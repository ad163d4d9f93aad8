"""What a user would try in place of `shrink`. Each tries its settings until the time is up.

It then keeps its fastest file that is within the limit on the validation images, or else its most accurate. Unlike
`shrink`, it makes no allowance for noise, which favours it.
"""

import copy
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product

import onnx
import torch
from onnxruntime.quantization import CalibrationMethod
from torch import Tensor, nn

from course_utils import OnnxModel, Recipe, train
from course_utils.data import ImageData, Split
from course_utils.measure import weighted_layers
from course_utils.models import ResNet
from course_utils.storage.export import onnx_bytes
from shrinker.core.timing import benchmark
from shrinker.loading.classifiers.starting_point import StartingPoint
from studies.common import Row
from studies.peers import import_peer
from studies.peers.int8 import through_quantize_static
from studies.shrinking import MAX_DROP, MINUTES
from studies.shrinking.originals import FINE_TUNING

Files = Iterable[tuple[str, bytes]]


@dataclass(frozen=True)
class Contest:
    """One network, its float ONNX file, and the deadline that a peer has for it."""

    start: StartingPoint
    plain: bytes
    deadline: float
    scores: dict[bytes, float] = field(default_factory=dict)

    @cached_property
    def calibration(self) -> list[Tensor]:
        return [images for images, _ in self.start.data.train.head(128).batches(4)]

    @property
    def is_transformer(self) -> bool:
        return any(isinstance(layer, nn.LayerNorm) for layer in self.start.model.modules())

    @property
    def least_accuracy(self) -> float:
        return self.accuracy(self.plain) - MAX_DROP

    def accuracy(self, content: bytes) -> float:
        validation = self.start.data.validation
        if content not in self.scores:
            self.scores[content] = accuracy_of(content, validation)
        return self.scores[content]

    def best_of(self, files: Files) -> tuple[bytes, Row]:
        """Score files until the deadline. Return the fastest within the limit, or else the most accurate."""
        least = self.least_accuracy
        tried: list[Row] = []
        contents = []
        for settings, content in files:
            tried.append({"settings": settings, "validation_accuracy": self.accuracy(content)})
            contents.append(content)
            if time.monotonic() > self.deadline:
                break
        calls = [partial(OnnxModel(content), self.calibration[0][:1]) for content in contents]
        for row, ms in zip(tried, benchmark(calls, 5), strict=True):
            row["latency_ms"] = ms
        scores = [(-min(least, row["validation_accuracy"]), row["latency_ms"]) for row in tried]
        best = scores.index(min(scores))
        return contents[best], {"chosen": tried[best], "candidates": tried}


def static(contest: Contest) -> tuple[bytes, Row]:
    """Return the best file of ONNX Runtime's `quantize_static`."""

    def files() -> Files:
        kinds = (["MatMul"], None) if contest.is_transformer else (None,)
        for method, ops, reduced in product(
            (CalibrationMethod.MinMax, CalibrationMethod.Percentile), kinds, (False, True)
        ):
            # A histogram keeps every activation in memory.
            batches = contest.calibration if method == CalibrationMethod.MinMax else contest.calibration[:4]
            options = {"calibrate_method": method, "op_types_to_quantize": ops, "reduce_range": reduced}
            name = f"{method.name}, {'only MatMul' if ops else 'all operators'}, {7 if reduced else 8}-bit weights"
            yield name, through_quantize_static(contest.plain, batches, **options)

    return contest.best_of(files())


def nncf_quantized(contest: Contest) -> tuple[bytes, Row]:
    """Return the best file of NNCF."""
    nncf = import_peer("nncf")
    images = nncf.Dataset([{"images": image[None].numpy()} for batch in contest.calibration for image in batch])
    kind = nncf.ModelType.TRANSFORMER if contest.is_transformer else None

    def files() -> Files:
        for preset in (nncf.QuantizationPreset.MIXED, nncf.QuantizationPreset.PERFORMANCE):
            model = nncf.quantize(
                onnx.load_from_string(contest.plain), images, preset=preset, model_type=kind, subset_size=128
            )
            yield preset.value, model.SerializeToString()

    return contest.best_of(files())


def pruned(contest: Contest) -> tuple[bytes, Row]:
    """Return the best file of Torch-Pruning's group magnitude, in multiples of 16.

    There are three steps, which are each fine-tuned on the labels and quantized.
    The first takes a tenth of the channels. After a step that holds, the next takes twice as many of the rest.
    After one that does not, the next starts from what last held, with half as many.
    """
    pruning = import_peer("torch_pruning")
    data = contest.start.data
    ops = ["MatMul"] if contest.is_transformer else None

    def files(held: nn.Module, ratio: float) -> Iterator[tuple[str, bytes]]:
        for steps_left in (3, 2, 1):
            model = copy.deepcopy(held).cpu().eval()
            started = time.monotonic()
            importance = pruning.importance.GroupMagnitudeImportance(p=2)
            options = {"pruning_ratio": ratio, "round_to": 16, "ignored_layers": _fixed(model, contest.is_transformer)}
            pruning.pruner.BasePruner(model, contest.calibration[0], importance, **options).step()
            model = _tuned(model, contest, started + 0.85 * (contest.deadline - started) / steps_left)
            plain = onnx_bytes(model, image_shape=data.image_shape)
            holds = False
            for bits in (8, 7):
                content = through_quantize_static(plain, contest.calibration, bits == 7, op_types_to_quantize=ops)
                yield f"step {4 - steps_left}, ratio {ratio:g}, {bits}-bit weights", content
                holds = holds or contest.accuracy(content) >= contest.least_accuracy
            held, ratio = (model, 2 * ratio) if holds else (held, ratio / 2)

    return contest.best_of(files(contest.start.model, 0.1))


def _fixed(model: nn.Module, is_transformer: bool) -> list[nn.Module]:
    """Return the layers not to prune: the classifier, and those that a ResNet20's or a transformer's shape fixes."""
    layers = weighted_layers(model)
    if is_transformer:
        return [layer for name, layer in layers.items() if not name.endswith("fc1")]
    if isinstance(model, ResNet):
        return [layer for name, layer in layers.items() if not name.endswith(".conv1") or len(layer.weight) <= 16]
    return [[*layers.values()][-1]]


def _tuned(model: nn.Module, contest: Contest, until: float) -> nn.Module:
    recipe = replace(FINE_TUNING, learning_rate=5e-5 if contest.is_transformer else FINE_TUNING.learning_rate)
    if isinstance(model, ResNet):
        recipe = Recipe(epochs=1, learning_rate=0.02, muon_rate=0.003, shift=2)
    data = contest.start.data
    per_epoch = _seconds_per_epoch(model, data, recipe)
    epochs = max(0.01, (until - time.monotonic()) / per_epoch)
    return train(model, data.subset(validation=2), replace(recipe, epochs=epochs, check_every=epochs + 1)).model


def effort_of_run(start: StartingPoint) -> float:
    """Return the effort at which `run`, which has no time limit, takes about as long as the others.

    An effort of 1 costs about two epochs, and the search and the scores need half of the time.
    """
    return round(30 * MINUTES / (2 * _seconds_per_epoch(start.model, start.data, FINE_TUNING)), 2)


def _seconds_per_epoch(model: nn.Module, data: ImageData, recipe: Recipe) -> float:
    stamps: list[float] = []
    trial = data.subset(4 * recipe.batch_size, 2)
    train(model, trial, replace(recipe, epochs=1), after_step=lambda *_: stamps.append(time.monotonic()))
    return (stamps[-1] - stamps[0]) / 3 / recipe.batch_size * len(data.train)


IN_PROCESS: dict[str, Callable[[Contest], tuple[bytes, Row]]] = {
    "quantize_static": static,
    "NNCF": nncf_quantized,
    "Torch-Pruning": pruned,
}


def accuracy_of(content: bytes, split: Split) -> float:
    """Return the accuracy of an ONNX file on all cores, one image at a time, as it would be deployed."""
    model = OnnxModel(content, threads=torch.get_num_threads())
    return split.score(model(images) for images, _ in split.batches(1))
