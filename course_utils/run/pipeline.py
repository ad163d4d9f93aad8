"""The headless run: baseline, FastNAS, fine-tuning, distillation, int8, export and report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from torch import nn

from course_utils.compression.budgets import flops_budget, in_millions
from course_utils.compression.model_optimizer import require_usable_torchprofile
from course_utils.data import ImageData
from course_utils.data.sources import is_own_folder, require_results_folder
from course_utils.lesson.scoreboard import Scoreboard
from course_utils.measure import accuracy, count_flops
from course_utils.models import ResNet, VisionTransformer
from course_utils.profiles import Profile, Settings, read_settings
from course_utils.run import migration, techniques
from course_utils.run.fitting import RECIPES, fitted_profile
from course_utils.run.inputs import Start, image_source, starting_point, title_of
from course_utils.run.pruning_plan import PruningPlan, pruning_plan
from course_utils.run.report import write_report
from course_utils.run.steps import STATE_SUFFIX, Step, StepRunner
from course_utils.run.techniques import MODELOPT_FILE
from course_utils.storage.checkpoints import SUFFIX, Checkpoint
from course_utils.storage.export import onnx_bytes
from shrinker.core import user_path
from shrinker.core.devices import default_device
from shrinker.core.errors import resource_failures_explained
from shrinker.folders import job_folder
from shrinker.folders.file_names import BASELINE, REPORT_FILES
from shrinker.folders.identity import data_identity, model_identity
from shrinker.folders.outputs import RECORD, Outputs
from shrinker.layers.normalize import Normalize
from shrinker.layers.own import OwnNetwork
from shrinker.loading.classifiers.factories import Factory
from shrinker.loading.classifiers.normalization import Normalization, describe_normalization
from shrinker.loading.classifiers.original_checks import checked_start, require_better_than_chance
from shrinker.loading.classifiers.own_network import failures_explained
from shrinker.loading.classifiers.weights import Weights
from shrinker.loading.images.class_balance import with_rare_classes_protected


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
    training, and the same call resumes an interrupted run.
    """
    images = data if isinstance(data, ImageData) else None
    settings = read_settings(profile=profile, data=None if isinstance(data, ImageData) else data, seed=seed, home=home)
    is_users_budget = flops is not None
    flops = settings.profile.flops if flops is None else flops
    out = None if out is None else user_path(out)
    # What can be refused without the data comes first, because the data may need a download.
    default_device()
    require_usable_torchprofile()
    if model is None and images is None and not is_own_folder(settings.data):
        flops_budget(flops, count_flops(ResNet()))
    require_results_folder(settings.home, out, settings.data if images is None else None)

    source = image_source(settings, images, image_size, classes, may_lack_labels=False)
    start = starting_point(source, model, weights, factory, normalize, settings.seed)
    start, normalization = _with_normalization(start, out)
    settings = replace(settings, profile=fitted_profile(settings.profile, start, effort, flip))
    plan = pruning_plan(start, flops, divisor, is_users_budget)
    if not isinstance(start.model, ResNet | VisionTransformer):
        onnx_bytes(start.model, image_shape=start.data.image_shape)  # better refused now than after the last stage

    is_same_model = cache(partial(migration.was_made_from, start))
    folder, identity = _folder_and_identity(start, settings, flops, plan, out, is_same_model)
    if start.trained and not (folder / job_folder.MARKER).exists():
        require_better_than_chance(start)
    repeats_rare_classes = migration.REPEATS_RARE_CLASSES in identity
    training_data = with_rare_classes_protected(start.data) if repeats_rare_classes else start.data
    steps = _steps(start, settings.profile, plan)
    stage_files = [f"{step.name}{suffix}" for step in steps for suffix in (SUFFIX, STATE_SUFFIX)]
    results = [BASELINE, *REPORT_FILES]
    given_name = start.name if model is None else title_of(model)
    model_name = start.model.source if isinstance(start.model, OwnNetwork) else given_name

    with job_folder.claimed(folder, identity, [*stage_files, MODELOPT_FILE, *results, RECORD], is_same_model):
        will_prune = not (folder / f"pruned{SUFFIX}").exists()
        Outputs(folder).require_unchanged([*results, MODELOPT_FILE] if will_prune else results)
        print(f"{model_name} on {start.data}")
        print(f"profile {settings.profile.name}, seed {settings.seed}, device {default_device()}")
        print(*plan.notes, normalization, _describe_accuracy(start), sep="\n")
        runner = StepRunner(folder, training_data, settings.profile, settings.seed, start.factory)
        with failures_explained(start.model):
            stages = runner.run(steps, start.model, start.recipe)
        stage_notes = _stage_notes(stages, plan.budget)
        notes = [*plan.notes, *stage_notes]
        targets = {"flops_budget": round(plan.budget), "channel_divisor": plan.divisor}
        report = write_report(
            runner, stages, targets, notes, model_name=model_name, normalization=normalization, framing=start.framing
        )
    # The plan's notes were printed at the start.
    print(*stage_notes, *report.file_notes, report.worst_class, *report.warnings, sep="\n")
    return Run(folder, report.board, (*notes, *report.file_notes, *report.warnings))


def _with_normalization(start: Start, out: Path | None) -> tuple[Start, str]:
    """Return `start` with the normalisation that the run will use, and sentences that name it."""
    notes: list[str] = []
    if start.trained:
        # The stages of a begun run hold its normalisation, so there is no choice left.
        if out and start.guesses_normalization and migration.was_begun_with(start, out):
            start = replace(start, guesses_normalization=False)
        start, notes = checked_start(start)
    layer = next((layer for layer in start.model.modules() if isinstance(layer, Normalize)), None)
    if not notes and layer is not None:
        notes = [f"The model's input is normalised with {describe_normalization(layer)}."]
    return start, " ".join(notes)


def _describe_accuracy(start: Start) -> str:
    """Return a sentence about the model's accuracy before compression."""
    if not start.trained:
        return "The model needs training first."
    validation = start.data.validation
    score = accuracy(start.model, validation)
    return f"Before any compression, the model scores {score:.2f}% on {len(validation):,} validation images."


def _stage_notes(stages: Mapping[str, Checkpoint], budget: float) -> list[str]:
    """Return what the stages noted. That is stored in their files, so a resumed run says the same."""
    notes = [note for stage in stages.values() for note in stage.record.get("notes", ())]
    reached = count_flops(stages["pruned"].model, stages["pruned"].image_shape)
    if reached > budget:
        notes.append(f"Pruning reached {in_millions(reached)} FLOPs, and not {in_millions(budget)}.")
    return notes


def _steps(start: Start, profile: Profile, plan: PruningPlan) -> list[Step]:
    """Return the five stages of a run."""
    baseline = Step("baseline", techniques.train_on_labels, {"recipe": profile.baseline})
    if start.trained:
        baseline = Step("baseline", techniques.keep_unchanged)
    if count_flops(start.model, start.data.image_shape) <= plan.budget:
        pruning = Step("pruned", techniques.keep_unchanged)
    elif plan.by_fastnas:
        pruning = Step("pruned", techniques.prune_channels, {"flops": plan.budget, "divisor": plan.divisor})
    else:
        pruning = Step("pruned", techniques.prune_by_least_squares, {"flops": plan.budget})
    return [
        baseline,
        pruning,
        Step("fine_tuned", techniques.train_on_labels, {"recipe": profile.fine_tuning}),
        Step("distilled", techniques.distill_from_stage, {"teacher": "baseline", "recipe": profile.distillation}),
        Step("int8", techniques.quantize_to_int8, {"recipe": profile.int8_tuning}),
    ]


def _folder_and_identity(
    start: Start,
    settings: Settings,
    flops: float | str,
    plan: PruningPlan,
    out: Path | None,
    is_same_model: job_folder.ModelCheck,
) -> tuple[Path, migration.Identity]:
    """Return the run's folder, and the settings that tell this run from any other."""
    profile = settings.profile
    # These stay out of the hash in the folder's name, because earlier releases lack them.
    added = {migration.REPEATS_RARE_CLASSES: True, migration.COUNTS_ALL_FLOPS: True}
    added |= model_identity(start.model, start.data.image_shape)
    identity = {
        "dataset": start.data.name,
        "profile": profile.name,
        "seed": settings.seed,
        "flops": round(plan.budget),
        "divisor": plan.divisor,
        "model": start.name,
        **{name: getattr(profile, name).chosen() for name in RECIPES},
        **data_identity(start.data),
        **added,
    }

    def folder_of(identity: migration.Identity) -> Path:
        return out or job_folder.default_folder(settings.home / "runs", profile.name, identity, added, is_same_model)

    identity = migration.with_stored_budget(identity, folder_of, start, flops, plan.budget)
    folder = folder_of(identity)
    if migration.was_interrupted_without_repeats(folder):
        del identity[migration.REPEATS_RARE_CLASSES]
    return folder, identity
