"""Everything that changes during training, and how it is saved and resumed."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from course_utils.data.protocol import Data
from course_utils.recipes import Recipe
from course_utils.storage.migrations import training_state_tensors
from shrinker.core import CourseError, writable_folder
from shrinker.core.tensor_files import digest, read_tensors, write_tensors

KIND = "training state"
FORMAT = 2


@dataclass(frozen=True)
class Check:
    """One validation check. `training_loss` is the mean since the check before."""

    step: int
    epoch: float
    images_seen: int
    learning_rate: float
    training_loss: float
    validation_accuracy: float


def fingerprint(model: nn.Module, data: Data, recipe: Recipe, seed: int, loss: object = None) -> str:
    """Return a hash of a run's initial weights, data, recipe, seed and loss. Resume files store it."""
    splits = {"train": data.train, "validation": data.validation}
    tensors = {f"{name}.{part}": tensor for name, split in splits.items() for part, tensor in vars(split).items()}
    parts = (digest(model.state_dict()), digest(tensors), recipe.chosen(), seed)
    loss_name = "" if loss is None else getattr(loss, "__qualname__", type(loss).__qualname__)
    if hasattr(loss, "resume_key"):
        loss_name = loss.resume_key()
    return hashlib.sha256(f"{parts}{loss_name}".encode()).hexdigest()


@dataclass
class TrainingState:
    """The model, the optimizers and the history of a training that is under way."""

    model: nn.Module
    optimizers: list[torch.optim.Optimizer]
    scaler: torch.amp.GradScaler
    evaluated: nn.Module
    """What the checks score: `model` itself, or a copy that holds its moving average."""
    step: int = 0
    seconds: float = 0.0
    history: list[Check] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best(self) -> Check:
        """Return the earliest check with the highest validation accuracy."""
        return max(self.history, key=lambda check: check.validation_accuracy)

    def out_of_patience(self, patience: int | None) -> bool:
        """Return whether `patience` checks in a row have brought no new best."""
        if patience is None or not self.history:
            return False
        return len(self.history) - 1 - self.history.index(self.best) >= patience

    def update_average(self, steps: int) -> None:
        """Move `evaluated` towards `model`. Until there have been so many `steps`, it is their plain mean."""
        for mean, value in zip(self.evaluated.state_dict().values(), self.model.state_dict().values(), strict=True):
            if mean.is_floating_point():
                mean.lerp_(value, 1 / min(steps, self.step))
            else:
                mean.copy_(value)

    def record(self, check: Check, seconds: float) -> None:
        """Add a check to the history, and keep the weights if it is the best so far."""
        self.history.append(check)
        self.seconds = seconds
        if self.best is check:
            self.best_weights = {name: value.clone() for name, value in self.evaluated.state_dict().items()}

    def save(self, path: Path, run: str) -> None:
        """Write the state atomically. `run` is the run's fingerprint."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.model.named_parameters()}
        groups = {"model": self.model.state_dict(), "best": self.best_weights}
        if self.evaluated is not self.model:
            groups["average"] = self.evaluated.state_dict()
        for optimizer in self.optimizers:
            groups |= {f"optimizer/{names[parameter]}": state for parameter, state in optimizer.state.items()}
        tensors = {f"{group}/{name}": value for group, values in groups.items() for name, value in values.items()}
        history = [asdict(check) for check in self.history]
        fields = {"run": run, "seconds": self.seconds, "history": history, "scaler": self.scaler.state_dict()}
        write_tensors(path, tensors, KIND, FORMAT, fields)

    def resume(self, path: Path, run: str) -> None:
        """Load the state from `path` if it exists. If not, check now that it can be written later."""
        writable_folder(path.parent)
        if not path.exists():
            return
        tensors, fields = read_tensors(path, KIND, FORMAT)
        if fields["run"] != run:
            raise CourseError(
                f"{path} belongs to a run with other weights, data, recipe, seed or loss.\n"
                "Name another file, or delete this one to start afresh."
            )

        tensors = training_state_tensors(tensors, fields)

        def group(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

        self.model.load_state_dict(group("model/"))
        if self.evaluated is not self.model:
            self.evaluated.load_state_dict(group("average/"))
        self.best_weights = group("best/")
        self.history = [Check(**check) for check in fields["history"]]
        self.step, self.seconds = self.history[-1].step, fields["seconds"]
        if fields["scaler"]:
            self.scaler.load_state_dict(fields["scaler"])
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.model.named_parameters()}
        for optimizer in self.optimizers:
            parameters = [parameter for settings in optimizer.param_groups for parameter in settings["params"]]
            state = {}
            for index, parameter in enumerate(parameters):
                if saved := group(f"optimizer/{names[parameter]}/"):
                    state[index] = {key: _laid_out_like(parameter, value) for key, value in saved.items()}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    """Return `value` in the parameter's memory layout, so that sums round as in an uninterrupted run."""
    return torch.empty_like(parameter).copy_(value) if value.ndim and value.shape == parameter.shape else value
