"""The training loop that repairs a network after cuts. The task supplies the examples and the loss."""

import copy
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from shrinker import tuning
from shrinker.core.devices import device_of, half_precision, seeded
from shrinker.core.modules import autocast, weighted_layers

_GPU_STEPS_BETWEEN_CHECKS = 50  # reading a loss makes Python wait for the GPU
_AVERAGE_MEMORY = 8  # a moving average over n steps has forgotten what came more than this many times n steps ago


class TrainingSet(Protocol):
    """Examples, each with the teacher's outputs for it."""

    @property
    def values_per_example(self) -> int:
        """The number of stored values, which limits how many examples are kept."""

    def __len__(self) -> int: ...

    def tail(self, count: int) -> Self:
        """Return the last `count` examples."""

    def to(self, device: torch.device) -> Self:
        """Return the examples on this device."""

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs and the targets at these positions."""


class Student(nn.Module):
    """A network with its loss, and with any further layers that the loss needs. Calling it returns that loss."""

    model: nn.Module


@dataclass(frozen=True)
class Schedule:
    """The length and the learning rates of one training."""

    steps: int
    batch_size: int
    learning_rate: float
    """The peak, which follows a warm-up and precedes a cosine decay."""
    averaged_steps: int
    """Above zero, the result is a moving average of the weights over about so many steps."""

    def rate_factor(self, step: int) -> float:
        """Return the fraction of the peak learning rate at this step."""
        warmup_steps = round(tuning.WARMUP_FRACTION * self.steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        return (1 + math.cos(math.pi * (step - warmup_steps) / (self.steps - warmup_steps))) / 2


def schedule_for(model: nn.Module, examples: int, batch_size: int, was_cut: bool) -> Schedule:
    """Return a schedule for training on so many examples, with a learning rate that suits the size of the weights."""
    steps = math.ceil(examples / batch_size)
    sizes = [layer.weight.detach().square().mean().sqrt().item() for layer in weighted_layers(model).values()]
    typical_size = max(tuning.SMALLEST_WEIGHT_SIZE, statistics.median_high(sizes))
    if any(isinstance(layer, _BatchNorm) for layer in model.modules()):
        rate = tuning.RATE_WITH_BATCHNORM
        averaged_steps = min(tuning.MOST_AVERAGED_STEPS, int(tuning.AVERAGED_FRACTION * steps))
    else:
        rate = tuning.RATE_WITHOUT_BATCHNORM * min(1, steps / tuning.SETTLING_STEPS)
        averaged_steps = 0
    if not was_cut:
        rate *= tuning.FURTHER_TRAINING_RATE_FACTOR
    return Schedule(steps, batch_size, rate * typical_size, averaged_steps)


def train_student(
    student: Student,
    examples: TrainingSet,
    schedule: Schedule,
    seed: int,
    after_step: Callable[[], object] = lambda: None,
) -> nn.Module:
    """Return a trained copy of the student's network, on the same device.

    The result is the last state, or the moving average at the end: no validation data picks it. If the training
    diverges, this raises `FloatingPointError`.
    """
    device = device_of(student.model)
    student = copy.deepcopy(student).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    student.requires_grad_(True).train()
    examples = examples.to(device)
    optimizer = _adamw(student)
    # Only float16 needs its loss scaled, because its small gradients underflow.
    scaler = torch.amp.GradScaler(device.type, enabled=half_precision(device) == torch.float16)
    average = _MovingAverage(student.model, schedule.averaged_steps)
    first_averaged_step = schedule.steps - _AVERAGE_MEMORY * schedule.averaged_steps
    with seeded(seed, device):
        batches = _shuffled_batches(len(examples), schedule.batch_size, device)
        for step in range(schedule.steps):
            inputs, targets = examples.batch(next(batches))
            with autocast(student):
                loss = student(inputs, targets)
            for group in optimizer.param_groups:
                group["lr"] = schedule.learning_rate * schedule.rate_factor(step)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if device.type == "cpu" or step % _GPU_STEPS_BETWEEN_CHECKS == 0:
                _require_finite(loss)
            if step >= first_averaged_step:
                average.update()
            after_step()
    average.copy_to_model()
    optimizer.zero_grad()
    _require_finite(*student.model.parameters())
    return student.model.to(memory_format=torch.contiguous_format).eval()


def _adamw(student: Student) -> torch.optim.Optimizer:
    """Return the optimizer. Biases and normalisation layers get no weight decay."""
    matrices = [parameter for parameter in student.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in student.parameters() if parameter.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": tuning.WEIGHT_DECAY}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, betas=tuning.ADAMW_BETAS)


def _shuffled_batches(count: int, batch_size: int, device: torch.device) -> Iterator[Tensor]:
    """Yield batches of positions without end. All are full, because BatchNorm cannot train on a lone example."""
    waiting = torch.zeros(0, dtype=torch.long, device=device)
    while True:
        while len(waiting) < batch_size:
            waiting = torch.cat([waiting, torch.randperm(count).to(device)])
        yield waiting[:batch_size]
        waiting = waiting[batch_size:]


def _require_finite(*tensors: Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise FloatingPointError("the training diverged to NaN or infinity")


class _MovingAverage:
    """The average of a model's weights and buffers over about `steps` updates. Until then, it is their plain mean."""

    def __init__(self, model: nn.Module, steps: int) -> None:
        self._model = model
        self._steps = steps
        self._updates = 0
        self._means: dict[str, Tensor] = {}

    def update(self) -> None:
        """Move the average towards the model's present state."""
        self._updates += 1
        for name, value in self._model.state_dict().items():
            if name in self._means:
                self._means[name].lerp_(value, 1 / min(self._steps, self._updates))
            elif value.is_floating_point():
                self._means[name] = value.clone()

    def copy_to_model(self) -> None:
        """Put the average into the model. Without any update, the model stays as it is."""
        self._model.load_state_dict(self._means, strict=False)
