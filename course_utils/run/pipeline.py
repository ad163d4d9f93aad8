"""The headless run: baseline, FastNAS, fine-tuning, distillation, int8, export and report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import nn

from course_utils.compression.budgets import flops_budget, in_millions
from course_utils.compression.model_optimizer import require_usable_torchprofile
from course_utils.data import ImageData
from course_utils.data.sources import is_own_folder, require_results_folder
from course_utils.lesson.scoreboard import Scoreboard
from course_utils.measure import accuracy, count_flops, layer_macs, weighted_layers
from course_utils.models import ResNet, VisionTransformer
from course_utils.profiles import Profile, Settings, read_settings
from course_utils.run.fitting import RECIPES, fitted_profile
from course_utils.run.inputs import Start, image_source, starting_point
from course_utils.run.pruning_plan import PruningPlan, pruning_plan
from course_utils.run.report import write_report
from course_utils.run.steps import STATE_SUFFIX, Engine, Step, scores_as_recorded
from course_utils.run.techniques import MODELOPT_FILE, distilled, narrowed, pruned, quantized, trained, unchanged
from course_utils.storage import checkpoints
from course_utils.storage.checkpoints import SUFFIX, Checkpoint, load_checkpoint
from course_utils.storage.export import onnx_bytes
from shrinker.core import user_path
from shrinker.core.devices import default_device
from shrinker.core.errors import resource_failures_explained
from shrinker.core.tensor_files import digest, read_tensors
from shrinker.folders import job_folder
from shrinker.folders.file_names import BASELINE, REPORT_FILES
from shrinker.folders.fingerprint import agrees_with_file
from shrinker.folders.outputs import RECORD, Outputs
from shrinker.layers.normalize import Normalize
from shrinker.layers.own import OwnNetwork
from shrinker.loading.classifiers.factories import Factory
from shrinker.loading.classifiers.normalization import Normalization, describe_normalization
from shrinker.loading.classifiers.original_checks import checked_start, require_better_than_chance
from shrinker.loading.classifiers.own_network import failures_explained
from shrinker.loading.classifiers.weights import Weights
from shrinker.loading.images.class_balance import with_rare_classes_protected

_REPEATS = "repeats_rare_classes"


@dataclass(frozen=True)
class Run:
    """A finished run. `board` scores each stage's ONNX file, and `notes` say what could not be done.

    If much accuracy was lost, overall or in one class, the last notes are warnings of that.
    """

    folder: Path = field(repr=False)
    board: Scoreboard
    notes: tuple[str, ...]


@resource_failures_explained()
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
    is_asked_for, flops = flops is not None, settings.profile.flops if flops is None else flops
    out = None if out is None else user_path(out)
    # What can be refused without the data comes first, because the data may need a download.
    default_device()
    require_usable_torchprofile()
    if model is None and images is None and not is_own_folder(settings.data):
        flops_budget(flops, count_flops(ResNet()))
    require_results_folder(settings.home, out, settings.data if images is None else None)

    start = starting_point(
        image_source(settings, images, image_size, classes, may_lack_labels=False),
        model,
        weights,
        factory,
        normalize,
        settings.seed,
    )
    start, normalization = _with_normalization(start, out)
    settings = replace(settings, profile=fitted_profile(settings.profile, start, effort, flip))
    plan = pruning_plan(start, flops, divisor, is_asked_for)
    if not isinstance(start.model, ResNet | VisionTransformer):
        onnx_bytes(start.model, image_shape=start.data.image_shape)  # better refused now than after the last stage
    identity = _identity(start, settings, _budget_as_first_counted(start, flops, plan.budget), plan.divisor)
    added = {_REPEATS: True, **job_folder.model_identity(start.model, start.data.image_shape)}
    identity |= added
    is_same_model = cache(partial(_was_made_from, start))
    folder = out or job_folder.default_folder(
        settings.home / "runs", settings.profile.name, identity, added, is_same_model
    )
    if start.trained and not (folder / job_folder.MARKER).exists():
        require_better_than_chance(start)
    training_data = with_rare_classes_protected(start.data)
    if _was_interrupted_without_repeats(folder):
        training_data = start.data
        del identity[_REPEATS]
    steps = _steps(start, settings.profile, plan)
    stage_files = [f"{step.name}{suffix}" for step in steps for suffix in (SUFFIX, STATE_SUFFIX)]
    results = [BASELINE, *REPORT_FILES]
    model_name = _model_name(model, start)

    with job_folder.claimed(folder, identity, [*stage_files, MODELOPT_FILE, *results, RECORD], is_same_model):
        will_prune = not (folder / f"pruned{SUFFIX}").exists()
        Outputs(folder).require_unchanged([*results, MODELOPT_FILE] if will_prune else results)
        print(f"{model_name} on {start.data}")
        print(f"profile {settings.profile.name}, seed {settings.seed}, device {default_device()}")
        print(*plan.notes, normalization, _original_accuracy(start), sep="\n")
        engine = Engine(folder, training_data, settings.profile, settings.seed, start.factory)
        with failures_explained(start.model):
            stages = engine.run(steps, start.model, start.recipe)
        notes = [*plan.notes, *_stage_notes(stages, plan.budget)]
        targets = {"flops_budget": round(plan.budget), "channel_divisor": plan.divisor}
        report = write_report(
            engine, stages, targets, notes, model_name=model_name, normalization=normalization, framing=start.framing
        )
    print(*notes[len(plan.notes) :], *report.file_notes, report.worst_class, *report.warnings, sep="\n")
    return Run(folder, report.board, (*notes, *report.file_notes, *report.warnings))


def _with_normalization(start: Start, out: Path | None) -> tuple[Start, str]:
    """Return `start` with the normalisation that the run will use, and sentences that name it."""
    notes: list[str] = []
    if start.trained:
        if out and _was_begun_with(start, out):  # its stages hold that normalisation, so there is no choice left
            start = replace(start, guesses_normalization=False)
        start, notes = checked_start(start)
    layer = next((layer for layer in start.model.modules() if isinstance(layer, Normalize)), None)
    if not notes and layer is not None:
        notes = [f"The model's input is normalised with {describe_normalization(layer)}."]
    return start, " ".join(notes)


def _was_begun_with(start: Start, folder: Path) -> bool:
    """Return whether the folder's baseline has the very weights and normalisation of `start`."""
    baseline = folder / f"baseline{SUFFIX}"
    if not (start.guesses_normalization and (folder / job_folder.MARKER).exists() and baseline.exists()):
        return False
    tensors, _ = read_tensors(baseline, checkpoints.KIND, checkpoints.FORMAT)
    return digest(tensors) == digest(start.model.state_dict())


def _was_interrupted_without_repeats(folder: Path) -> bool:
    """Return whether release 1 or 2 left a training under way. It can go on only with the images that it began with."""
    is_under_way = (folder / job_folder.MARKER).exists() and any(folder.glob(f"*{STATE_SUFFIX}"))
    return is_under_way and _REPEATS not in job_folder.stored_settings(folder)


def _was_made_from(start: Start, folder: Path) -> bool:
    """Return whether today's factory rebuilds the network that release 1 or 2 ran in `folder`."""
    if not (folder / f"baseline{SUFFIX}").exists():
        return True
    baseline = load_checkpoint(folder / f"baseline{SUFFIX}", factory=start.factory)
    if (folder / BASELINE).exists():
        return agrees_with_file(baseline.model, folder / BASELINE, start.data.image_shape)
    return scores_as_recorded(baseline, start.data)


def _model_name(model: object, start: Start) -> str:
    """Return the name that the user knows the model by, without the folders of this computer."""
    if isinstance(start.model, OwnNetwork):
        return start.model.source
    return start.name if model is None else Path(str(model)).name


def _original_accuracy(start: Start) -> str:
    if not start.trained:
        return "The model needs training first."
    validation = start.data.validation
    score = accuracy(start.model, validation)
    return f"Before any compression, the model scores {score:.2f}% on {len(validation):,} validation images."


def _stage_notes(stages: Mapping[str, Checkpoint], budget: float) -> list[str]:
    """Return what the stages noted. That is stored in their files, so a resumed run says the same."""
    notes = [note for stage in stages.values() for note in stage.record.get("notes", ())]
    if (reached := count_flops(stages["pruned"].model, stages["pruned"].image_shape)) > budget:
        notes.append(f"Pruning reached {in_millions(reached)} FLOPs, and not {in_millions(budget)}.")
    return notes


def _steps(start: Start, profile: Profile, plan: PruningPlan) -> list[Step]:
    pruning = Step("pruned", pruned, {"flops": plan.budget, "divisor": plan.divisor})
    if count_flops(start.model, start.data.image_shape) <= plan.budget:
        pruning = Step("pruned", unchanged)
    elif not plan.by_fastnas:
        pruning = Step("pruned", narrowed, {"flops": plan.budget})
    return [
        Step("baseline", unchanged) if start.trained else Step("baseline", trained, {"recipe": profile.baseline}),
        pruning,
        Step("fine_tuned", trained, {"recipe": profile.fine_tuning}),
        Step("distilled", distilled, {"teacher": "baseline", "recipe": profile.distillation}),
        Step("int8", quantized, {"recipe": profile.int8_tuning}),
    ]


def _budget_as_first_counted(start: Start, flops: float | str, budget: float) -> float:
    """Run folders of format 1 are known by a share of the FLOPs in `nn.Conv2d` and `nn.Linear` alone."""
    macs = layer_macs(start.model, start.data.image_shape)
    dense, counted = 2 * sum(macs.values()), 2 * sum(macs[name] for name in weighted_layers(start.model))
    is_share = str(flops).strip().endswith("%") and budget == flops_budget(flops, dense)
    return counted if budget == dense else flops_budget(flops, counted) if is_share and counted else budget


def _identity(start: Start, settings: Settings, budget: float, divisor: int) -> dict[str, Any]:
    data, profile = start.data, settings.profile
    identity = {
        "dataset": data.name,
        "profile": profile.name,
        "seed": settings.seed,
        "flops": round(budget),
        "divisor": divisor,
        "model": start.name,
        **{name: getattr(profile, name).chosen() for name in RECIPES},
    }
    return identity | job_folder.data_identity(data)
