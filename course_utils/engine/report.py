"""A run's results: report.json for programs, and a self-contained report.html for people."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from html import escape
from pathlib import Path
from typing import Any

from course_utils._system.environment import hardware, versions
from course_utils._system.files import write_atomically
from course_utils.lesson.scoreboard import Scoreboard
from course_utils.lesson.tables import Table
from course_utils.measure import weighted_layers
from course_utils.plots.charts import scores_png
from course_utils.storage.checkpoints import Checkpoint

FORMAT = 1

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
       color: #222; background: white; }
section { overflow-x: auto; margin: 1.5rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
caption { color: #555; padding-bottom: 0.4rem; }
th, td { padding: 0.3rem 0.7rem; border-bottom: 1px solid #ddd; white-space: nowrap; }
img { max-width: 100%; }
"""


def write_report(
    folder: Path, board: Scoreboard, settings: Mapping[str, Any], stages: Mapping[str, Checkpoint], notes: Sequence[str]
) -> None:
    report = {
        "format": FORMAT,
        "dataset": board.dataset,
        "profile": settings["profile"],
        "seed": settings["seed"],
        "flops_budget": settings["flops"],
        "channel_divisor": settings["divisor"],
        "classes": settings["classes"],
        "image_shape": stages["baseline"].image_shape,
        "notes": notes,
        "test_images": board.test_images,
        "method": board.method,
        "hardware": hardware(),
        "versions": versions(),
        "stages": [
            asdict(score) | {key: stages[score.name].record[key] for key in ("validation_accuracy", "images_seen")}
            for score in board.scores
        ],
    }
    write_atomically(folder / "report.json", f"{json.dumps(report, indent=2)}\n".encode())
    write_atomically(folder / "report.html", _page(report, board, stages).encode())


def _page(report: Mapping[str, Any], board: Scoreboard, stages: Mapping[str, Checkpoint]) -> str:
    first, last = board.scores[0], board.scores[-1]
    title = escape(f"Compression report: {board.dataset}")
    summary = (
        f"model.onnx scores {last.test_accuracy:.2f}% on the test set, against the baseline's "
        f"{first.test_accuracy:.2f}%. It has {last.flops / first.flops:.0%} of the baseline's FLOPs and "
        f"{last.bytes / first.bytes:.0%} of its bytes, and takes {last.latency_ms / first.latency_ms:.0%} of its time. "
        "This is one seed, and the baseline had none of the extra training, so not every gap is due to compression."
    )
    png, alt = scores_png(board)
    facts = {
        "profile": report["profile"],
        "seed": report["seed"],
        "budget": f"{report['flops_budget'] / 1e6:.1f}M FLOPs, channels in multiples of {report['channel_divisor']}",
        "input": " × ".join(map(str, report["image_shape"])) + ", RGB in [0, 1]",
        "hardware": report["hardware"],
        **report["versions"],
    }
    sections = (
        f'<img alt="{escape(alt)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">',
        board._repr_html_(),
        *(f"<p>{escape(note)}</p>" for note in report["notes"]),
        _widths(board.dataset, stages)._repr_html_(),
        Table(
            "The classes", ("class", "logit"), [(name, at) for at, name in enumerate(report["classes"])]
        )._repr_html_(),
        Table(f"How this run on {board.dataset} was made", ("setting", "value"), list(facts.items()))._repr_html_(),
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><title>{title}</title>'
        f"<style>{_STYLE}</style></head>\n<body><h1>{title}</h1><p>{escape(summary)}</p>\n"
        + "\n".join(f"<section>{section}</section>" for section in sections)
        + "</body></html>\n"
    )


def _widths(dataset: str, stages: Mapping[str, Checkpoint]) -> Table:
    before, after = (weighted_layers(stages[name].model) for name in ("baseline", "pruned"))
    widths = [(name, len(layer.weight), len(after[name].weight)) for name, layer in before.items()]
    narrowed = [row for row in widths if row[1] != row[2]]
    return Table(
        f"Output channels of the layers that were narrowed ({dataset})", ("layer", "before", "after"), narrowed
    )
