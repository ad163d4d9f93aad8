"""What a search ends in: report.json for programs, and report.html for people."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from html import escape
from typing import Any

from course_utils._system.environment import hardware, versions
from course_utils.data._readers.image_files import Framing
from course_utils.engine.outputs import Outputs
from course_utils.engine.page import page_html, paragraphs, picture
from course_utils.engine.report_files import FIGURES, MODEL, ORIGINAL, PAGE, TRIAL
from course_utils.engine.shrinking.answer import advice, answer, certainty, interval, missed
from course_utils.engine.shrinking.judging import Judge, Standing
from course_utils.engine.shrinking.targets import in_bytes
from course_utils.engine.trial import INVITATION, trial_html
from course_utils.engine.usage import usage_lines
from course_utils.lesson.tables import Table
from course_utils.plots.candidates import candidates_png

FORMAT = 1


def write_report(
    judge: Judge, best: Standing, framing: Framing, notes: Sequence[str], facts: Mapping[str, Any], outputs: Outputs
) -> dict[str, Any]:
    data, ledger, standings = judge.data, judge.ledger, judge.standings()
    score = "accuracy" if judge.labelled else "agreement"

    def entry(standing: Standing, tested: bool = False) -> dict[str, Any]:
        candidate = standing.candidate
        cause, _ = judge.binding_limit(candidate)
        return {
            "number": candidate.number,
            "steps": candidate.steps,
            "bytes": candidate.bytes,
            "latency_ms": standing.ms,
            f"validation_{score}": judge.accuracy(candidate),
            "estimated_drop": standing.drop.points,
            "drop_interval": list(interval(judge, standing)),
            "kl_divergence": standing.divergence,
            "within_max_drop": standing.accepted,
            "rejected_for": None if standing.accepted else cause,
        } | ({f"test_{score}": judge.accuracy(candidate, "test")} if tested else {})

    page = trial_html({"Original": ORIGINAL, "Compressed": MODEL}, data.classes, data.image_shape, framing)
    outputs.write(TRIAL, page.encode())
    used = {*ledger.used, *(each["technique"] for each in best.candidate.steps)}
    failures = missed(judge, best)
    report = {
        "format": FORMAT,
        "targets": asdict(judge.targets),
        "met": not failures,
        "missed": list(failures),
        "answer": answer(judge, best),
        "certainty": certainty(judge, best),
        "advice": advice(judge, best, facts["profile"]),
        "original": entry(standings[0], tested=True),
        "chosen": entry(best, tested=True),
        "candidates": [entry(each) for each in standings[1:]],
        "skipped": {lever: reason for lever, reason in ledger.skipped.items() if lever not in used},
        "notes": [*notes, *outputs.notes],
        "by_class": _by_class(judge, best),
        "score": score,
        "validation_images": len(data.validation),
        "validation_views": judge.views,
        "test_images": len(data.test),
        "image_shape": list(data.image_shape),
        "classes": list(data.classes),
        "usage": usage_lines(data.image_shape, framing),
        **{name: facts[name] for name in ("model", "checkpoint", "dataset", "profile", "seed", "seconds")},
        "hardware": hardware(),
        "versions": versions(),
    }
    outputs.write(FIGURES, f"{json.dumps(report, indent=2)}\n".encode())
    title = f"Shrinking {report['model']} for {data.name}"
    outputs.write(PAGE, page_html(title, report["answer"], _sections(report)).encode())
    return report | {"notes": [*notes, *outputs.notes]}


def _by_class(judge: Judge, best: Standing) -> list[dict[str, Any]]:
    labels, rows = judge.labels("test")[0], []
    for label in labels.unique().tolist():
        original = judge.class_accuracy(judge.ledger.candidates[0], label)
        chosen = judge.class_accuracy(best.candidate, label)
        images = int((labels == label).sum())
        rows.append({"class": judge.data.classes[label], "images": images, "original": original, "chosen": chosen})
    return rows


def _sections(report: Mapping[str, Any]) -> list[str]:
    score = report["score"]
    steps = [(each["technique"], each["detail"], each["lesson"]) for each in report["chosen"]["steps"]]
    candidates = [
        (
            f"{each['number']}. {', '.join(step['technique'] for step in each['steps']) or 'the original'}",
            f"{each['latency_ms']:.3g}",
            in_bytes(each["bytes"]),
            f"{each[f'validation_{score}']:.2f}%",
            _verdict(each, report["chosen"]),
        )
        for each in (report["original"], *report["candidates"])
    ]
    classes = [
        (row["class"], row["images"], f"{row['original']:.1f}%", f"{row['chosen']:.1f}%") for row in report["by_class"]
    ]
    tables = (
        Table("The steps that made model.onnx", ("step", "what it did", "lesson"), steps),
        Table(f"{score.capitalize()} by class, on the test images", ("class", "images", "original", "chosen"), classes),
        Table("Every candidate", ("candidate", "ms", "size", f"validation {score}", "verdict"), candidates),
        how_it_was_made(report),
    )
    first, by_class, every, how = (table._repr_html_() if table.rows else "" for table in tables)
    skipped = [f"Skipped: {lever}. {reason}" for lever, reason in report["skipped"].items()]
    return [
        picture(*candidates_png(report)),
        paragraphs([report["certainty"], *report["advice"], *report["notes"]]),
        f"<h2>What was done</h2>{first}{paragraphs(skipped)}",
        f"<h2>Results</h2>{by_class}",
        every,
        f"<h2>Using the file</h2><pre>{escape(report['usage'])}</pre>",
        INVITATION,
        f"<h2>Settings</h2>{how}",
    ]


def _verdict(candidate: Mapping[str, Any], chosen: Mapping[str, Any]) -> str:
    if candidate["number"] == chosen["number"]:
        return f"chosen: {MODEL}"
    return "within the limit" if candidate["within_max_drop"] else f"rejected for {candidate['rejected_for']}"


def how_it_was_made(report: Mapping[str, Any]) -> Table:
    facts = {
        **{name: f"{value:,}" for name, value in report["targets"].items() if value is not None},
        "minutes spent": f"{report['seconds'] / 60:.1f}",
        **{name: report[name] for name in ("profile", "seed", "hardware")},
        **report["versions"],
    }
    return Table("How this search was made", ("setting", "value"), list(facts.items()))
