"""How far `run` prunes, and with which pruner. If FastNAS cannot handle a network, the run still goes on."""

import warnings
from dataclasses import dataclass, field

from course_utils.compression import fastnas
from course_utils.compression.budgets import flops_budget, in_millions
from course_utils.measure import count_flops
from course_utils.models import ResNet, VisionTransformer
from shrinker.core import CourseError
from shrinker.core.errors import cause_of, raise_if_out_of_resources
from shrinker.loading.classifiers.starting_point import StartingPoint

_MAX_LAYERS_NAMED = 3


@dataclass(frozen=True)
class PruningPlan:
    """A budget in FLOPs, the multiple that channel counts keep to, and what to tell the user."""

    budget: float
    divisor: int
    notes: list[str] = field(default_factory=list)
    by_fastnas: bool = True


def pruning_plan(start: StartingPoint, flops: float | str, divisor: int | None, is_users_budget: bool) -> PruningPlan:
    """Plan the pruning before any training. The user's own budget is refused if the divisor is too coarse."""
    model, data = start.model, start.data
    if isinstance(model, ResNet | VisionTransformer):
        return PruningPlan(*fastnas.plan(model, data, flops, divisor))
    budget = flops_budget(flops, count_flops(model, data.image_shape))
    warnings.filterwarnings("ignore", r"\s*Found modules that cannot be traced")  # a note says so
    try:
        return _fastnas_plan(start, budget, divisor, is_users_budget)
    except CourseError:
        raise
    except Exception as error:  # Model Optimizer on the user's network
        raise_if_out_of_resources(error)
        return PruningPlan(budget, fastnas.DIVISORS[0], [fastnas_failure(error)], by_fastnas=False)


def fastnas_failure(error: Exception) -> str:
    """Return the note that pruning by least squares replaces FastNAS."""
    return f"FastNAS fails on this network ({cause_of(error)}), so channels are pruned as `shrink` prunes them."


def _fastnas_plan(start: StartingPoint, budget: float, divisor: int | None, is_users_budget: bool) -> PruningPlan:
    """Plan FastNAS on the user's network, and raise the budget to what it can reach."""
    model, data = start.model, start.data
    dense = count_flops(model, data.image_shape)
    finest = fastnas.divisors(divisor)[-1]
    untraced = fastnas.untraced_layers(model)
    smallest = fastnas.smallest_flops(model, data, finest)
    named = ", ".join(untraced[-_MAX_LAYERS_NAMED:])  # inner layers come last, and are the cause
    if len(untraced) > _MAX_LAYERS_NAMED:
        named += f" and {len(untraced) - _MAX_LAYERS_NAMED} more"
    notes = [f"FastNAS cannot trace {named}, so the channels there stay as they are."] if untraced else []
    if smallest >= dense:
        notes.append("FastNAS finds nothing to prune, so the later stages get the whole network.")
        return PruningPlan(dense, finest, notes)
    if smallest > budget and (untraced or not is_users_budget):
        notes.append(
            f"The budget is raised from {in_millions(budget)} to {in_millions(smallest)} FLOPs, the least left."
        )
        budget = smallest
    return PruningPlan(*fastnas.plan(model, data, budget, divisor), notes)
