"""The calls behind the stored files. A release makes them, and later code must go on with the same calls."""

import runpy
from dataclasses import replace
from pathlib import Path

import torch

from course_utils import Recipe, compress, load_checkpoint, train
from course_utils.compression.distillation import distill
from course_utils.data import ImageData, Split

STORED = Path(__file__).parent / "v1"
FACTORY = f"{STORED / 'nets.py'}:tiny"
RECIPE = Recipe(epochs=3, learning_rate=0.02, batch_size=12, mixed_precision=False)  # two steps an epoch


def _split(first, count):
    """Whole-number arithmetic, so that every processor gets the same pixels."""
    labels = torch.arange(count) % 3
    noise = torch.arange(first * 3072, (first + count) * 3072).view(count, 3, 32, 32) ** 2 // 7 % 97
    return Split((noise + 70 * labels.view(-1, 1, 1, 1)).byte(), labels)


DATA = ImageData("greys", ("dark", "middle", "light"), _split(0, 24), _split(24, 6), _split(30, 6))
IMAGES = DATA.test.images / 255
TOKENS = torch.arange(8).view(1, 8)


def squared_error(model, images, labels):
    return (model(images) - torch.eye(3, device=labels.device)[labels]).square().mean()


def _stored(name):
    return load_checkpoint(STORED / "checkpoints" / f"{name}.safetensors", factory=FACTORY).model


def _training(**change):
    return lambda state: train(_stored("own"), DATA, replace(RECIPE, **change), resume_file=state)


TRAININGS = {
    "muon": _training(muon_rate=0.01),
    "adamw": _training(adamw=True, average_steps=3),
    "own_loss": lambda state: train(_stored("own"), DATA, RECIPE, loss=squared_error, resume_file=state),
    "distill": lambda state: distill(_stored("own_narrowed"), _stored("own"), DATA, RECIPE, resume_file=state),
}


def losses(result):
    return torch.tensor([check.training_loss for check in result.history])


def run(home):
    start = STORED / "checkpoints" / "own.safetensors"
    return compress(start, DATA, factory=FACTORY, divisor=4, effort=0.25, profile="smoke", home=home)


def run_undercounted(home):
    network = runpy.run_path(str(STORED / "nets.py"))["upsampling"](3)
    network.load_state_dict({name: torch.ones_like(tensor) for name, tensor in network.state_dict().items()})
    return compress(network, DATA, normalize="none", flops="90%", divisor=4, profile="smoke", home=home)
