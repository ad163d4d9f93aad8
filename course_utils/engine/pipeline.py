"""The headless run: baseline, FastNAS, fine-tuning, distillation, int8, export and report."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import nn

from course_utils._system.devices import default_device
from course_utils._system.errors import CourseError
from course_utils._system.files import user_path, writable_folder, write_atomically
from course_utils._system.tensor_files import digest
from course_utils.compression import fastnas
from course_utils.compression.budgets import flops_budget, in_millions
from course_utils.compression.model_optimizer import require_usable_torchprofile
from course_utils.data import ImageData
from course_utils.data.sources import is_own_folder
from course_utils.engine import run_folder
from course_utils.engine.fitting import fitted_profile
from course_utils.engine.normalization import Normalization
from course_utils.engine.report import write_report
from course_utils.engine.stages import MODELOPT_FILE, Made, distilled, quantized, searched, trained
from course_utils.engine.starting_point import StartingPoint, original_accuracy, starting_point
from course_utils.engine.weights import Weights
from course_utils.layers.own import Factory, OwnNetwork
from course_utils.lesson.scoreboard import Scoreboard, duration, score_files
from course_utils.measure import accuracy, count_flops
from course_utils.models import ResNet
from course_utils.profiles import Settings, read_settings
from course_utils.recipes import Recipe
from course_utils.storage.checkpoints import SUFFIX, Checkpoint, load_checkpoint, save_checkpoint
from course_utils.storage.export import onnx_bytes

STAGES = ("baseline", "pruned", "fine_tuned", "distilled", "int8")
OUTPUTS = [*(f"{stage}{SUFFIX}" for stage in STAGES), MODELOPT_FILE, "model.onnx", "report.json", "report.html"]


@dataclass(frozen=True)
class Run:
    """A finished run. `board` scores each stage's ONNX file, and `notes` say what could not be done."""

    folder: Path = field(repr=False)
    board: Scoreboard
    notes: tuple[str, ...]


def compress(
    model: Factory | Path | nn.Module | None = None,
    data: ImageData | str | Path | None = None,
    *,
    weights: Weights | None = None,
    factory: Factory | None = None,
    normalize: str | Normalization | None = None,
    image_size: int | None = None,
    classes: Sequence[str] | None = None,
    flops: float | str | None = None,
    divisor: int | None = None,
    effort: float = 1,
    flip: bool = True,
    profile: str | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    home: str | Path | None = None,
) -> Run:
    """Train if need be, prune, fine-tune, distil, quantize and export. The command `run` is this function.

    `model` is a checkpoint's name or file, a torchvision name, "file.py:function", a function that builds a
    network, or a trained network. The other arguments are those of `run`. All input is checked before any
    training, and the same call goes on with an interrupted run.
    """
    images, source = (data, None) if isinstance(data, ImageData) else (None, data)
    settings = read_settings(profile=profile, data=source, seed=seed, home=home)
    flops = settings.profile.flops if flops is None else flops
    out = None if out is None else user_path(out)
    # What can be refused without the data comes first, because the data may need a download.
    default_device()
    require_usable_torchprofile()
    if model is None and images is None and not is_own_folder(settings.data):
        flops_budget(flops, count_flops(ResNet()))
    writable_folder(out or settings.home / "runs")

    start = starting_point(
        settings,
        images,
        model,
        weights=weights,
        factory=factory,
        normalize=normalize,
        image_size=image_size,
        classes=classes,
    )
    settings = replace(settings, profile=fitted_profile(settings.profile, start, effort, flip))
    budget, divisor, notes = _pruning_plan(start, flops, divisor)
    if isinstance(start.model, OwnNetwork):
        onnx_bytes(start.model, image_shape=start.data.image_shape)  # better refused now than after the last stage
    identity = _identity(start, settings, budget, divisor)
    folder = out or run_folder.default_folder(settings.home, identity)

    with run_folder.claimed(folder, identity, OUTPUTS):
        _require_unbroken_chain(folder)
        print(f"{start.data}\nprofile {settings.profile.name}, seed {settings.seed}, device {default_device()}")
        print(*notes, original_accuracy(start) if start.trained else "The model needs training first.", sep="\n")
        stages = _stages(start, settings, budget, divisor, folder)
        board = _export_and_score(stages, start.data, folder)
        write_report(folder, board, identity, stages, notes)
    return Run(folder, board, tuple(notes))


def _pruning_plan(start: StartingPoint, flops: float | str, divisor: int | None) -> tuple[float, int, list[str]]:
    """The budget, the divisor, and notes. What FastNAS cannot trace may cost the budget, but never the run."""
    model, data = start.model, start.data
    untraced = fastnas.untraced_layers(model) if isinstance(model, OwnNetwork) else []
    if not untraced:
        return *fastnas.plan(model, data, flops, divisor), []
    warnings.filterwarnings("ignore", r"\s*Found modules that cannot be traced")  # the note says so
    notes = [f"FastNAS cannot trace {', '.join(untraced)}, so the channels there stay as they are."]
    dense = count_flops(model, data.image_shape)
    budget, finest = flops_budget(flops, dense), fastnas.divisors(divisor)[-1]
    smallest = fastnas.smallest_flops(model, data, finest)
    if smallest >= dense:
        return dense, finest, [*notes, "That leaves nothing to prune, so the later stages get the whole network."]
    if smallest > budget:
        notes.append(
            f"The budget is raised from {in_millions(budget)} to {in_millions(smallest)} FLOPs, the least left."
        )
    return *fastnas.plan(model, data, max(budget, smallest), divisor), notes


def _identity(start: StartingPoint, settings: Settings, budget: float, divisor: int) -> dict[str, Any]:
    data, profile = start.data, settings.profile
    identity = {
        "dataset": data.name,
        "profile": profile.name,
        "seed": settings.seed,
        "flops": round(budget),
        "divisor": divisor,
        "model": start.name,
        **{
            name: getattr(profile, name).chosen() for name in ("baseline", "fine_tuning", "distillation", "int8_tuning")
        },
    }
    splits = (data.train, data.validation, data.test)
    pixels = digest({f"{index} {key}": each for index, split in enumerate(splits) for key, each in vars(split).items()})
    return identity | {"classes": data.classes, "images": pixels[:16]}


def _stages(
    start: StartingPoint, settings: Settings, budget: float, divisor: int, folder: Path
) -> dict[str, Checkpoint]:
    data, profile, seed = start.data, settings.profile, settings.seed
    stage = partial(_stage, folder, data, start.factory)

    def unchanged(model: nn.Module, recipe: Recipe | None, _resume_file: Path) -> Made:
        return model, recipe, {"seconds": 0.0, "images_seen": 0}

    if start.trained:
        baseline = stage("baseline", partial(unchanged, start.model, start.recipe))
    else:
        baseline = stage("baseline", partial(trained, start.model, data, profile.baseline, seed))
    if budget < count_flops(baseline.model, data.image_shape):
        pruned = stage("pruned", lambda _: searched(baseline, data, settings, budget, divisor, folder))
    else:
        pruned = stage("pruned", partial(unchanged, baseline.model, None))
    fine_tuned = stage("fine_tuned", partial(trained, pruned.model, data, profile.fine_tuning, seed))
    student = stage("distilled", partial(distilled, fine_tuned.model, baseline, data, profile.distillation, seed))
    int8 = stage("int8", partial(quantized, student, data, settings))
    return dict(zip(STAGES, (baseline, pruned, fine_tuned, student, int8), strict=True))


def _require_unbroken_chain(folder: Path) -> None:
    """A stage that is made again may come out differently, and then is not what the later ones were made from."""
    for earlier, later in pairwise(f"{stage}{SUFFIX}" for stage in STAGES):
        if (folder / later).exists() and not (folder / earlier).exists():
            raise CourseError(
                f"{folder} lacks {earlier}, from which its {later} was made.\n"
                "Put it back, or move the later stages away too so that they are made again."
            )


def _stage(
    folder: Path, data: ImageData, factory: Factory | None, name: str, make: Callable[[Path], Made]
) -> Checkpoint:
    """Always returns what the file holds, so that a resumed run starts each stage as an unbroken one does."""
    path, resume_file = folder / f"{name}{SUFFIX}", folder / f"{name}.state"
    if not path.exists():
        print(f"{name}: {'resuming' if resume_file.exists() else 'starting'}", flush=True)
        model, recipe, record = make(resume_file)
        record["validation_accuracy"] = accuracy(model, data.validation)
        save_checkpoint(model, path, data, recipe=recipe, record=record)
    checkpoint = load_checkpoint(path, data.name, factory=factory)
    resume_file.unlink(missing_ok=True)
    record = checkpoint.record
    print(
        f"{name}: {record['validation_accuracy']:.2f}% on validation, made in {duration(record['seconds'])}", flush=True
    )
    return checkpoint


def _export_and_score(stages: dict[str, Checkpoint], data: ImageData, folder: Path) -> Scoreboard:
    models = {name: stage.model for name, stage in stages.items()}
    files = {name: onnx_bytes(model, data.classes, data.image_shape) for name, model in models.items()}
    write_atomically(folder / "model.onnx", files[STAGES[-1]])
    seconds = {name: stage.record["seconds"] for name, stage in stages.items()}
    return score_files({**files, STAGES[-1]: folder / "model.onnx"}, models, data, seconds, batch_size=1)
