"""The result in plain sentences: what was reached, how sure that is, and what would get further."""

import math

from course_utils.engine.shrinking.class_drops import CLASS_FACTOR, largest_certain_drop
from course_utils.engine.shrinking.judging import MEAN, Judge, Standing
from course_utils.engine.shrinking.targets import Targets, in_bytes, missed_targets
from course_utils.engine.shrinking.wording import NO_TIME, NOTHING_TO_CUT, SEARCH, TOO_FEW_IMAGES, counted


def missed(judge: Judge, best: Standing) -> dict[str, str]:
    """Return what `best` fails to meet, in words, by the name of the target. The limit is judged on the test set."""
    failures = missed_targets(judge.targets, judge.time_original(), best.ms, best.candidate.bytes)
    if over := _over_the_limit(judge, best):
        return {"max_drop": over, **failures}
    return failures


def _over_the_limit(judge: Judge, best: Standing) -> str | None:
    limit, candidate = judge.targets.max_drop, best.candidate
    points = judge.drop(candidate, "test").points
    if round(points, 6) > limit:
        loss = (
            f"the test loss of {points:.2f} points is" if judge.labelled else f"{points:.2f}% changed test answers are"
        )
        return f"{loss} over the limit of {limit:g}"
    if not judge.labelled and (error := judge.output_error(candidate, "test")) > limit:
        return f"the outputs' test error, {error:.2f}% of their variance, is over the limit of {limit:g}"
    if largest_certain_drop(judge.class_drops(candidate, "test")) > CLASS_FACTOR * limit:
        return f"the test loss of one class is over its limit of {CLASS_FACTOR * limit:g} points"
    return None


def verdict(targets: Targets, failures: dict[str, str]) -> str:
    """Return the opening of an answer, which names every target that was missed."""
    if failures:
        return f"{'Targets not met' if targets.are_set else 'Limit not kept'}: {'; '.join(failures.values())}."
    return "Targets met:" if targets.are_set else "Done:"


def why_the_original(targets: Targets, failures: dict[str, str]) -> str:
    """Return the reason why the result is the original."""
    meets = targets.are_set and not failures
    return "which meets them as it is" if meets else "since nothing better was found within the limit"


def answer(judge: Judge, best: Standing) -> str:
    """Return the verdict, what model.onnx gains and loses, and the class that lost most."""
    original, candidate = judge.standing(judge.ledger.candidates[0]), best.candidate
    failures = missed(judge, best)
    opening = verdict(judge.targets, failures)
    if candidate.number == 0:
        reason = why_the_original(judge.targets, failures)
        return f"{opening} model.onnx is the original ({best.ms:.3g} ms, {in_bytes(candidate.bytes)}), {reason}."
    points = judge.drop(candidate, "test").points
    if judge.labelled:
        before, after = judge.accuracy(original.candidate, "test"), judge.accuracy(candidate, "test")
        change = f"loses {points:.2f} points" if points > 0 else "loses no mean accuracy"
        loss = f"{change} on the test set ({before:.2f}% to {after:.2f}%)."
    else:
        error = judge.output_error(candidate, "test")
        loss = (
            f"changes {points:.2f}% of the answers on the test images. "
            f"The squared error of its outputs is {error:.2f}% of their variance."
        )
    return (
        f"{opening} model.onnx is {times(original.ms / best.ms, 'faster', 'slower')} ({best.ms:.3g} ms) and "
        f"{times(original.candidate.bytes / candidate.bytes, 'smaller', 'larger')} ({in_bytes(candidate.bytes)}), and "
        f"{loss} {_worst_class(judge, best)}"
    )


def _worst_class(judge: Judge, best: Standing) -> str:
    label, drop = max(judge.class_drops(best.candidate, "test").items(), key=lambda item: item[1].points)
    if drop.points <= 0:
        return "No class lost anything."
    before = judge.class_accuracy(judge.ledger.candidates[0], label)
    return (
        f"The class that lost most is {judge.data.classes[label]!r}: from {before:.0f}% to "
        f"{before - drop.points:.0f}%, on {counted(drop.images, 'test image')}."
    )


def times(ratio: float, better: str, worse: str) -> str:
    return f"{ratio:.1f} times {better}" if ratio >= 1 else f"{1 / ratio:.1f} times {worse}"


def interval(judge: Judge, standing: Standing) -> tuple[float, float]:
    drop, margin = standing.drop, standing.drop.margin(judge.tried) * bool(standing.candidate.number)
    return max(-100 * judge.labelled, drop.points - margin), min(100, drop.points + margin)


def certainty(judge: Judge, best: Standing) -> str:
    limit, drop, (low, high) = judge.targets.max_drop, best.drop, interval(judge, best)
    if best.candidate.number == 0:
        others = counted(len(judge.ledger.candidates) - 1, "candidate")
        return f"It was compared with {others}, on {drop.images:,} validation images."
    measured = (
        f"the drop is {drop.points:.2f} points" if judge.labelled else f"{drop.points:.2f}% of the answers change"
    )
    shifted = f", each in {judge.views} slightly shifted views," if judge.views > 1 else ""
    text = (
        f"On {drop.images:,} validation images{shifted} {measured}, with a 95% interval of {low:.2f} to {high:.2f} "
        f"that allows for having picked among {counted(judge.tried, 'candidate')}."
    )
    if high <= limit:
        return f"{text} All of it is within the limit of {limit:g}."
    text += f" These are too few images to be sure of the limit of {limit:g}"
    if drop.points >= limit:
        return f"{text}."
    needed = drop.images * ((high - drop.points) / (limit - max(0, drop.points) or math.inf)) ** 2
    return f"{text}: that would take about {float(f'{needed:.1g}'):,.0f}." if needed > 1.5 * drop.images else f"{text}."


def advice(judge: Judge, best: Standing, profile: str) -> list[str]:
    """Return what would get further. It is empty if there is nothing more to wish for."""
    targets, tips = judge.targets, []
    if _over_the_limit(judge, best):
        return [
            "The file was chosen on the validation images, where it kept the limit. For a safer one, ask again with "
            "a lower --max-drop, or give more validation images that the original was not trained on."
        ]
    if best.excess <= 1 and (best.candidate.number or targets.are_set):
        return []
    beyond = [each for each in judge.standings() if each.distance < 0.97 * best.distance]
    if rival := min(beyond, key=lambda each: (each.excess > 1, each.drop.points), default=None):
        cause, needed = judge.binding_limit(rival.candidate)
        tips.append(
            f"With --max-drop {math.ceil(10 * needed) / 10:g} you would get "
            f"{rival.ms:.3g} ms and {in_bytes(rival.candidate.bytes)}, or better."
            + ("" if cause == MEAN else f" That candidate was rejected for {cause}.")
        )
    stop = judge.ledger.skipped.get(SEARCH, NO_TIME)
    if stop == TOO_FEW_IMAGES or (rival and rival.drop.points <= targets.max_drop):
        tips.append(
            "More validation images, or a higher --max-drop, would let it accept what it cannot tell from luck."
        )
    if stop == NO_TIME and profile == "smoke":
        tips.append("The profile `smoke` only tries the command out. For a real search, use --profile quick.")
    elif stop == NO_TIME:
        tips.append(f"More time buys more cuts and distillation: ask again with --minutes {2 * targets.minutes:g}.")
    elif stop == NOTHING_TO_CUT:
        tips.append(f"{stop} It takes another architecture, or a faster machine.")
    elif stop != TOO_FEW_IMAGES:
        tips.append(f"{stop} Fix that, and the search can go on.")
    return tips
