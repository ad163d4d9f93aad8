"""Lab E's checks. A function that draws at random is checked by the frequencies of what it draws."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from course_kit.labs.architecture_search import solution
from course_kit.labs.images import small_network
from course_kit.labs.lab import Task
from course_kit.labs.rules import RuleViolation, provided
from course_utils.models.resnet import ResNet

_DRAWS = 16_000
_NOISE = 0.035  # six standard deviations of the difference between two correct answers
_POPULATION = 50  # what `evolve` returns
_MANY_CHOICES = 4000
_NAMES = [f"layer{stage}.{block}" for stage in (1, 2, 3) for block in (0, 1)]


def _space() -> list[list[int]]:
    """Return a search space for `small_network(14)`."""
    return [[2, 4], [0, 1, 4], [2, 4, 8], [0, 8], [3, 12], [0, 6, 9, 12]]


def _is_within(designs: Tensor, space: list[list[int]]) -> bool:
    return all(
        torch.isin(column, torch.tensor(choices)).all() for column, choices in zip(designs.T, space, strict=True)
    )


def _require_designs(designs: Any, count: int, width: int) -> None:
    if not isinstance(designs, Tensor):
        raise RuleViolation(f"It returns a {type(designs).__name__}, and should return a tensor.")
    if designs.shape != (count, width) or designs.dtype != torch.int64:
        found = f"{designs.dtype} of the shape {tuple(designs.shape)}"
        raise RuleViolation(f"It returns {found}, and should return torch.int64 of the shape {(count, width)}.")


def _with_a_one(fractions: Tensor) -> Tensor:
    """Append a 1. The tolerance is relative to the largest value, so this makes it an absolute one."""
    return torch.cat([fractions.flatten(), torch.ones(1)])


def _observe_frequencies(designs: Any, space: list[list[int]]) -> dict[str, Any]:
    """Return how often each choice occurs, and each pair of choices."""
    _require_designs(designs, _DRAWS, len(space))
    columns = [designs[:, [position]] == torch.tensor(choices) for position, choices in enumerate(space)]
    one_hot = torch.cat(columns, dim=1).float()  # designs × choices of all positions
    return {
        "every value is one of its choices": _is_within(designs, space),
        "frequency of each choice": _with_a_one(one_hot.mean(dim=0)),
        "frequency of each pair of choices": _with_a_one(one_hot.T @ one_hot / len(one_hot)),
    }


def _observe_fitting(designs: Any, space: list[list[int]], *_: Any) -> dict[str, Any]:
    return _observe_frequencies(designs, space) | {"every design fits": bool(_is_small(designs).all())}


def _subnets(*more: Callable[[], Tensor]) -> list[tuple[Any, ...]]:
    """Return cases of a supernet and a design, with one further argument from each function in `more`."""
    designs = torch.tensor([[2, 0, 4, 8, 3, 9], [4, 1, 2, 0, 12, 0]])
    return [(small_network(14), design, *(make() for make in more)) for design in designs]


def _observe_subnet(subnet: Any, supernet: Any, _: Tensor) -> Any:
    is_shared = isinstance(subnet, ResNet) and subnet.conv1.weight.data_ptr() == supernet.conv1.weight.data_ptr()
    return "a view of the supernet" if is_shared else subnet


@provided
def _clock(module: nn.Module, x: Tensor) -> float:
    """Return a made-up time that is repeatable, and differs for any other layers, input or mode."""
    is_training = any(layer.training for layer in module.modules() if isinstance(layer, nn.BatchNorm2d))
    layers = sum(not list(layer.children()) for layer in module.modules())
    with torch.no_grad():
        work = (x.numel() + module(x).numel()) * sum(map(torch.numel, module.parameters()))
    return (1 + is_training) * layers * work / 1e7


@provided
def _at_most_128_images(_: nn.Module, arguments: tuple[Tensor]) -> None:
    if len(arguments[0]) > 128:
        raise RuleViolation(f"It runs the model on {len(arguments[0])} images at once. Give it 128 at a time.")


def _classifications() -> list[tuple[Any, ...]]:
    model = nn.Linear(5, 4)
    model.register_forward_pre_hook(_at_most_128_images)
    return [(model, 4 * torch.randn(150, 5), torch.randint(4, (150,)))]


def _timings() -> list[tuple[Any, ...]]:
    space = _space()
    keys = [(name, width) for name, widths in zip(["stem", *_NAMES], [[0], *space], strict=True) for width in widths]
    table = {key: torch.rand(()).item() for key in keys}
    return [(table, list(_NAMES), solution.sample(space, 5))]


@provided
def _is_small(designs: Tensor) -> Tensor:
    return designs.sum(dim=1) <= 19


def _scored() -> list[tuple[Any, ...]]:
    designs = solution.sample(_space(), 14)
    return [(designs, 80 + designs.sum(dim=1) / 5 + torch.randn(14), _space())]


def _observe_predictions(predict: Any, designs: Tensor, *_: Any) -> Any:
    """Return the predictor's scores for known and new designs, less the offset that would loosen the tolerance."""
    others = torch.tensor([[4, 4, 8, 8, 12, 12], [2, 0, 2, 0, 3, 0]])
    return predict(torch.cat([designs[:3], others])) - 80


def _parents() -> list[tuple[Any, ...]]:
    """Return parents in which no two values are equal, so that each value of a child identifies its parent."""
    return [(torch.arange(24).view(4, 6), _DRAWS)]


def _observe_children(children: Any, parents: Tensor, count: int) -> dict[str, Any]:
    _require_designs(children, count, parents.shape[1])
    is_from = (children[:, None] == parents).float()  # children × parents × positions
    same_parent = torch.einsum("cpi,cpj->ij", is_from, is_from) / count
    return {
        "every value is a parent's, at the same position": bool(is_from.any(dim=1).all()),
        "most parents of one child": int(is_from.any(dim=2).sum(dim=1).max()),
        "frequency of each parent at each position": _with_a_one(is_from.mean(dim=0)),
        "how often two positions come from the same parent": same_parent,
    }


@provided
def _smooth_fitness(designs: Tensor) -> Tensor:
    return designs.double().sqrt() @ torch.linspace(1, 2, designs.shape[1]).double().exp()


def _populations() -> list[tuple[Any, ...]]:
    designs = solution.sample(_space(), 12).repeat(2, 1)
    return [(designs, _smooth_fitness, 5), (designs, _smooth_fitness, 30)]


@provided
def _within_the_limit(designs: Tensor) -> Tensor:
    return designs.sum(dim=1) <= 18


@provided
def _peaked_fitness(designs: Tensor) -> Tensor:
    """Return a fitness with one best design within the limit. Any design beyond the limit would beat it."""
    misses = (designs[:, :-1] - torch.tensor([0, 3, 1, 2, 3, 0, 2, 1, 3, 1])).abs().sum(dim=1)
    return 0.1 * designs[:, -1] - misses + 100 * ~_within_the_limit(designs)


@provided
def _always(designs: Tensor) -> Tensor:
    return torch.ones(len(designs), dtype=torch.bool)


def _recording(fitness: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Return `fitness` with an attribute `asked`, which lists the designs that it was given."""
    asked: list[Tensor] = []

    @provided
    def recorded(designs: Tensor) -> Tensor:
        asked.append(designs.clone())
        return fitness(designs)

    vars(recorded)["asked"] = asked
    return recorded


def _searches() -> list[tuple[Any, ...]]:
    """Return two cases. The first has a best design to find, and in the second nearly every mutation is new."""
    return [
        ([[0, 1, 2, 3]] * 11, _recording(_peaked_fitness), _within_the_limit),
        ([list(range(_MANY_CHOICES))] * 8, _recording(_smooth_fitness), _always),
    ]


def _observe_survivors(survivors: Any, space: list[list[int]], fitness: Any, fits: Callable[[Tensor], Tensor]) -> Any:
    """Check the rules of selection, and return the best design or how many values the search tried."""
    _require_designs(survivors, _POPULATION, len(space))
    if not fits(survivors).all():
        return "a population beyond the limit"
    scores = fitness(survivors)
    tried = torch.cat(fitness.asked).unique(dim=0)
    best_scores = fitness(tried[fits(tried)]).sort(descending=True).values[:_POPULATION]
    fitness.asked.clear()
    if len(survivors.unique(dim=0)) < _POPULATION or (scores.diff() > 1e-6).any():
        raise RuleViolation("The parents must all differ, and the best must come first. Return what `select` gives.")
    if not torch.allclose(scores, best_scores):
        raise RuleViolation("Good designs get lost. Select from the children and the old parents together.")
    if len(space[0]) < _MANY_CHOICES:
        return f"a population led by {survivors[0].tolist()}"
    values_tried = sum(len(column.unique()) for column in tried.T) / len(space)
    return {"values tried at a position, in 30 generations of 200 at a rate of 0.2": values_tried}


TASKS = (
    Task(
        "sample",
        cases=lambda: [(_space(), _DRAWS)],
        hint="For each list of choices, index a tensor of it with torch.randint. Stack the columns along axis 1.",
        mistakes={
            "Those are positions in the lists. Return the choices themselves.": (
                "torch.tensor(choices)[",
                "torch.arange(len(choices))[",
            ),
            "The last choice is never drawn. torch.randint leaves out its upper end.": (
                "(choices), (",
                "(choices) - 1, (",
            ),
            "Draw anew for each row.": ("(count,))]", "(count,)) * 0]"),
        },
        observe=lambda designs, space, _: _observe_frequencies(designs, space),
        tolerance=_NOISE,
    ),
    Task(
        "extract",
        cases=_subnets,
        hint="Go through the new network's state_dict. Cut the shared tensor of the same name to each one's shape.",
        mistakes={
            "The subnet still has its random weights.": ("subnet.load_state_dict(state)", "pass"),
            "Take the first channels, which are the ones that were trained for it.": (
                "slice(size)",
                "slice(-size, None)",
            ),
            "Return it in evaluation mode.": (".eval()", ""),
            "It shares memory with the supernet, so recalibrating it would change that too.": (
                "(state)",
                "(state, assign=True)",
            ),
        },
        observe=_observe_subnet,
    ),
    Task(
        "recalibrated",
        cases=lambda: _subnets(lambda: torch.rand(10, 3, 12, 12)),
        hint="With a momentum of 1, one batch in training mode replaces the running statistics.",
        mistakes={
            "At the usual momentum, nine tenths of the old statistics stay.": ("layer.momentum = 1.0", "pass"),
            "BatchNorm measures only in training mode.": (".train()", ""),
            "Return it in evaluation mode.": ("subnet.eval()", "subnet"),
        },
        tolerance=1e-3,
        without_gradients=True,
    ),
    Task(
        "expected_accuracy",
        cases=_classifications,
        hint="softmax gives the probabilities, and gather picks each row's own label.",
        mistakes={
            "Give it in percent.": ("100 * ", ""),
            "That is the plain accuracy. Average the right class's probability.": (
                "logits.softmax(dim=1).gather(1, labels[:, None])",
                "(logits.argmax(dim=1) == labels).float()",
            ),
            "That is the confidence in the model's own answer. Take the label's probability.": (
                ".gather(1, labels[:, None])",
                ".amax(dim=1)",
            ),
            "The short last batch counts for too much. Average over the images.": (
                "right.mean()",
                "torch.stack([part.mean() for part in right.split(128)]).mean()",
            ),
        },
        without_gradients=True,
    ),
    Task(
        "latency_table",
        cases=lambda: [(small_network(14), _space(), _clock)],
        hint="Loop over the blocks, and over each one's widths. x = block(x) gives the next block its input.",
        mistakes={
            "Time the blocks in evaluation mode.": ("narrow.eval()", "narrow"),
            "Two blocks have a stride, in their conv1.": ("block.conv1.stride[0]", "1"),
            "The stem has four layers: `normalize`, `conv1`, `bn1` and a ReLU.": (", nn.ReLU()", ""),
            "Time a batch of 32.": ("rand(32,", "rand(1,"),
            "A block that is left out needs an entry too, of 0.": ("table[name, width] = 0.0", "pass"),
        },
    ),
    Task(
        "predict_latency",
        cases=_timings,
        hint="`for widths in designs.tolist()` gives Python numbers, which can be keys.",
        mistakes={"The stem is missing.": ('table["stem", 0] + ', "")},
    ),
    Task(
        "sample_within",
        cases=lambda: [(_space(), _is_small, _DRAWS)],
        hint="In a loop, draw a few hundred and keep `drawn[fits(drawn)]`, until there are enough.",
        mistakes={
            "Some of these do not fit.": ("drawn[fits(drawn)]", "drawn"),
            "Those are the ones that do not fit.": ("[fits(", "[~fits("),
        },
        observe=_observe_fitting,
        tolerance=_NOISE,
    ),
    Task(
        "features",
        cases=lambda: [(solution.sample(_space(), 6), _space()), (torch.tensor([[2, 1, 4, 8, 3, 6]]), _space())],
        hint="Divide the designs by each position's largest choice. A vector broadcasts over the rows.",
        mistakes={
            "Take the fourth root of each fraction.": ("**0.25", ""),
            "That is the square root. Take the fourth root.": ("0.25", "0.5"),
            "The full widths come from `space`: these designs need not include them.": (
                "/ largest",
                "/ designs.amax(dim=0).clamp(min=1)",
            ),
            "Each position has its own largest choice.": ("/ largest", "/ largest.max()"),
        },
    ),
    Task(
        "fit_predictor",
        cases=_scored,
        hint="Centre the features and the scores, and call torch.linalg.solve. Return a lambda, or an inner function.",
        mistakes={
            "The ridge is missing.": ("0.01 *", "0 *"),
            "The ridge belongs on the diagonal alone.": (" * torch.eye(rows.shape[1])", ""),
            "Take the mean of each column.": ("rows.mean(dim=0)", "rows.mean()"),
            "Add the mean score back.": ("mean_score + ", ""),
            "Centre new designs too, with the mean row of the fit.": (" - mean_row) @", ") @"),
            "Centre new designs with the mean row of the fit, not with their own.": (
                "- mean_row) @",
                "- features(others, space).mean(dim=0)) @",
            ),
        },
        observe=_observe_predictions,
        tolerance=2e-3,
    ),
    Task(
        "crossover",
        cases=_parents,
        hint="Draw two rows of parents for each child. torch.where chooses between them, with a coin for every value.",
        mistakes={
            "Toss a coin for each value, not for each child.": ("mothers.shape", "count, 1"),
            "The coin must be fair. `torch.rand` is uniform from 0 to 1, and `torch.randn` is not.": (
                "torch.rand(",
                "torch.randn(",
            ),
            "Draw the two parents independently, so that they may be the same one.": (
                "torch.randint(len(parents), (2, count))",
                "torch.rand(len(parents), count).argsort(dim=0)[:2]",
            ),
            "Each child needs its own two parents.": ("(2, count))]", "(2, count)) * 0 + torch.tensor([[0], [1]])]"),
        },
        observe=_observe_children,
        tolerance=_NOISE,
    ),
    Task(
        "mutate",
        cases=lambda: [(torch.tensor([[4, 0, 8, 0, 3, 6]]).repeat(_DRAWS, 1), _space(), r) for r in (0.2, 0.6)],
        hint="Draw a whole new design for each row, and take each of its values with the probability `rate`.",
        mistakes={
            "`rate` is the fraction that is drawn again, not the fraction that stays.": ("< rate", "> rate"),
            "Decide for each value by itself, not for a whole design.": ("designs.shape", "len(designs), 1"),
        },
        observe=lambda designs, _, space, __: _observe_frequencies(designs, space),
        tolerance=_NOISE,
    ),
    Task(
        "select",
        cases=_populations,
        hint="designs.unique(dim=0) drops the copies. Then argsort the fitness, in descending order.",
        mistakes={
            "Drop the copies first.": (".unique(dim=0)", ""),
            "Those are the least fit, or in the wrong order.": ("descending=True", ""),
        },
    ),
    Task(
        "evolve",
        cases=_searches,
        hint="Each generation is two lines: breed the children, and select from the parents and the children that fit.",
        mistakes={
            "Some do not fit. Filter the first designs, and all children.": ("children[fits(children)]", "children")
        },
        observe=_observe_survivors,
        tolerance=0.07,
    ),
)
