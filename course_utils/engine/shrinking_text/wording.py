"""The result in plain sentences: what was done, what was reached, how sure that is, and what would get further."""

import math
from collections import Counter

from course_utils.engine.shrinking.answer import times, verdict, why_the_original
from course_utils.engine.shrinking.judging import Standing
from course_utils.engine.shrinking.targets import in_bytes, missed_targets
from course_utils.engine.shrinking.wording import counted
from course_utils.engine.shrinking_text.judging import MODEL, Judge
from course_utils.engine.shrinking_text.ledger import Candidate
from course_utils.engine.shrinking_text.original import CAUSES_OF_CHANCE, is_near_chance
from course_utils.engine.shrinking_text.store import FORMATS
from course_utils.language.llama.grids import stored_bytes


def mix(candidate: Candidate, judge: Judge) -> str:
    weights = Counter[str]()
    for name, format in candidate.formats.items():
        weights[format] += math.prod(judge.job.model.shapes[name])
    fractions = [f"{count / weights.total():.0%} {format}" for format, count in sorted(weights.items())]
    return ", ".join(fractions if len(weights) > 1 else weights) if candidate.number else "the original"


def steps(candidate: Candidate, judge: Judge) -> list[dict[str, str]]:
    ledger, made = judge.ledger, []
    if not candidate.is_plain and ledger.plain_parts <= judge.job.model.depth:
        tokens = judge.job.text.calibration.tokens[: ledger.calibration_windows].numel()
        but = f", but for the last {counted(ledger.plain_parts, 'part')}" if ledger.plain_parts else ""
        made.append(("AWQ and GPTQ", f"calibrated on {tokens:,} tokens{but}", "15_calibrated_rounding"))
    if candidate.number:
        technique = "mixed precision" if len(set(candidate.formats.values())) > 1 else "one format"
        made.append((technique, mix(candidate, judge), "14_language_models"))
    return [dict(zip(("technique", "detail", "lesson"), each, strict=True)) for each in made]


def described(standing: Standing[Candidate], judge: Judge) -> str:
    """One line for the progress display."""
    candidate, verdict = standing.candidate, "" if standing.accepted else ", not within the limit"
    return (
        f"{candidate.number}. {mix(candidate, judge)}: {standing.ms:.3g} ms a token, {in_bytes(candidate.bytes)}, "
        f"perplexity {judge.perplexity(candidate):.2f} ({standing.drop.points:+.1f}%){verdict}"
    )


def missed(judge: Judge, best: Standing[Candidate]) -> dict[str, str]:
    """Return what `best` fails to meet, in words, by the name of the target. The limit is judged on the test text."""
    failures = missed_targets(judge.targets, judge.ms(judge.original), best.ms, best.candidate.bytes)
    rise, limit = judge.test_rise(best.candidate), judge.targets.max_drop
    if rise > limit:
        return {"max_drop": f"the test loss, {rise:.2f}% in perplexity, is over the limit of {limit:g}%", **failures}
    return failures


def _is_guessing(judge: Judge) -> bool:
    return is_near_chance(judge.job, math.log(judge.perplexity(judge.original)))


def answer(judge: Judge, best: Standing[Candidate]) -> str:
    """Return the verdict, and what the file gains and loses."""
    original, candidate, failures = judge.original, best.candidate, missed(judge, best)
    opening = verdict(judge.targets, failures)
    if not failures and _is_guessing(judge):
        doubt = "the original is near chance on this text, so the measured loss means little"
        opening = f"{opening.removesuffix(':')}, but {doubt}."
    ms, size = f"{best.ms:.3g} ms a token", in_bytes(candidate.bytes)
    if not candidate.number:
        reason = why_the_original(judge.targets, failures)
        return f"{opening} {MODEL} is the original ({ms}, {size}), {reason}."
    before, after = judge.perplexity(original, "test"), judge.perplexity(candidate, "test")
    return (
        f"{opening} {MODEL} is {times(judge.ms(original) / best.ms, 'faster', 'slower')} ({ms}) and "
        f"{times(original.bytes / candidate.bytes, 'smaller', 'larger')} ({size}), and its perplexity on the test "
        f"text changes by {after / before - 1:+.1%} ({before:.2f} to {after:.2f})."
    )


def notes(judge: Judge) -> list[str]:
    """Return what the user should know about the model before trusting the result."""
    if not _is_guessing(judge):
        return judge.job.notes
    perplexity, size = judge.perplexity(judge.original), judge.job.vocabulary.size
    chance = f"The original's perplexity is {perplexity:,.0f}, and guessing gives {size:,}. {CAUSES_OF_CHANCE}"
    return [chance, *judge.job.notes]


def interval(judge: Judge, standing: Standing[Candidate]) -> tuple[float, float]:
    margin = standing.drop.margin(judge.tried)
    return standing.drop.points - margin, standing.drop.points + margin


def certainty(judge: Judge, best: Standing[Candidate]) -> str:
    limit, (low, high) = judge.targets.max_drop, interval(judge, best)
    tokens = f"{judge.job.text.validation.tokens[: best.drop.images].numel():,} validation tokens"
    if not best.candidate.number:
        return f"It was compared with {counted(len(judge.ledger.candidates) - 1, 'candidate')}, on {tokens}."
    verdict = "All of it is within" if high <= limit else "That is too little text to be sure of"
    return (
        f"On {tokens} the perplexity changes by {best.drop.points:+.1f}%, with a 95% interval of {low:+.1f} to "
        f"{high:+.1f} that allows for having picked among {counted(judge.tried, 'candidate')}. {verdict} the limit of "
        f"{limit:g}%. On text of another kind it may lose more."
    )


def advice(judge: Judge, best: Standing[Candidate], is_out_of_time: bool) -> list[str]:
    """Return what would get further. It is empty if there is nothing more to wish for."""
    tips = _ways_to_the_targets(judge, best, is_out_of_time)
    if "max_drop" in missed(judge, best):
        tips.append(
            "The file was chosen on the validation text, where it kept the limit. For a safer one, ask again with a "
            "lower --max-drop. The test text is the last tenth of the data, so mix the data if its end is different."
        )
    return tips


def _ways_to_the_targets(judge: Judge, best: Standing[Candidate], is_out_of_time: bool) -> list[str]:
    targets, tips = judge.targets, []
    if best.excess <= 1 and (best.candidate.number or targets.are_set):
        return []
    beyond = [
        standing
        for standing in judge.standings()
        if standing.distance < 0.99 * best.distance and judge.limit_needed(standing.candidate) <= 100
    ]
    if rival := min(beyond, key=lambda standing: (standing.excess > 1, standing.drop.points), default=None):
        tips.append(
            f"With --max-drop {math.ceil(10 * judge.limit_needed(rival.candidate)) / 10:g} you would get "
            f"{rival.ms:.3g} ms a token and {in_bytes(rival.candidate.bytes)}, or better."
        )
    least_bytes = _least_bytes(judge)
    is_out_of_reach = best.candidate.bytes <= least_bytes or (targets.bytes or math.inf) < least_bytes
    if (is_out_of_time or judge.ledger.is_hurried) and not is_out_of_reach:
        # A search judges about ten files, so twice a tiny budget would not be enough.
        minutes = max(2 * targets.minutes, 2 * judge.ledger.minutes, math.ceil(20 * judge.original.seconds / 60))
        tips.append(f"More time buys more calibration and more mixes: ask again with --minutes {minutes:g}.")
    if is_out_of_reach or not (is_out_of_time or (rival and rival.excess <= 1)):
        tips.append(
            f"The smallest format has 4.5 bits a weight, which gives {in_bytes(least_bytes)}. To get beyond it, "
            "prune the model first (lesson 16), or start from a smaller one."
        )
    return tips


def _least_bytes(judge: Judge) -> int:
    """Return the size of the file with every matrix in the smallest format."""
    shapes = [judge.job.model.shapes[name] for name in judge.job.model.matrices]
    return judge.original.bytes - sum(stored_bytes(shape, "F16") - stored_bytes(shape, FORMATS[0]) for shape in shapes)
