"""The files that a run ends with: model.onnx, report.json for programs and report.html for people."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from course_utils.lesson.scoreboard import Scoreboard, score_files
from course_utils.measure import weighted_layers
from course_utils.plots.charts import scores_png
from course_utils.run.losses import class_scores, heavy_class_loss, heavy_loss
from course_utils.run.steps import StepRunner
from course_utils.storage.checkpoints import Checkpoint
from course_utils.storage.export import onnx_bytes
from shrinker.core.environment import hardware, versions
from shrinker.core.sections import Section
from shrinker.core.tables import Table
from shrinker.folders.file_names import BASELINE, MODEL, REPORT_JSON, REPORT_PAGE, TRY_PAGE
from shrinker.folders.outputs import Outputs
from shrinker.loading.images.image_files import CENTRAL_SQUARE, Framing
from shrinker.report.page import page_html
from shrinker.runtimes.onnx.session import OnnxModel
from shrinker.tasks.classification.class_scores import ClassScore, largest_class_loss
from shrinker.tasks.classification.try_page import INVITATION, try_page_html

FORMAT = 1
_TARGETS = {"flops_budget": "FLOPs at most", "channel_divisor": "channels in multiples of"}


class _StageBoard(Scoreboard):
    """A scoreboard whose table marks the row that is model.onnx."""

    def table(self, *, costs: bool = True) -> Table:
        table = super().table(costs=costs)
        *earlier, (name, *cells) = table.rows
        return replace(table, rows=[*earlier, (f"{name} ({MODEL})", *cells)])


@dataclass(frozen=True)
class Report:
    """What the console shows of a report. `file_notes` tell of files that were moved aside."""

    board: Scoreboard
    worst_class: str
    warnings: list[str]
    file_notes: list[str]


def write_report(
    runner: StepRunner,
    stages: Mapping[str, Checkpoint],
    targets: Mapping[str, float],
    notes: Sequence[str],
    *,
    model_name: str,
    normalization: str,
    framing: Framing = CENTRAL_SQUARE,
) -> Report:
    """Score every stage as an ONNX file, and write the first, the last and the reports."""
    data = runner.data
    models = {name: stage.model for name, stage in stages.items()}
    files = {name: onnx_bytes(model, data.classes, data.image_shape) for name, model in models.items()}
    exported = list(files.values())
    first, last = exported[0], exported[-1]
    seconds = {name: stage.record["seconds"] for name, stage in stages.items()}
    board = _StageBoard(**vars(score_files(files, models, data, seconds, batch_size=1)))
    classes = class_scores(OnnxModel(first), OnnxModel(last), data)
    warnings = [*heavy_loss(board), *heavy_class_loss(classes)]
    report = {
        "format": FORMAT,
        "model": model_name,
        "dataset": data.name,
        "warnings": warnings,
        "profile": runner.profile.name,
        "seed": runner.seed,
        **targets,
        "classes": data.classes,
        "image_shape": data.image_shape,
        "normalization": normalization,
        "notes": notes,
        "test_images": board.test_images,
        "method": board.method,
        "hardware": hardware(),
        "versions": versions(),
        "stages": [
            asdict(score) | {key: stages[score.name].record[key] for key in ("validation_accuracy", "images_seen")}
            for score in board.scores
        ],
        "class_scores": [asdict(score) for score in classes],
    }
    try_page = try_page_html({"Original": BASELINE, "Compressed": MODEL}, data.classes, data.image_shape, framing)
    contents = {
        BASELINE: first,
        MODEL: last,
        TRY_PAGE: try_page.encode(),
        REPORT_JSON: f"{json.dumps(report, indent=2)}\n".encode(),
        REPORT_PAGE: _page(report, targets, board, stages, classes).encode(),
    }
    outputs = Outputs(runner.folder)
    outputs.require_unchanged(contents)  # all of them first, so that a report never describes another model.onnx
    for name, content in contents.items():
        outputs.write(name, content)
    return Report(board, largest_class_loss(classes), warnings, outputs.notes)


def _page(
    report: Mapping[str, Any],
    targets: Mapping[str, float],
    board: Scoreboard,
    stages: Mapping[str, Checkpoint],
    classes: Sequence[ClassScore],
) -> str:
    """Return the content of report.html. It opens with a warning, if there is one."""
    first, last = board.scores[0], board.scores[-1]
    result = (
        f"model.onnx scores {last.test_accuracy:.2f}% on the test set, against the baseline's "
        f"{first.test_accuracy:.2f}%. It has {last.flops / first.flops:.0%} of the baseline's FLOPs and "
        f"{last.bytes / first.bytes:.0%} of its bytes, and takes {last.latency_ms / first.latency_ms:.0%} of its time. "
        f"{largest_class_loss(classes)}"
    )
    paragraphs: list[str] = [*report["warnings"], result, *report["notes"]]
    summary, *opening = paragraphs
    caveat = (
        "This is one seed, and the baseline had none of the extra training, so not every gap is due to compression."
    )
    shape = " × ".join(map(str, report["image_shape"]))
    input_format = (
        f"The files take RGB images of {shape}, with values in [0, 1]. The normalisation is inside the files."
    )
    facts = {
        "model": report["model"],
        "profile": report["profile"],
        "seed": report["seed"],
        **{_TARGETS.get(name, name): f"{value:,}" for name, value in targets.items()},
        "hardware": report["hardware"],
        **report["versions"],
    }
    settings = Table(f"The settings of this run on {board.dataset}", ("setting", "value"), list(facts.items()))
    sections = [
        Section(paragraphs=opening),
        Section(heading="The stages", picture=scores_png(board), tables=[_stage_table(board)], paragraphs=[caveat]),
        Section(heading="The classes", tables=[_class_table(classes)]),
        Section(heading="The input", paragraphs=[input_format, report["normalization"]]),
        INVITATION,
        Section(heading="What was pruned", tables=[_width_table(stages)]),
        Section(heading="How it was made", tables=[settings]),
    ]
    return page_html(f"Compression report: {report['model']} on {board.dataset}", summary, sections)


def _stage_table(board: Scoreboard) -> Table:
    """Return the board's table without one column, so that it fits the page. report.json has them all."""
    table = board.table()
    kept = [index for index, name in enumerate(table.header) if name != "non-zero weights"]
    rows = [[row[index] for index in kept] for row in table.rows]
    return Table(table.caption, [table.header[index] for index in kept], rows)


def _class_table(classes: Sequence[ClassScore]) -> Table:
    def percent(right: int, images: int) -> str:
        return f"{right / images:.1%}" if images else ""

    rows = [
        (score.name, logit, score.images, percent(score.before, score.images), percent(score.after, score.images))
        for logit, score in enumerate(classes)
    ]
    return Table("Each class's test accuracy", ("class", "logit", "test images", BASELINE, MODEL), rows)


def _width_table(stages: Mapping[str, Checkpoint]) -> Table:
    """Return the output channels of each narrowed layer, in the first stage and in the last."""
    layers = [weighted_layers(stage.model) for stage in stages.values()]
    before = {name: len(layer.weight) for name, layer in layers[0].items()}
    after = {name.removeprefix("steps."): len(layer.weight) for name, layer in layers[-1].items()}  # int8's prefix
    rows = [(name, width, after[name]) for name, width in before.items() if after.get(name, width) != width]
    return Table("Output channels of the layers that were narrowed", ("layer", "before", "after"), rows)
