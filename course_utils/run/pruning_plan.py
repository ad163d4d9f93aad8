"""How far `run` prunes, and with what. What FastNAS cannot do with a network may cost the budget, but never the run."""

import warnings
from dataclasses import dataclass, field

from course_utils.compression import fastnas
from course_utils.compression.budgets import flops_budget, in_millions
from course_utils.measure import count_flops
from course_utils.models import ResNet, VisionTransformer
from shrinker.core import CourseError
from shrinker.core.errors import cause_of, raise_if_out_of_resources
from shrinker.loading.classifiers.starting_point import StartingPoint

_MOST_NAMED = 3


@dataclass(frozen=True)
class PruningPlan:
    budget: float
    divisor: int
    notes: list[str] = field(default_factory=list)
    by_fastnas: bool = True


def pruning_plan(start: StartingPoint, flops: float | str, divisor: int | None, is_asked_for: bool) -> PruningPlan:
    """A budget that the user asked for, and that only the divisor keeps out of reach, is refused."""
    model, data = start.model, start.data
    if isinstance(model, ResNet | VisionTransformer):
        return PruningPlan(*fastnas.plan(model, data, flops, divisor))
    budget = flops_budget(flops, count_flops(model, data.image_shape))
    warnings.filterwarnings("ignore", r"\s*Found modules that cannot be traced")  # a note says so
    try:
        return _fastnas_plan(start, budget, divisor, is_asked_for)
    except CourseError:
        raise
    except Exception as error:  # Model Optimizer on the user's network
        raise_if_out_of_resources(error)
        return PruningPlan(budget, fastnas.DIVISORS[0], [fastnas_failure(error)], by_fastnas=False)


def fastnas_failure(error: Exception) -> str:
    """Return the note that the other pruner takes over."""
    return f"FastNAS fails on this network ({cause_of(error)}), so channels are pruned as `shrink` prunes them."


def _fastnas_plan(start: StartingPoint, budget: float, divisor: int | None, is_asked_for: bool) -> PruningPlan:
    model, data = start.model, start.data
    dense, finest = count_flops(model, data.image_shape), fastnas.divisors(divisor)[-1]
    untraced, smallest = fastnas.untraced_layers(model), fastnas.smallest_flops(model, data, finest)
    named = ", ".join(untraced[-_MOST_NAMED:])  # inner layers come last, and are the cause
    if len(untraced) > _MOST_NAMED:
        named += f" and {len(untraced) - _MOST_NAMED} more"
    notes = [f"FastNAS cannot trace {named}, so the channels there stay as they are."] * bool(untraced)
    if smallest >= dense:
        return PruningPlan(
            dense, finest, [*notes, "FastNAS finds nothing to prune, so the later stages get the whole network."]
        )
    if smallest > budget and (untraced or not is_asked_for):
        notes.append(
            f"The budget is raised from {in_millions(budget)} to {in_millions(smallest)} FLOPs, the least left."
        )
        budget = smallest
    return PruningPlan(*fastnas.plan(model, data, budget, divisor), notes)
