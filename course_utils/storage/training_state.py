"""All that changes during training, and how it survives an interruption."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from course_utils._system.errors import CourseError
from course_utils._system.files import writable_folder
from course_utils._system.tensor_files import digest, read_tensors, write_tensors
from course_utils.data.protocol import Data
from course_utils.recipes import Recipe

KIND = "training state"
FORMAT = 1
# What an optimizer keeps for each parameter, and its name in the file.
_OPTIMIZER_GROUPS = {"momentum_buffer": "momentum", "exp_avg": "mean", "exp_avg_sq": "square", "step": "steps"}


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
    """Names a run by its first weights, data, recipe, seed and loss."""
    splits = {"train": data.train, "validation": data.validation}
    tensors = {f"{name}.{part}": tensor for name, split in splits.items() for part, tensor in vars(split).items()}
    parts = (digest(model.state_dict()), digest(tensors), recipe.chosen(), seed)
    loss_name = "" if loss is None else getattr(loss, "__qualname__", type(loss).__qualname__)
    return hashlib.sha256(f"{parts}{loss_name}".encode()).hexdigest()


@dataclass
class TrainingState:
    model: nn.Module
    optimizers: list[torch.optim.Optimizer]
    scaler: torch.amp.GradScaler
    checked: nn.Module
    """What the checks score: `model` itself, or a copy that holds its moving average."""
    step: int = 0
    seconds: float = 0.0
    history: list[Check] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best(self) -> Check:
        """The earliest check with the highest validation accuracy."""
        return max(self.history, key=lambda check: check.validation_accuracy)

    def out_of_patience(self, patience: int | None) -> bool:
        if patience is None or not self.history:
            return False
        return len(self.history) - 1 - self.history.index(self.best) >= patience

    def update(self, loss: Tensor, rate_share: float) -> None:
        """One gradient step, at `rate_share` of each optimizer's peak rate."""
        self.model.zero_grad()
        self.scaler.scale(loss).backward()  # scaling is on only for float16, whose small gradients underflow
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate_share * optimizer.defaults["lr"]
            self.scaler.step(optimizer)
        self.scaler.update()
        self.step += 1

    def average(self, steps: int) -> None:
        """Move `checked` towards `model`. Until there have been so many `steps`, it is their plain mean."""
        for mean, value in zip(self.checked.state_dict().values(), self.model.state_dict().values(), strict=True):
            if mean.is_floating_point():
                mean.lerp_(value, 1 / min(steps, self.step))
            else:
                mean.copy_(value)

    def record(self, check: Check, seconds: float) -> None:
        self.history.append(check)
        self.seconds = seconds
        if self.best is check:
            self.best_weights = {name: value.clone() for name, value in self.checked.state_dict().items()}

    def save(self, path: Path, run: str) -> None:
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.model.named_parameters()}
        groups = {"model": self.model.state_dict(), "best": self.best_weights}
        if self.checked is not self.model:
            groups["average"] = self.checked.state_dict()
        for key, group in _OPTIMIZER_GROUPS.items():
            groups[group] = {
                names[parameter]: state[key]
                for optimizer in self.optimizers
                for parameter, state in optimizer.state.items()
                if key in state
            }
        tensors = {f"{group}/{name}": value for group, values in groups.items() for name, value in values.items()}
        history = [asdict(check) for check in self.history]
        fields = {"run": run, "seconds": self.seconds, "history": history, "scaler": self.scaler.state_dict()}
        write_tensors(path, tensors, KIND, FORMAT, fields)

    def resume(self, path: Path, run: str) -> None:
        """Go on from `path` if it exists. If not, prove now that it can be written later."""
        writable_folder(path.parent)
        if not path.exists():
            return
        tensors, fields = read_tensors(path, KIND, FORMAT)
        if fields["run"] != run:
            raise CourseError(
                f"{path} belongs to a run with other weights, data, recipe, seed or loss.\n"
                "Name another file, or delete this one to start afresh."
            )

        def group(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

        self.model.load_state_dict(group("model/"))
        if self.checked is not self.model:
            self.checked.load_state_dict(group("average/"))
        self.best_weights = group("best/")
        self.history = [Check(**check) for check in fields["history"]]
        self.step, self.seconds = self.history[-1].step, fields["seconds"]
        if fields["scaler"]:
            self.scaler.load_state_dict(fields["scaler"])
        parameters = dict(self.model.named_parameters())
        owners = {p: each for each in self.optimizers for shared in each.param_groups for p in shared["params"]}
        for key, prefix in _OPTIMIZER_GROUPS.items():
            for name, value in group(f"{prefix}/").items():
                parameter = parameters[name]
                # Same device and memory layout as the parameter, as in an unbroken run.
                restored = value if key == "step" else torch.empty_like(parameter).copy_(value)
                owners[parameter].state[parameter][key] = restored
