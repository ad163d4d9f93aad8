"""The course's one training loop. It knows no compression technique by name."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from course_utils._system.settings import checked_seed
from course_utils.data.protocol import Data, Examples
from course_utils.measure import accuracy, cross_entropy
from course_utils.muon import Muon
from course_utils.recipes import Recipe
from course_utils.schedulers import warmup_cosine
from course_utils.storage.training_state import Check, TrainingState, fingerprint
from shrinker.core import CourseError, progress_bar, user_path
from shrinker.core.devices import default_device, half_precision, repeatable_cudnn, seeded
from shrinker.core.errors import cause_of, raise_if_out_of_resources
from shrinker.core.memory_format import ChannelsLastGuard
from shrinker.core.modules import evaluating
from shrinker.loading.images.augmentation import scaled_down

Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]
AfterStep = Callable[[nn.Module, int], None]

_GPU_SYNC_STEPS = 50  # losses are read from a GPU only this often, because reading one stalls it
_ADAMW_BETA2 = 0.99


@dataclass(frozen=True)
class TrainingResult:
    """The model as it was at its best validation check, and the history of all checks."""

    model: nn.Module = field(repr=False)
    history: tuple[Check, ...] = field(repr=False)
    best: Check
    images_seen: int
    seconds: float


def train(
    model: nn.Module,
    data: Data,
    recipe: Recipe,
    *,
    seed: int = 0,
    loss: Loss | None = None,
    after_step: AfterStep | None = None,
    resume_file: str | Path | None = None,
    label: str = "training",
) -> TrainingResult:
    """Train a copy of `model` on `data.train`, and keep its best state on `data.validation`.

    `loss(model, images, labels)` replaces cross-entropy. `after_step(model, steps_done)` runs after every
    update. With a `resume_file`, the state is saved at every check, and the same call resumes from there
    to exactly the result of an uninterrupted run. The file knows `loss` only by its name, and keeps no state
    for either function.

    With text, a window takes an image's place, and the validation accuracy is 100 / perplexity: the
    typical probability, in percent, that the model gives the right token.
    """
    seed = checked_seed(seed)
    device = default_device()
    steps_per_epoch = math.ceil(len(data.train) / recipe.batch_size)
    total_steps = recipe.steps(len(data.train))
    check_steps = max(1, round(recipe.check_every * steps_per_epoch))
    precision = half_precision(device) if recipe.mixed_precision else None

    model = copy.deepcopy(model).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if recipe.small_images:
        _require_any_size(model, next(data.train.batches(2))[0].to(device))
    model.train()  # not chained, because a model from mtd.convert returns None
    scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)
    evaluated = copy.deepcopy(model) if recipe.average_steps else model
    state = TrainingState(model, _optimizers(model, recipe), scaler, evaluated)
    run = fingerprint(model, data, recipe, seed, loss) if resume_file else ""
    loss = loss or _cross_entropy(recipe.label_smoothing)
    if resume_file:
        state.resume(user_path(resume_file), run)

    @lru_cache(maxsize=1)
    def order(epoch: int) -> Tensor:
        shuffled = np.random.default_rng([seed, epoch]).permutation(len(data.train))
        return torch.from_numpy(shuffled).to(device)

    split_type = type(data.train)
    on_device = split_type(*(tensor.to(device) for tensor in vars(data.train).values()))
    losses: list[float] = []
    pending_losses: list[Tensor] = []
    images_seen = state.history[-1].images_seen if state.history else 0
    started = time.perf_counter() - state.seconds
    bar = progress_bar(label, total_steps, initial=state.step, unit="step")
    with seeded(seed, device), repeatable_cudnn(), bar:
        while state.step < total_steps and not state.out_of_patience(recipe.patience):
            rate_fraction = _rate_fraction(recipe, state.step, total_steps)
            images, labels = _batch(on_device, order, recipe, seed, state.step)
            if recipe.small_images:
                images = scaled_down(images, state.step / (recipe.small_images * total_steps))
            with torch.autocast(device.type, precision, enabled=precision is not None), ChannelsLastGuard():
                value = loss(model, images, labels)
            _update(state, value, rate_fraction)
            is_check = state.step % check_steps == 0 or state.step == total_steps
            pending_losses.append(value.detach().reshape(()))
            if is_check or device.type == "cpu" or len(pending_losses) == _GPU_SYNC_STEPS:
                losses += _finite_values(pending_losses, state.step, recipe)
                pending_losses.clear()
            images_seen += len(labels)
            if after_step:
                after_step(model, state.step)
            if recipe.average_steps:
                state.update_average(recipe.average_steps)
            bar.update()

            if is_check:
                if not all(tensor.isfinite().all() for tensor in model.parameters()):
                    raise _divergence(f"some weights became NaN or infinite at step {state.step}", recipe)
                check = Check(
                    step=state.step,
                    epoch=state.step / steps_per_epoch,
                    images_seen=images_seen,
                    learning_rate=rate_fraction * recipe.learning_rate,
                    training_loss=sum(losses) / len(losses),
                    validation_accuracy=accuracy(state.evaluated, data.validation),
                )
                losses.clear()
                state.record(check, seconds=time.perf_counter() - started)
                bar.set_postfix_str(f"validation {check.validation_accuracy:.1f}%")
                if resume_file:
                    state.save(user_path(resume_file), run)

    model.load_state_dict(state.best_weights)
    model.zero_grad()
    # Channels-last is faster to train in, but FastNAS refuses it.
    model.to(memory_format=torch.contiguous_format).eval()
    return TrainingResult(model, tuple(state.history), state.best, images_seen, state.seconds)


def _require_any_size(model: nn.Module, images: Tensor) -> None:
    """Refuse a model that cannot run on the smaller images of `Recipe.small_images`."""
    try:
        with evaluating(model):
            model(scaled_down(images, 0))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise_if_out_of_resources(error)
        raise CourseError(
            f"The recipe has small_images, but this model does not take half-size images ({cause_of(error)}).\n"
            "Leave small_images at 0. It is for networks that end in global pooling, as ResNets do."
        ) from error


def _rate_fraction(recipe: Recipe, step: int, total_steps: int) -> float:
    """Return the learning rate at `step`, as a fraction of the peak rate."""
    warmup_steps = round(recipe.warmup * total_steps)
    if step >= warmup_steps and not recipe.cosine_decay:
        return 1.0
    if step >= warmup_steps and recipe.linear_decay:
        return (total_steps - step) / (total_steps - warmup_steps)
    return warmup_cosine(step, total_steps, warmup_steps)


def _update(state: TrainingState, loss: Tensor, rate_fraction: float) -> None:
    """Take one gradient step, at `rate_fraction` of each optimizer's peak rate."""
    state.model.zero_grad()
    state.scaler.scale(loss).backward()  # scaling is on only for float16, whose small gradients underflow
    for optimizer in state.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate_fraction * optimizer.defaults["lr"]
        state.scaler.step(optimizer)
    state.scaler.update()
    state.step += 1


def _cross_entropy(label_smoothing: float) -> Loss:
    return lambda model, images, labels: cross_entropy(model(images), labels, label_smoothing)


def _optimizers(model: nn.Module, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Return SGD or AdamW, and Muon for the convolutions' weights if the recipe asks for it."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise CourseError("The model has no trainable parameters.\nCall requires_grad_(True) on the layers to train.")
    for_muon = [parameter for parameter in trainable if recipe.muon_rate and parameter.ndim == 4]
    rest = [parameter for parameter in trainable if not (recipe.muon_rate and parameter.ndim == 4)]
    rate, decay = recipe.learning_rate, recipe.weight_decay
    optimizers: list[torch.optim.Optimizer] = []
    if rest and recipe.adamw:
        matrices = [parameter for parameter in rest if parameter.ndim > 1]
        vectors = [parameter for parameter in rest if parameter.ndim <= 1]
        groups = [{"params": matrices, "weight_decay": decay}, {"params": vectors, "weight_decay": 0.0}]
        optimizers.append(torch.optim.AdamW(groups, rate, betas=(recipe.momentum, _ADAMW_BETA2)))
    elif rest:
        nesterov = recipe.nesterov and recipe.momentum > 0
        optimizers.append(torch.optim.SGD(rest, rate, recipe.momentum, weight_decay=decay, nesterov=nesterov))
    if for_muon:
        optimizers.append(Muon(for_muon, recipe.muon_rate, recipe.momentum))
    return optimizers


def _batch(
    split: Examples, order: Callable[[int], Tensor], recipe: Recipe, seed: int, step: int
) -> tuple[Tensor, Tensor]:
    """Return a step's batch. It depends only on the seed and the step, so resuming needs no saved random state."""
    steps_per_epoch = math.ceil(len(split) / recipe.batch_size)
    epoch, position = divmod(step, steps_per_epoch)
    first = min(position * recipe.batch_size, max(0, len(split) - 2))  # BatchNorm cannot train on a lone last image
    chosen = order(epoch)[first:][: recipe.batch_size]
    step_seed = np.random.SeedSequence([seed, epoch, position, 1]).generate_state(1)[0]
    torch.manual_seed(int(step_seed))  # for the augmentation, and for dropout
    return split.training_batch(chosen, recipe)


def _finite_values(losses: list[Tensor], last_step: int, recipe: Recipe) -> list[float]:
    """Read the losses of the steps up to `last_step`, and stop the training if one is NaN or infinite."""
    values = torch.stack(losses).tolist()
    for step, value in enumerate(values, last_step - len(values) + 1):
        if not math.isfinite(value):
            raise _divergence(f"the loss became {value} at step {step}", recipe)
    return values


def _divergence(what: str, recipe: Recipe) -> CourseError:
    return CourseError(
        f"Training stopped: {what}. Your model is unchanged.\n"
        f"Lower the learning rate (now {recipe.learning_rate:g}) or lengthen the warm-up. "
        "If it happens at step 1, look for NaN in the weights or in the loss function."
    )
