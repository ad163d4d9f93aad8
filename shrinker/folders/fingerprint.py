"""What a network computes, as a few numbers. Its weights do not tell: a stride or an activation may have changed."""

import copy
import hashlib
import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shrinker.core.devices import seeded
from shrinker.core.modules import evaluating
from shrinker.runtimes.onnx.session import OnnxModel

# A hash of the outputs would change with the processor and with PyTorch's version, so numbers are compared instead.
_TOLERANCE = 2e-3
_DROP_RATES = ("p", "drop_prob")  # of dropout and stochastic depth, which act only in training


def fingerprint(model: nn.Module, image_shape: tuple[int, ...]) -> dict[str, Any]:
    """Run `model` on fixed images, and return a hash of its layers' shapes and a summary of their outputs.

    Every layer counts, because the logits of a network that is still untrained hardly depend on its early layers.
    """
    model = copy.deepcopy(model).cpu()
    shapes: list[Any] = []
    summary: list[float] = []

    def note(_layer: object, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            shapes.append(list(output.shape))
            summary.extend(_summarize(output))

    for layer in model.modules():
        if layer is model or isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(note)
        shapes.extend(rate for name in _DROP_RATES if isinstance(rate := getattr(layer, name, None), float))
    with evaluating(model), seeded():
        model(_probe_images(image_shape))
    return {"layers": hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:16], "outputs": summary}


def same_fingerprint(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Return whether two fingerprints differ by no more than rounding errors."""
    pairs = zip(first["outputs"], second["outputs"], strict=False)
    return first["layers"] == second["layers"] and all(abs(a - b) <= _TOLERANCE for a, b in pairs)


def agrees_with_file(model: nn.Module, file: Path, image_shape: tuple[int, ...]) -> bool:
    """Return whether `model` computes what an ONNX file does."""
    model = copy.deepcopy(model).cpu()
    images = _probe_images(image_shape)
    with evaluating(model):
        ours = model(images)
    stored = OnnxModel(file)(images)
    return ours.shape == stored.shape and bool((ours - stored).abs().max() <= _TOLERANCE * ours.abs().max())


def _probe_images(image_shape: tuple[int, ...]) -> Tensor:
    """Return one image of noise, and one of large patches."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(1, *image_shape, generator=generator)
    patches = nn.functional.interpolate(torch.rand(1, image_shape[0], 5, 5, generator=generator), image_shape[1:])
    return torch.cat([noise, patches])


def _summarize(output: Tensor) -> list[float]:
    """Return the logarithm of a tensor's size, and a random projection of it. Both are of the order of 1."""
    values = output.detach().double().flatten().nan_to_num(0, 0, 0)
    norm = float(values.norm()) + 1e-12
    signs = torch.randint(2, values.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return [round(math.log(norm), 5), round(float((values * signs).sum()) / norm, 5)]
