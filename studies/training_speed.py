"""Training images per second: `train` against the Colab recipe's loop, and against the matrix-product limit.

The arms take turns on the CPU, in five rounds of 2,560 images. It needs an idle machine.

The peer is the Colab recipe as it is usually coded: torchvision's transforms on each image, and a DataLoader, in
float32. `train, quick` computes in bfloat16 where the CPU has it. `convolutions alone` is the forward and backward pass
of ResNet20's convolutions in that precision, and nothing else. With a C++ compiler, one more arm has torch.compile,
whose minute or two of compiling is not counted. All arms have the lessons' setting of the memory allocator.
"""

import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from course_utils import Recipe, measure, train
from course_utils.data import ImageData, load_data
from course_utils.models import ResNet
from course_utils.profiles import PROFILES
from course_utils.storage.results import RESULTS_FOLDER
from course_utils.training import Loss
from shrinker.core.allocator import keep_freed_memory
from shrinker.core.devices import half_precision
from shrinker.core.hooks import watching
from studies.common import Row, fill_in, require_cpu, run_study
from studies.peers import colab_loop

IMAGES = 2560
ROUNDS = 5
COLAB, QUICK = (replace(PROFILES[name].baseline, epochs=1, check_every=1) for name in ("tutorial", "quick"))


def per_second(count: float, work: Callable[[], object]) -> float:
    """Return `count` divided by the seconds that `work` takes."""
    started = time.perf_counter()
    work()
    return count / (time.perf_counter() - started)


def theirs(data: ImageData, workers: int) -> float:
    """Return the images per second of the Colab recipe's loop."""
    return per_second(IMAGES, lambda: list(colab_loop.epochs(ResNet(), data.train, COLAB, seed=0, workers=workers)))


def ours(data: ImageData, recipe: Recipe, loss: Loss | None = None) -> float:
    """Return the images per second of `train`."""
    return per_second(IMAGES, partial(train, ResNet(), data, recipe, loss=loss))


def plain_loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(images), labels)


def convolutions(dtype: torch.dtype) -> float:
    """Return the images per second of ResNet20's convolutions alone, forward and backward."""
    model = ResNet().to(dtype).to(memory_format=torch.channels_last)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)}
    with watching(layers, lambda inputs, output: (inputs.detach(), output.detach())) as seen:
        model(torch.rand(QUICK.batch_size, 3, 32, 32).to(dtype, memory_format=torch.channels_last))

    def passes() -> None:
        for _ in range(IMAGES // QUICK.batch_size):
            for name, ((inputs, gradient),) in seen.items():
                layer = layers[name]
                wanted = [layer.weight] if layer is model.conv1 else [layer.weight, inputs.requires_grad_()]
                torch.autograd.grad(layer(inputs), wanted, gradient)

    return per_second(IMAGES, passes)


def limit(dtype: torch.dtype) -> float:
    """Return the images per second if all of training ran as fast as a large matrix product.

    The backward pass has twice the FLOPs of the forward pass.
    """
    matrix = torch.randn(2048, 2048).to(dtype)
    images = 2 * len(matrix) ** 3 / (3 * measure.count_flops(ResNet()))
    return max(per_second(images, lambda: matrix @ matrix) for _ in range(5))


def study(source: str, out: Path) -> None:
    require_cpu()
    keep_freed_memory()
    data = load_data(source, images=(IMAGES, 10, 10))
    half = half_precision(torch.device("cpu"))
    arms = {
        "DataLoader": partial(theirs, data, 0),
        "DataLoader, two workers": partial(theirs, data, 2),
        "train, the same recipe": partial(ours, data, COLAB),
        "train, quick": partial(ours, data, QUICK),
        "convolutions alone": partial(convolutions, half or torch.float32),
        "limit in float32": partial(limit, torch.float32),
    }
    if shutil.which("g++"):
        arms["train, quick, compiled"] = partial(ours, data, QUICK, torch.compile(plain_loss))
    if half:
        arms["limit in bfloat16"] = partial(limit, half)

    @cache
    def rounds() -> list[dict[str, float]]:
        return [{name: arm() for name, arm in arms.items()} for _ in range(1 + ROUNDS)][1:]  # one warms up

    def speeds(settings: Row) -> Row:
        return {"images_per_second": [by_arm[settings["arm"]] for by_arm in rounds()]}

    fill_in(out, ({"dataset": data.name, "arm": name} for name in arms), speeds)


if __name__ == "__main__":
    run_study(__doc__, RESULTS_FOLDER / "training_speed.jsonl", study)
