"""From a language model's name to its folder."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from course_utils._system import user_path
from course_utils._system.errors import resource_failures_explained
from course_utils._system.progress import Countdown
from course_utils.engine import run_folder
from course_utils.engine.outputs import Outputs
from course_utils.engine.report_files import FIGURES, PAGE
from course_utils.engine.shrinking.judging import chosen
from course_utils.engine.shrinking.ledger import LEDGER, WORK
from course_utils.engine.shrinking.targets import Targets
from course_utils.engine.shrinking_text.checkpoint import CHECKPOINT, write_checkpoint
from course_utils.engine.shrinking_text.inputs import ADDED_KEYS, Job, open_job
from course_utils.engine.shrinking_text.judging import MODEL, ORIGINAL, Judge
from course_utils.engine.shrinking_text.ledger import Ledger
from course_utils.engine.shrinking_text.original import export_checked
from course_utils.engine.shrinking_text.report import generate_samples, write_report
from course_utils.engine.shrinking_text.search import Search
from course_utils.engine.shrinking_text.store import Store
from course_utils.language.model import LanguageModel
from course_utils.profiles import Settings


@resource_failures_explained()
def shrink_language_model(
    name: str, data: object, targets: Targets, settings: Settings, out: str | Path | None, began: float
) -> tuple[Path, nn.Module, dict[str, Any]]:
    run_folder.prepare_folder(settings.home, out, data)
    job = open_job(name, data, settings.seed)
    if job.fingerprints["excerpts"] and _was_begun_on_the_whole_text(job, settings, out):
        job = open_job(name, data, settings.seed, whole_text=True)
    identity = {"command": "shrink", "dataset": job.text.name, "profile": settings.profile.name, "seed": settings.seed}
    identity |= job.fingerprints
    folder = run_folder.default_folder(settings.home, identity, ADDED_KEYS) if out is None else user_path(out)
    with (
        _checked_original(job, folder) as original,  # first, so that a model which is refused claims no folder
        run_folder.claimed(folder, identity, [MODEL, ORIGINAL, CHECKPOINT, FIGURES, PAGE, LEDGER, WORK]),
    ):
        outputs = Outputs(folder)
        outputs.require_unchanged([MODEL, ORIGINAL, FIGURES, PAGE])
        ledger = Ledger.open(folder, targets.minutes, job.model.matrices, original.stat().st_size)
        with outputs.file(ORIGINAL) as draft:
            shutil.move(original, draft)
        judge = Judge(job, ledger, Store(ledger.work, job.model), targets)
        with Countdown(60 * targets.minutes, began - ledger.seconds.get(json.dumps(asdict(targets)), 0)) as clock:
            windows = {part: getattr(job.text, part).tokens.numel() for part in ("calibration", "validation", "test")}
            clock.say(f"{job.text.name}: {', '.join(f'{count:,} {part}' for part, count in windows.items())} tokens")
            for note in job.notes:
                clock.say(note)
            search = Search(judge, clock, settings.seed)
            search.run()
            search.save()
            clock.doing("writing the report")
            best = chosen(judge.standings())
            for candidate in (judge.original, best.candidate):
                judge.score(candidate, "test")
            ledger.save()
            # First, or the original in llama.cpp and the checkpoint would be in memory together.
            samples = generate_samples(judge, best.candidate)
            with outputs.trainable(CHECKPOINT) as draft:
                network = write_checkpoint(judge, best.candidate, draft)
            with outputs.file(MODEL) as draft:
                shutil.copyfile(judge.file(best.candidate), draft)
            facts = {**identity, "seconds": clock.spent, "checkpoint": outputs.name_of(CHECKPOINT), "samples": samples}
            report = write_report(judge, best, search.is_out_of_time, facts, outputs)
    return folder, LanguageModel(network).eval(), report


@contextmanager
def _checked_original(job: Job, folder: Path) -> Iterator[Path]:
    """Export the original anew, on the disk that `folder` is on. A file from an earlier call is never trusted."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.is_dir())
    with tempfile.TemporaryDirectory(".draft", ".", nearest, ignore_cleanup_errors=True) as scratch:
        export_checked(job, Path(scratch, ORIGINAL))
        yield Path(scratch, ORIGINAL)


def _was_begun_on_the_whole_text(job: Job, settings: Settings, out: str | Path | None) -> bool:
    """Tell whether this job has a folder from release 2, whose windows came from all of a long text."""
    wanted = {"dataset": job.text.name, "seed": settings.seed, "weights": job.fingerprints["weights"]}
    for folder in (settings.home / "runs").glob("*") if out is None else [user_path(out)]:
        try:
            stored = dict(json.loads((folder / run_folder.MARKER).read_bytes())["settings"])
        except (OSError, ValueError, KeyError, TypeError):
            continue  # no run's folder, or one that is refused when it is claimed
        if wanted.items() <= stored.items() and not stored.get("excerpts"):
            return True
    return False
