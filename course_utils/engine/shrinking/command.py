"""`shrink`, from its arguments to its folder."""

import copy
import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from course_utils._system import user_path
from course_utils._system.devices import default_device
from course_utils._system.errors import resource_failures_explained
from course_utils._system.progress import Countdown
from course_utils.data import ImageData
from course_utils.engine import run_folder
from course_utils.engine.normalization import Normalization
from course_utils.engine.outputs import RECORD, Outputs
from course_utils.engine.report_files import MODEL, ORIGINAL, REPORT_FILES
from course_utils.engine.shrinking import migration
from course_utils.engine.shrinking.drop_in import in_place_of
from course_utils.engine.shrinking.inputs import checked_original, trained_start
from course_utils.engine.shrinking.judging import Judge, chosen
from course_utils.engine.shrinking.ledger import LEDGER, WORK, Candidate, Effort, Ledger
from course_utils.engine.shrinking.pace import Pace
from course_utils.engine.shrinking.report import write_report
from course_utils.engine.shrinking.search import Search
from course_utils.engine.shrinking.targets import Targets, checked_targets
from course_utils.engine.shrinking.wording import described
from course_utils.engine.shrinking_text.command import shrink_language_model
from course_utils.engine.shrinking_text.inputs import is_language_model, refuse_image_flags
from course_utils.engine.starting_point import StartingPoint
from course_utils.engine.weights import Weights
from course_utils.layers.own import OwnNetwork
from course_utils.profiles import Settings, read_settings
from course_utils.storage.checkpoints import SUFFIX, save_checkpoint
from course_utils.storage.export import onnx_bytes
from course_utils.storage.factories import Factory, source_of

CHECKPOINT = f"model{SUFFIX}"


@dataclass(frozen=True, repr=False)
class Shrunk:
    """What `shrink` found. `report` is report.json.

    `model` is the float network that model.onnx was made from. If a module was passed in, it takes and gives what that
    one did. Otherwise it takes what model.onnx does. For text it has the values that model.gguf holds.
    """

    folder: Path
    met: bool
    model: nn.Module = field(compare=False)
    report: dict[str, Any]

    def __repr__(self) -> str:
        return "\n".join(
            [self.report["answer"], self.report["certainty"], *self.report["advice"], *self.report["notes"]]
        )


def shrink(
    model: Factory | Path | nn.Module,
    data: ImageData | str | Path | Iterable[Any] | None = None,
    *,
    max_drop: float | None = None,
    speedup: float | None = None,
    latency: float | None = None,
    size: int | str | None = None,
    batch: int = 1,
    threads: int = 1,
    minutes: float = 20,
    weights: Weights | None = None,
    factory: Factory | None = None,
    normalize: str | Normalization | None = None,
    image_size: int | None = None,
    classes: Sequence[str] | None = None,
    flip: bool = True,
    profile: str | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    home: str | Path | None = None,
) -> Shrunk:
    """Search for the model that meets the targets and loses at most `max_drop` points. The command is this function.

    With targets, the result is the most accurate model that meets them, and with none the fastest. `data` may also
    be a DataLoader, or a tuple of them: training, validation and test. A later call reuses what this one made.
    For a language model, `data` is a text file or a folder of them, and `max_drop` is in percent of perplexity.
    """
    began, asked = time.monotonic(), (max_drop, speedup, latency, size, batch, threads, minutes)
    targets = checked_targets(*asked)
    with resource_failures_explained():
        if is_language_model(model):
            for_images: dict[str, Any] = {
                "weights": weights,
                "factory": factory,
                "normalize": normalize,
                "image-size": image_size,
            }
            for_images |= {"classes": classes, "batch": batch if batch > 1 else None, "no-flip": None if flip else True}
            refuse_image_flags(for_images)
            settings = read_settings(profile=profile, seed=seed, home=home)
            targets = checked_targets(*asked, usual_drop=10)
            folder, network, report = shrink_language_model(str(model), data, targets, settings, out, began)
            return Shrunk(folder, report["met"], network, report)
        source = data if isinstance(data, str | Path) else None
        settings = read_settings(profile=profile, data=source, seed=seed, home=home)
        default_device()
        run_folder.prepare_folder(settings.home, out, settings.data if source or data is None else None)
        start = trained_start(settings, model, data, weights, factory, normalize, image_size, classes)
        result = _shrink_classifier(start, _title_of(model), targets, settings, flip, out, began)
    if isinstance(model, nn.Module) and isinstance(result.model, OwnNetwork):
        return replace(result, model=in_place_of(model, result.model))
    return result


def _title_of(model: Factory | Path | nn.Module) -> str:
    """Return the name that the user knows the model by, without the folders of this computer."""
    if isinstance(model, nn.Module):
        return type(model).__name__
    return source_of(str(model) if isinstance(model, Path) else model)


def _shrink_classifier(
    start: StartingPoint,
    title: str,
    targets: Targets,
    settings: Settings,
    flip: bool,
    out: str | Path | None,
    began: float,
) -> Shrunk:
    start, notes = checked_original(start)
    images = replace(start.data, classes=start.data.classes or start.labels)
    identity = {"command": "shrink", "dataset": images.name, "profile": settings.profile.name, "seed": settings.seed}
    identity |= {"model": start.name, **run_folder.data_identity(start.data)}
    added = {"labels": images.classes, "flip": flip, **run_folder.model_identity(start.model, images.image_shape)}
    identity |= added
    is_same_job = partial(migration.is_same_job, start.model, images.classes, images.image_shape, flip)
    folder = run_folder.default_folder(settings.home, identity, added, is_same_job) if out is None else user_path(out)
    exported, exporting = None, time.monotonic()
    if not (folder / LEDGER).exists():  # a network that cannot be exported claims no folder
        exported = onnx_bytes(start.model, images.classes, images.image_shape)

    with run_folder.claimed(folder, identity, [*REPORT_FILES, ORIGINAL, CHECKPOINT, LEDGER, WORK, RECORD], is_same_job):
        Outputs(folder).require_unchanged([*REPORT_FILES, ORIGINAL])
        ledger = Ledger.open(folder)
        if exported and not ledger.candidates:
            ledger.add(Candidate(0, 0, [], len(exported), False, seconds=time.monotonic() - exporting), exported)
        del exported
        judge = Judge(ledger, images, targets, labelled=bool(start.data.classes))
        effort = ledger.efforts.setdefault(json.dumps(asdict(targets)), Effort())
        with Countdown(60 * targets.minutes, began - effort.seconds) as clock:
            search = Search(start, settings, Pace(judge, clock), effort, flip)
            notes = _score_the_original(search, notes)
            if not effort.is_finished:
                search.run()
            clock.doing("writing the report")
            best = chosen(judge.standings())
            network = copy.deepcopy(search.network(best.candidate))
            outputs = Outputs(folder)
            outputs.adopt(CHECKPOINT, partial(migration.is_untouched_checkpoint, start.model, ledger))
            with outputs.trainable(CHECKPOINT) as draft:
                save_checkpoint(network, draft, images, record={"steps": best.candidate.steps})
            outputs.write(MODEL, ledger.file(best.candidate).read_bytes())
            facts = {**identity, "model": title, "checkpoint": outputs.name_of(CHECKPOINT), "seconds": effort.seconds}
            report = write_report(judge, best, start.framing, notes, facts, outputs)
            ledger.save()
    return Shrunk(folder, report["met"], network, report)


def _score_the_original(search: Search, notes: Sequence[str]) -> list[str]:
    """Returns the notes that the user should read before trusting anything else."""
    judge, pace, whole = search.judge, search.pace, search.judge.data
    pace.clock.doing("scoring the original")
    pace.fit_scoring(is_new_request=not search.effort.seconds)
    notes = list(notes)
    if len(judge.data.validation) + len(judge.data.test) < len(whole.validation) + len(whole.test):
        notes.append("There was not time to score all the validation and test images, so the first were used.")
    pace.clock.say(f"{judge.data}{'' if judge.labelled else ', without labels'}")
    for line in (described(judge.standing(judge.ledger.candidates[0]), judge), *notes):
        pace.clock.say(line)
    judge.logits(judge.ledger.candidates[0], "test")  # now, so that the clock knows of it
    return notes
