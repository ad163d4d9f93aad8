"""What a search ends in: report.json for programs, and report.html for people."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from html import escape
from typing import Any

from course_utils._system.environment import hardware, installed_version, versions
from course_utils.engine.outputs import Outputs
from course_utils.engine.page import page_html, paragraphs, picture
from course_utils.engine.report_files import FIGURES, PAGE
from course_utils.engine.shrinking.judging import Standing
from course_utils.engine.shrinking.report import FORMAT, how_it_was_made
from course_utils.engine.shrinking.targets import in_bytes
from course_utils.engine.shrinking_text import wording
from course_utils.engine.shrinking_text.judging import MODEL, Judge
from course_utils.engine.shrinking_text.ledger import Candidate
from course_utils.language.llama.runtime import GgufModel
from course_utils.lesson.tables import Table
from course_utils.plots.candidates import candidates_png

_USAGE = f"""# Run this in the folder that holds {MODEL}.
from course_utils.language import GgufModel
with GgufModel("{MODEL}") as model:
    print(model.generate("Once upon a time"))
"""
_CHAT_USAGE = '    print(model.chat("What is the capital of France?"))\n'
_PROGRAM_USAGE = f'# Or with llama.cpp\'s own program: llama-completion -m {MODEL} -no-cnv -p "Once upon a time" -n 40'


def write_report(
    judge: Judge, best: Standing[Candidate], is_out_of_time: bool, facts: Mapping[str, Any], outputs: Outputs
) -> dict[str, Any]:
    standings, text = judge.standings(), judge.job.text

    def entry(standing: Standing[Candidate], tested: bool = False) -> dict[str, Any]:
        candidate = standing.candidate
        return {
            "number": candidate.number,
            "steps": wording.steps(candidate, judge),
            "bytes": candidate.bytes,
            "latency_ms": standing.ms,
            "validation_perplexity": judge.perplexity(candidate),
            "estimated_drop": standing.drop.points,
            "drop_interval": list(wording.interval(judge, standing)),
            "kl_divergence": standing.divergence,
            "within_max_drop": standing.accepted,
        } | ({"test_perplexity": judge.perplexity(candidate, "test")} if tested else {})

    missed = wording.missed(judge, best)
    report: dict[str, Any] = {
        "format": FORMAT,
        "model": judge.job.name,
        "targets": asdict(judge.targets),
        "met": not missed,
        "missed": list(missed),
        "answer": wording.answer(judge, best),
        "certainty": wording.certainty(judge, best),
        "advice": wording.advice(judge, best, is_out_of_time),
        "notes": None,
        "original": entry(standings[0], tested=True),
        "chosen": entry(best, tested=True) | {"formats": best.candidate.formats},
        "candidates": [entry(each) for each in standings[1:]],
        "score": "perplexity",
        "validation_tokens": text.validation.tokens[: judge.ledger.scored_windows].numel(),
        "test_tokens": text.test.tokens[: judge.ledger.scored_windows].numel(),
        "samples": facts["samples"],
        "usage": _USAGE + (_CHAT_USAGE if judge.job.vocabulary.templates else "") + _PROGRAM_USAGE,
        **{name: facts[name] for name in ("checkpoint", "dataset", "profile", "seed", "seconds")},
        "hardware": hardware(),
        "versions": versions() | {name: installed_version(name) for name in ("gguf", "xllamacpp")},
    }
    # Writing a report can add a note, on where the last one went.
    while report["notes"] != (notes := [*wording.notes(judge), *outputs.notes]):
        report["notes"] = notes
        page = page_html(f"Shrinking {judge.job.name} for {text.name}", report["answer"], _sections(report))
        outputs.write(FIGURES, f"{json.dumps(report, indent=2)}\n".encode())
        outputs.write(PAGE, page.encode())
    return report


def generate_samples(judge: Judge, best: Candidate) -> dict[str, str]:
    """Return a prompt from the test text, and how the original and the chosen file continue it."""
    length = min(16, judge.job.model.context // 4)
    prompt = judge.job.vocabulary.tokenizer.decode(judge.job.text.test.tokens[0, :length], skip_special_tokens=True)
    samples = {"prompt": prompt}
    for name, candidate in (("original", judge.original), ("chosen", best)):
        with GgufModel(judge.file(candidate)) as model:
            samples[name] = model.generate(prompt or " ", length)
    return samples


def _sections(report: Mapping[str, Any]) -> list[str]:
    steps = [(each["technique"], each["detail"], each["lesson"]) for each in report["chosen"]["steps"]]
    kinds: dict[str, list[str]] = {}
    for name, format in report["chosen"]["formats"].items():
        kinds.setdefault(name.split(".")[-2], []).append(format)
    formats = sorted(set(report["chosen"]["formats"].values()))
    candidates = [
        (
            f"{each['number']}. {each['steps'][-1]['detail'] if each['steps'] else 'the original'}",
            f"{each['latency_ms']:.3g}",
            in_bytes(each["bytes"]),
            f"{each['validation_perplexity']:.2f}",
            f"{each['kl_divergence']:.4f}",
            "chosen" if each["number"] == report["chosen"]["number"] else "yes" if each["within_max_drop"] else "no",
        )
        for each in (report["original"], *report["candidates"])
    ]
    columns = ("candidate", "ms a token", "size", "validation perplexity", "KL divergence", "within the limit")
    tables = (
        Table(f"The steps that made {MODEL}", ("step", "what it did", "lesson"), steps),
        Table("Matrices in each format", ("kind", *formats), [(k, *map(v.count, formats)) for k, v in kinds.items()]),
        Table("Every candidate", columns, candidates),
        how_it_was_made(report),
    )
    first, by_kind, every, how = (table._repr_html_() if table.rows else "" for table in tables)
    samples = "\n".join(f"{name:<9}{text!r}" for name, text in report["samples"].items())
    return [
        picture(*candidates_png(report)),
        paragraphs([report["certainty"], *report["advice"], *report["notes"]]),
        f"<h2>Using the file</h2><pre>{escape(report['usage'])}</pre>"
        + paragraphs([f"{report['checkpoint']}/ holds the same values, as a folder that transformers opens."]),
        f"<h2>How both files continue the test text</h2><pre>{escape(samples)}</pre>",
        first and f"<h2>How the file was made</h2>{first}",
        f"<h2>Formats</h2>{by_kind}",
        f"<h2>The search</h2>{every}",
        f"<h2>Settings and versions</h2>{how}",
    ]
