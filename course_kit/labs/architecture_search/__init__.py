"""Lab E's target: a better shortlist than random search finds, under the same latency limit and with as many scores."""

import copy
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from course_kit.labs import images
from course_kit.labs.architecture_search import solution
from course_kit.labs.architecture_search.checks import TASKS
from course_kit.labs.architecture_search.space import SPACE
from course_kit.labs.lab import Goal, Lab, Outcome, Trial
from course_kit.labs.watching import RuleBroken, provided
from course_utils import measure

SCORES, SHORTLIST, SHARE_THAT_FITS = 40, 5, 0.05


def attempt(work: Any, trial: Trial) -> Outcome:
    supernet: Any = trial.model
    calibration = images.training_images(trial, 128 if trial.counts else 4)[0]
    pictures, labels = (torch.cat(each) for each in zip(*trial.held_out.batches(), strict=True))
    pictures = pictures.contiguous(memory_format=torch.channels_last)
    seen = 500 if trial.counts else 4

    def score_by(author: Any, part: slice, design: Tensor) -> float:
        subnet = author.recalibrated(supernet, design, calibration)
        return float(author.expected_accuracy(subnet, pictures[part], labels[part]))

    clock = _remembering(solution.clock if trial.counts else lambda module, x: solution.clock(module, x[:1]))
    latency = partial(solution.predict_latency, solution.latency_table(supernet, SPACE, clock), list(supernet.blocks()))
    limit = latency(solution.sample(SPACE, 10_000)).quantile(SHARE_THAT_FITS).item()

    score = provided(_rationed(partial(score_by, work, slice(seen))))
    found = _shortlist(work.search(copy.deepcopy(supernet), copy.deepcopy(SPACE), provided(clock), score, limit))

    def by_random_search() -> list[Tensor]:
        designs = solution.sample_within(SPACE, lambda each: latency(each) <= limit, SCORES if trial.counts else 2)
        return sorted(designs, key=partial(score_by, solution, slice(seen)))[-SHORTLIST:]

    judged = partial(score_by, solution, slice(seen, None))
    lead = fmean(map(judged, found)) - fmean(map(judged, by_random_search() + by_random_search()))
    subnet = solution.recalibrated(supernet, found[0], calibration)
    times = measure.latencies({"whole": supernet, "found": subnet}, batch_size=32 if trial.counts else 2, repeats=11)
    figures = 100 * latency(found).max().item() / limit, times["whole"].median / times["found"].median, lead
    return Outcome([round(each, 2) for each in figures], subnet)


def _remembering(clock: solution.Clock) -> solution.Clock:
    """The same shapes get the same time, so that the learner's table and the control's agree."""
    times: dict[tuple[torch.Size, ...], float] = {}

    def remembered(module: nn.Module, x: Tensor) -> float:
        shapes = (x.shape, *(each.shape for each in module.parameters()))
        if shapes not in times:
            times[shapes] = clock(module, x)
        return times[shapes]

    return remembered


def _rationed(score: Callable[[Tensor], float]) -> Callable[[Tensor], float]:
    tickets = iter(range(SCORES))

    def rationed(design: Tensor) -> float:
        if next(tickets, None) is None:
            raise RuleBroken(f"It calls `score` more than {SCORES} times.")
        return score(_checked(design))

    return rationed


def _shortlist(designs: Any) -> Tensor:
    if (
        not isinstance(designs, Tensor)
        or designs.ndim != 2
        or not len(designs) == len(designs.unique(dim=0)) == SHORTLIST
    ):
        raise RuleBroken(f"`search` must return a matrix of {SHORTLIST} different designs.")
    return torch.stack([_checked(design) for design in designs])


def _checked(design: Any) -> Tensor:
    is_row = isinstance(design, Tensor) and design.shape == (len(SPACE),) and not design.is_floating_point()
    if not is_row or any(value not in choices for value, choices in zip(design.tolist(), SPACE, strict=True)):
        raise RuleBroken(f"{design!r} is no design. Give one row of {len(SPACE)} integers, each from its own choices.")
    checked: Tensor = design
    return checked


LAB = Lab(
    solution,
    TASKS,
    goals=(
        Goal("latency by the table (% of the limit)", at_most=100),
        Goal("measured speed-up", at_least=1.4),
        Goal("lead over random search (points)", at_least=0.75),
    ),
    attempt=attempt,
    advice="Spend half of the scores on random designs that fit. Then evolve, score the best few, refit, and repeat.",
    own_trial=partial(images.own_trial, checkpoint="supernet"),
    unseen_trial=partial(images.unseen_trial, checkpoint="supernet"),
    recipe="search",
)
