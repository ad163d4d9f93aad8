"""Lab D's checks."""

from typing import Any

import torch
from torch import Tensor, nn

from course_kit.labs.deep_compression.solution import (
    canonical_codes,
    code_lengths,
    encode,
    pack_layer,
    share,
    weights_of,
)
from course_kit.labs.lab import Task
from course_kit.labs.rules import RuleViolation

Cases = list[tuple[Any, ...]]


def _weights() -> Cases:
    # No two magnitudes are equal, so that every way of ranking them agrees.
    values = (torch.randperm(100) + torch.rand(100) / 2 + 1) * (2 * torch.randint(2, (100,)) - 1) / 100
    values[0] = 0  # it must stay at a sparsity of 0
    values = values[(values.abs() + 0.4 * torch.randn(100)).argsort()]
    weights = {"small": values[:60].view(5, 3, 2, 2), "large": values[60:].view(4, 10)}
    return [(weights, sparsity) for sparsity in (0.707, 0.253, 0.0)]


def _sparse(*shape: int) -> Tensor:
    return torch.randn(shape) * (torch.rand(shape) < 0.5)


def _training() -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
    """Return a model and batches. The model is smooth, so that rounding errors cannot make correct answers diverge."""
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers).eval(), [(torch.randn(8, 3, 4, 4), torch.randint(3, (8,))) for _ in range(4)]


def _retraining() -> Cases:
    model, batches = _training()
    masks = {name: torch.rand(weight.shape) < 0.5 for name, weight in weights_of(model).items()}
    return [(model, masks, batches, 0.1)]


def _tuning() -> Cases:
    model, batches = _training()
    shared = {name: share(weight * (_sparse(*weight.shape) != 0), 4) for name, weight in weights_of(model).items()}
    return [(model, shared, batches, 0.01)]


def _clusters() -> Cases:
    two_humps = torch.cat([torch.rand(30) + 2, -torch.rand(20) - 2.5])
    return [(torch.randn(80) ** 3, 4), (two_humps, 5), (torch.randn(80), 6, 1), (torch.full((4,), 1.5), 3)]


def _observe_shared(shared: Any, *_: Any) -> Any:
    if isinstance(shared, tuple | list) and any(getattr(part, "requires_grad", False) for part in shared):
        raise RuleViolation("The codebook has a history of gradients. Start with `weight.detach()`.")
    return shared


def _counts() -> Cases:
    drawn = (torch.rand(9) ** 3 * 500 + 1).int().tolist()
    return [([12, 2, 5, 1, 4],), (drawn,), ([5, 5, 5, 6],), ([7, 0, 3, 0, 1],), ([0, 9, 0],)]


def _observe_lengths(lengths: list[int], counts: list[int]) -> dict[str, Any]:
    """Return the properties that all optimal codes have in common. Ties allow several such codes."""
    return {
        "symbols with a code": [symbol for symbol, length in enumerate(lengths) if length],
        "bits of the message": sum(length * count for length, count in zip(lengths, counts, strict=True)),
        "sum of 2**-length": sum((2.0**-length for length in lengths if length), 0.0),
    }


def _messages() -> list[tuple[list[int], dict[int, str]]]:
    symbols = (torch.rand(40) ** 2 * 6).long()
    codes = canonical_codes(code_lengths(symbols.bincount().tolist()))
    short = {0: "0", 1: "10", 2: "11"}
    return [([2, 0, 1], short), ([0] * 8 + [1, 2, 2, 1], short), (symbols.tolist(), codes)]


def _layers() -> list[tuple[Tensor, Tensor]]:
    last_unused = torch.randn(3), torch.tensor([[0, 0, 2, 0], [0, 1, 2, 0]])
    return [share(_sparse(4, 3, 3, 3), 5), last_unused]


TASKS = (
    Task(
        "magnitude_masks",
        cases=_weights,
        hint="Join all magnitudes into one vector, and find the largest that must go. Mind a sparsity of 0.",
        mistakes={
            "True means that a weight stays.": ("abs() > threshold", "abs() <= threshold"),
            "`sparsity` is the fraction to remove, not the fraction to keep.": ("(sparsity *", "((1 - sparsity) *"),
            "One weight too many stays: the one at the threshold must go.": ("> threshold", ">= threshold"),
            "Round the number of weights to remove with `round`. `int` rounds it down.": ("round(", "int("),
            "At a sparsity of 0, a weight that is exactly 0 stays too.": ("else -1", "else 0"),
            "Rank by magnitude: a large negative weight matters too.": (".abs()", ""),
            "That prunes each layer alike. Use one threshold for all layers together.": (
                "> threshold",
                "> (weight.abs().flatten().kthvalue(round(sparsity * weight.numel())).values if removed else -1)",
            ),
        },
    ),
    Task(
        "retrain",
        cases=_retraining,
        hint="Copy the model first, and give the copy's parameters to SGD. Your step is optimizer.step(), then masks.",
        mistakes={
            "The pruned weights grow back. Mask them after every step.": ("step()\n        apply_masks()", "step()"),
            "The first batch still meets the dense weights. Mask before training too.": ("\n\n    apply_masks()", ""),
            "The momentum of 0.9 is missing.": (", momentum=0.9", ""),
            "Train all the parameters, BatchNorm's and the bias too.": ("model.parameters()", "weights.values()"),
            "Nothing is learned. Does `step` call `optimizer.step()`, on the copy's parameters?": (
                "optimizer.step()",
                "model.zero_grad() or optimizer.step()",
            ),
        },
    ),
    Task(
        "nearest",
        cases=lambda: [(torch.randn(12), torch.randn(4)), (torch.randn(2, 3, 4), torch.randn(5))],
        hint="values.unsqueeze(-1) - codebook has every difference, along a new last axis.",
        mistakes={"A distance has no sign.": (".abs()", ""), "That is the farthest entry.": ("argmin", "argmax")},
    ),
    Task(
        "kmeans",
        cases=_clusters,
        hint="Each round: clusters = nearest(values, codebook). Then move each entry that has values to their mean.",
        mistakes={
            "An entry without values must stay where it is.": ("sums / sizes, codebook", "sums / sizes, 0"),
            "That is where the entries start. They never move.": ("range(rounds)", "range(0)"),
            "That is one round. Assign and move `rounds` times.": ("range(rounds)", "range(1)"),
            "Start from entries that are evenly spaced in value, not from quantiles.": (
                "torch.linspace(values.min(), values.max(), count)",
                "values.quantile(torch.linspace(0, 1, count))",
            ),
        },
    ),
    Task(
        "share",
        cases=lambda: [(_sparse(4, 3, 3, 3), 4), (_sparse(5, 12).requires_grad_(), 3)],
        hint="weight[weight != 0] are the values to cluster. torch.where puts the symbol 0 at the others.",
        mistakes={
            "Cluster only the weights that survive. The zeros would take an entry.": ("[weight != 0]", ".flatten()"),
            "The symbol 0 is taken: entry j has the symbol j + 1.": (" + 1", ""),
            "A pruned weight must get the symbol 0.": ("where(weight != 0", "where(weight == weight"),
        },
        observe=_observe_shared,
    ),
    Task(
        "rebuild",
        cases=_layers,
        hint="Put a zero in front of the codebook. Indexing with a tensor keeps that tensor's shape.",
        mistakes={
            "The symbol 0 stands for 0.0, not for the last entry.": (
                "F.pad(codebook, (1, 0))[symbols]",
                "codebook[symbols - 1]",
            ),
            "The zero belongs in front of the codebook.": ("(1, 0)", "(0, 1)"),
        },
    ),
    Task(
        "codebook_gradient",
        cases=lambda: [(torch.randn(symbols.shape), symbols, len(codebook)) for codebook, symbols in _layers()],
        hint="torch.zeros(count + 1).index_add(0, symbols, gradient) adds up by symbol, once both are flat.",
        mistakes={
            "The first sum is the pruned weights', and has no entry. Drop it.": ("sums[1:]", "sums[:-1]"),
            "The chain rule gives the sum over a cluster, not the mean.": (
                "sums[1:]",
                "(sums / symbols.flatten().bincount(minlength=count + 1).clamp(min=1))[1:]",
            ),
        },
    ),
    Task(
        "tune",
        cases=_tuning,
        hint="Follow `retrain`. Your step sets each codebook's .grad, calls optimizer.step(), and writes the weights.",
        mistakes={
            "The first batch still meets the old weights. Rebuild them before training too.": (
                "\n\n    write_weights()",
                "",
            ),
            "The network never sees the new codebooks. Rebuild its weights after every step.": (
                "step()\n        write_weights()",
                "step()",
            ),
            "The codebooks do not move. Give them to Adam, and set their `.grad` before each step.": (
                "codebook.grad = ",
                "",
            ),
            "Train the parameters that are not shared too.": (", *others]", "]"),
        },
        tolerance=2e-3,
    ),
    Task(
        "code_lengths",
        cases=_counts,
        hint="Keep a heap of (count, [symbols]). Each merge adds one bit to every symbol of both groups.",
        mistakes={
            "A symbol that never occurs needs no code: its length is 0.": (" if count > 0", ""),
            "A lone symbol still needs one bit.": ("[0]] = 1", "[0]] = 0"),
            "A merged group's count is the sum of its two parts'.": ("first_count + second_count", "second_count"),
            "Every symbol of both groups gets a bit longer.": ("in first + second", "in first"),
        },
        observe=_observe_lengths,
    ),
    Task(
        "canonical_codes",
        cases=lambda: [([1, 4, 2, 4, 3],), ([3, 0, 1, 3, 3, 3],), ([2, 2, 2, 2],), (code_lengths(*_counts()[1]),)],
        hint='Sort pairs (length, symbol). f"{number:0{length}b}" writes a number with so many binary digits.',
        mistakes={
            "Leave out the symbols of length 0.": (" if length > 0", ""),
            "Leading zeros belong to a code. Write each with its full length.": (":0{length}b", ":b"),
            "When the length grows, shift the number left by the difference.": ("length - previous", "0"),
            "The length can grow by more than one. Shift by the whole difference.": (
                "length - previous",
                "length > previous",
            ),
        },
    ),
    Task(
        "encode",
        cases=_messages,
        hint='Join the codes into one string, and fill it up with "0". int(text, 2) reads eight of its digits.',
        mistakes={
            "Fill the last byte up with zeros on the right.": ('"0" * (-len(bits) % 8)', '""'),
            "When the bits fill their last byte exactly, add nothing.": ("-len(bits) % 8", "8 - len(bits) % 8"),
            "A byte's first bit is its highest.": ("start + 8]", "start + 8][::-1]"),
        },
    ),
    Task(
        "decode",
        cases=lambda: [(encode(symbols, codes), codes, len(symbols)) for symbols, codes in _messages()],
        hint='f"{byte:08b}" gives a byte\'s bits. Collect bits until they are a code, note its symbol, and start anew.',
        mistakes={
            "The zeros that fill the last byte were read as symbols. Stop at `count`.": ("[:count]", ""),
            "A byte's leading zeros were lost. Write each with eight digits.": (":08b", ":b"),
        },
    ),
    Task(
        "pack_layer",
        cases=_layers,
        hint="bincount(minlength=...) counts the symbols. bytes(list) makes a byte of each number, and + joins bytes.",
        mistakes={
            "There must be a length for every symbol, the unused last ones too.": ("minlength=len(codebook) + 1", ""),
            "The first byte counts the codebook's entries, without the zero.": ("[len(codebook)]", "[len(lengths)]"),
            "The reader cannot decode without the code lengths.": (" + bytes(lengths)", ""),
        },
    ),
    Task(
        "unpack_layer",
        cases=lambda: [(pack_layer(codebook, symbols), symbols.shape) for codebook, symbols in _layers()],
        hint="content[0] is k. The codebook takes the next 2k bytes, and the lengths the k + 1 after those.",
        mistakes={"The weights are still one long row. Give them their shape.": (".view(shape)", "")},
    ),
)
