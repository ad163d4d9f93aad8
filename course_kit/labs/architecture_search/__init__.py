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
from course_kit.labs.rules import RuleViolation, provided
from course_utils import measure

SCORES = 40  # how many designs a search may score
SHORTLIST = 5  # how many it returns
_FRACTION_THAT_FITS = 0.05  # of random designs. This sets the latency limit
_LIMIT_SAMPLES = 10_000


def attempt(learner: Any, trial: Trial) -> Outcome:
    """Run the learner's search, and compare its shortlist with those of two random searches.

    The searches score designs on the first held-out images, and the shortlists are compared on the rest.
    """
    supernet: Any = trial.model
    calibration, _ = images.training_images(trial, 128 if trial.is_full else 4)
    batches = list(trial.held_out.batches())
    inputs = torch.cat([batch for batch, _ in batches]).contiguous(memory_format=torch.channels_last)
    labels = torch.cat([batch_labels for _, batch_labels in batches])
    search_images = 500 if trial.is_full else 4
    search_part, test_part = slice(search_images), slice(search_images, None)

    def score_with(functions: Any, part: slice, design: Tensor) -> float:
        subnet = functions.recalibrated(supernet, design, calibration)
        return float(functions.expected_accuracy(subnet, inputs[part], labels[part]))

    clock = _cached_by_shapes(solution.clock if trial.is_full else lambda module, x: solution.clock(module, x[:1]))
    table = solution.latency_table(supernet, SPACE, clock)
    latency = partial(solution.predict_latency, table, list(supernet.blocks()))
    limit = latency(solution.sample(SPACE, _LIMIT_SAMPLES)).quantile(_FRACTION_THAT_FITS).item()

    score = provided(_with_call_limit(partial(score_with, learner, search_part)))
    found = learner.search(copy.deepcopy(supernet), copy.deepcopy(SPACE), provided(clock), score, limit)
    found = _checked_shortlist(found)

    def random_search() -> list[Tensor]:
        designs = solution.sample_within(SPACE, lambda drawn: latency(drawn) <= limit, SCORES if trial.is_full else 2)
        return sorted(designs, key=partial(score_with, solution, search_part))[-SHORTLIST:]

    test_score = partial(score_with, solution, test_part)
    lead = fmean(map(test_score, found)) - fmean(map(test_score, random_search() + random_search()))
    subnet = solution.recalibrated(supernet, found[0], calibration)
    times = measure.latencies({"whole": supernet, "found": subnet}, batch_size=32 if trial.is_full else 2, repeats=11)
    percent_of_limit = 100 * latency(found).max().item() / limit
    speed_up = times["whole"].median / times["found"].median
    return Outcome([round(percent_of_limit, 2), round(speed_up, 2), round(lead, 2)], subnet)


def _cached_by_shapes(clock: solution.Clock) -> solution.Clock:
    """Return `clock` with one time for equal shapes, so that the learner's table and the control's agree."""
    times: dict[tuple[torch.Size, ...], float] = {}

    def cached(module: nn.Module, x: Tensor) -> float:
        shapes = (x.shape, *(parameter.shape for parameter in module.parameters()))
        if shapes not in times:
            times[shapes] = clock(module, x)
        return times[shapes]

    return cached


def _with_call_limit(score: Callable[[Tensor], float]) -> Callable[[Tensor], float]:
    """Return `score`, which now checks its design and may be called only `SCORES` times."""
    calls = 0

    def limited(design: Tensor) -> float:
        nonlocal calls
        calls += 1
        if calls > SCORES:
            raise RuleViolation(f"It calls `score` more than {SCORES} times.")
        return score(_checked_design(design))

    return limited


def _checked_shortlist(designs: Any) -> Tensor:
    is_matrix = isinstance(designs, Tensor) and designs.ndim == 2
    if not is_matrix or len(designs) != SHORTLIST or len(designs.unique(dim=0)) != SHORTLIST:
        raise RuleViolation(f"`search` must return a matrix of {SHORTLIST} different designs.")
    return torch.stack([_checked_design(design) for design in designs])


def _checked_design(design: Any) -> Tensor:
    is_row = isinstance(design, Tensor) and design.shape == (len(SPACE),) and not design.is_floating_point()
    if not is_row or any(value not in choices for value, choices in zip(design.tolist(), SPACE, strict=True)):
        raise RuleViolation(
            f"{design!r} is no design. Give one row of {len(SPACE)} integers, each from its own choices."
        )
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
    notebook_trial=partial(images.notebook_trial, checkpoint="supernet"),
    grading_trial=partial(images.grading_trial, checkpoint="supernet"),
    recipe="search",
)
