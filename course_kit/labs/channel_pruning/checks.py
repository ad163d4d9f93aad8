"""Lab A's checks."""

from typing import Any

import torch
from torch import Tensor, nn

from course_kit.labs.channel_pruning.solution import before_relu
from course_kit.labs.images import as_if_trained, small_blocks, small_network
from course_kit.labs.lab import Task


def _blocks_with_a_large_eps() -> list[tuple[Any, ...]]:
    cases: list[tuple[Any, ...]] = list(small_blocks())
    for block, _ in cases:
        block.bn2.eps = 0.2
    return cases


def _convolutions() -> list[tuple[Any, ...]]:
    strided = nn.Conv2d(6, 6, 3, 2, 1, bias=False)
    plain = nn.Conv2d(6, 6, 3, 1, 1, bias=False)
    return [(strided, torch.randperm(6)[:4].sort().values, 0), (plain, torch.tensor([5, 0, 3]), 1)]


def _observe_conv(conv: nn.Conv2d, *_: Any) -> dict[str, Any]:
    names = ("weight", "bias", "in_channels", "out_channels", "stride", "padding")
    return {name: getattr(conv, name) for name in names}


def _observe_block(block: Any, *arguments: Any) -> dict[str, Any]:
    """Return what a block computes. The order of its inner channels is free, and so is BatchNorm's part in the fit."""
    x = next(argument for argument in arguments if isinstance(argument, Tensor))
    in_training = block.bn1.training or block.bn2.training
    return {"inner channels": len(block.conv1.weight), "training mode": in_training, "sum": before_relu(block, x)}


def _regressions() -> list[tuple[Any, ...]]:
    rows = 3 * torch.randn(60, 5) + 2
    targets = rows @ torch.randn(5, 3) + torch.randn(60, 3) + 4
    return [(rows, targets), (rows, targets, 0.5)]


def _refits() -> list[tuple[Any, ...]]:
    pairs = zip(small_blocks(), small_blocks(), strict=True)
    return [(block, x, before_relu(other, x)) for (block, x), (other, _) in pairs]


def _priced_blocks() -> list[tuple[Any, ...]]:
    plain, (strided, x) = small_blocks()
    height = 2 * int(torch.randint(3, 9, ()))
    return [plain, (strided, x), (strided, torch.randn(1, 4, height, height + 4))]


def _allocations() -> list[tuple[Any, ...]]:
    cases = []
    for saving in (3_000, 9_000, 14_000, 19_000):
        widths = {"a": 8, "b": 16, "c": 16, "d": 32}
        prices = {"a": 900, "b": 500, "c": 300, "d": 200}
        errors = {}
        for name, full in widths.items():
            rising = (torch.rand(3) ** 2).cumsum(0).tolist()
            errors[name] = dict(zip((full, 3 * full // 4, full // 2, full // 4), (0.0, *rising), strict=True))
        cases.append((errors, prices, saving))
    # An expensive first step hides a cheap second one. And a large total can still grow slowly.
    cases.append(({"a": {8: 0.0, 6: 1.0, 4: 1.1}, "b": {8: 0.0, 6: 0.8, 4: 2.0}}, {"a": 10, "b": 10}, 40))
    cases.append(({"a": {8: 0.0, 6: 1.0, 4: 2.2}, "b": {8: 0.0, 6: 1.5}}, {"a": 10, "b": 10}, 40))
    # The cut with less error per FLOP is the worse one when only a small saving is needed.
    two_cuts = {"a": {8: 0.0, 4: 1.0}, "b": {8: 0.0, 4: 2.0}}, {"a": 10, "b": 50}
    return [*cases, (*two_cuts, 40), (*two_cuts, 41), (*two_cuts, 200)]


def _observe_network(model: Any, _model: Any, _widths: Any, images: Tensor) -> dict[str, Any]:
    """Return the inner widths, and the output of the last block."""
    with torch.no_grad():
        blocks = nn.Sequential(*model.blocks().values())
        features = blocks(model.bn1(model.conv1(model.normalize(images))).relu())
    return {"inner widths": model.architecture()["inner_widths"], "last block's output": features}


TASKS = (
    Task(
        "block_inputs",
        cases=lambda: [(small_network(14), torch.rand(3, 3, 8, 8))],
        hint="Start as ResNet.forward does: normalize, conv1, bn1, ReLU. Then store x before each block changes it.",
        mistakes={
            "The images must pass through `model.normalize` first.": ("model.normalize(images)", "images"),
            "The stem ends with a ReLU.": ("F.relu(", "("),
            "Those are the blocks' outputs. Store x before you call the block.": ("= x\n", "= block(x)\n"),
        },
    ),
    Task(
        "importance",
        cases=_blocks_with_a_large_eps,
        hint="std takes several axes at once. The gain belongs to conv2's axis 0, and the channels to its axis 1.",
        mistakes={
            "The spread of the activations is missing.": ("spread * reading", "reading"),
            "That is the variance. Use the standard deviation.": (".std(", ".var("),
            "A channel's mean is no loss, since a bias can replace it. Use the standard deviation.": (
                ".std(",
                ".mean(",
            ),
            "bn2's gain is missing: it scales each of conv2's filters.": ("gain.view(-1, 1, 1, 1) * ", ""),
            "The gain is bn2's weight over the square root of its variance.": ("gain.view", "block.bn2.weight.view"),
            "bn2's `eps` is missing under the root. Read it from the layer.": (" + block.bn2.eps", ""),
            "Take the square root of the sum of squares.": ("3)).sqrt()", "3))"),
        },
        tolerance=5e-3,
    ),
    Task(
        "narrow_conv",
        cases=_convolutions,
        hint="weight.index_select(axis, keep) is the new weight. Its shape gives the new layer's channels.",
        mistakes={
            "The stride was lost.": ("conv.stride", "1"),
            "The padding was lost.": ("conv.padding", "0"),
            "A new convolution has a bias, unless you pass `bias=False`.": (", bias=False", ""),
            "The axes are swapped: 0 is the outputs, and 1 the inputs.": ("(axis, keep)", "(1 - axis, keep)"),
            "The new layer still has its random weights.": ("smaller.weight = nn.Parameter(weight)", "pass"),
            "Keep the order of `keep`.": ("(axis, keep)", "(axis, keep.sort().values)"),
            "The weight is narrow, but in_channels and out_channels are still the old ones.": (
                "weight.shape[1], weight.shape[0]",
                "conv.in_channels, conv.out_channels",
            ),
        },
        observe=_observe_conv,
    ),
    Task(
        "narrow_batchnorm",
        cases=lambda: [(as_if_trained(nn.BatchNorm2d(7, eps=1e-3)), torch.randperm(7)[:4])],
        hint="Four tensors have one value for each channel. Assign a slice to the `.data` of each.",
        mistakes={
            "The running mean and variance belong to the channels too.": (', "running_mean", "running_var"', ""),
            "The weight and the bias belong to the channels too.": ('"weight", "bias", ', ""),
            "The new layer needs the old one's `eps`.": (", eps=norm.eps", ""),
            "A new layer is in training mode, and would use each batch's statistics. Call `.eval()`.": (".eval()", ""),
        },
        observe=lambda norm, *_: {"layer": norm, "num_features": norm.num_features, "eps": norm.eps},
    ),
    Task(
        "narrow_block",
        cases=lambda: [(block, width, x) for (block, x), width in zip(small_blocks(), (5, 2), strict=True)],
        hint="topk gives the indices to keep. conv1 and bn1 make those channels, and conv2 reads them.",
        mistakes={
            "That keeps the least important channels.": (".topk(width)", ".topk(width, largest=False)"),
            "`width` is the number that stay, not the number that go.": ("(width)", "(len(block.bn1.bias) - width)"),
        },
        observe=_observe_block,
    ),
    Task(
        "patches",
        cases=lambda: [(torch.randn(2, 3, 4, 5),), (torch.randn(3, 2, 3, 3),)],
        hint="F.unfold gives images × window values × positions. Swap the last two axes before you merge any.",
        mistakes={
            "The border is missing: conv2 pads by one pixel.": ("padding=1", "padding=0"),
            "A reshape alone mixes the windows up. Transpose first.": (
                ".transpose(1, 2).flatten(0, 1)",
                ".reshape(-1, columns.shape[1])",
            ),
        },
    ),
    Task(
        "least_squares",
        cases=_regressions,
        hint="Centre both, form X.T @ X and X.T @ Y, add the ridge to the first, and call torch.linalg.solve.",
        mistakes={
            "Centre the rows before you multiply them.": ("rows - row_mean", "rows"),
            "The ridge is missing.": ("gram + ridge", "gram"),
            "The ridge is relative: multiply `damping` by the mean of the diagonal.": ("gram.diagonal().mean() * ", ""),
            "The bias must also take back what the weights make of the mean row.": (" - weight @ row_mean", ""),
        },
        tolerance=5e-4,
    ),
    Task(
        "refit",
        cases=_refits,
        hint="Order the targets as the patches are: permute(0, 2, 3, 1), then flatten. reset_parameters() clears bn2.",
        mistakes={
            "The shortcut will be added anyway. Subtract it from what is wanted.": (" - block.shortcut(x)", ""),
            "The targets' rows do not match the patches'. Move the channels last before you flatten.": (
                ".permute(0, 2, 3, 1).flatten(0, 2)",
                ".reshape(-1, wanted.shape[1])",
            ),
            "bn2 still shifts and scales the fit with its old values.": ("fitted.bn2.reset_parameters()", "pass"),
            "bn2's running statistics are still the old ones.": ("reset_parameters()", "weight.data.fill_(1)"),
            "The fit's bias is missing. It goes into bn2.": ("fitted.bn2.bias.data = bias", "pass"),
        },
        observe=_observe_block,
        tolerance=2e-3,
    ),
    Task(
        "scan",
        cases=lambda: [(small_network(), torch.rand(24, 3, 16, 16))],
        hint="For each block, start from trial = copy.deepcopy(model). trial.set_submodule(name, block) puts one in.",
        mistakes={
            "Refit each narrowed block before you measure it.": (
                "refit(narrow_block(block, width, x), x, wanted)",
                "narrow_block(block, width, x)",
            ),
            "Earlier blocks stayed narrow. Start each block from a new copy of the model.": (
                "copy.deepcopy(model)",
                "trial if errors else copy.deepcopy(model)",
            ),
            "Take the mean of the squares, not their sum.": (".mean()", ".sum()"),
            "Each block also needs its full width, with an error of 0.": ("{full: 0.0}", "{}"),
        },
        tolerance=2e-2,
    ),
    Task(
        "channel_price",
        cases=_priced_blocks,
        hint="Count one filter of conv1 and one input slice of conv2. Each weight is used once at every inner pixel.",
        mistakes={
            "Those are multiply-accumulates. Each is two FLOPs.": ("2 * weights", "weights"),
            "conv2 saves work too, since it has one channel less to read.": (" + block.conv2.weight[:, 0].numel()", ""),
            "With a stride, the inner picture is smaller than x.": ("inner(block, x[:1])", "x"),
        },
    ),
    Task(
        "allocate",
        cases=_allocations,
        hint="Each round, list (rate, name, width) for every narrower width. Make the cut with the min, and lower R.",
        mistakes={
            "Divide the added error by the FLOPs that the cut saves.": (") / saved", ")"),
            "Count only the error that the cut adds to the block's present one.": (" - errors[name][now]", ""),
            "Consider every narrower width, not only the next.": (
                "if width < now",
                "if width == max((w for w in errors[name] if w < now), default=0)",
            ),
            "In the rate, cap the FLOPs saved at R, the number still to be saved.": ("], saving)", "], 1e18)"),
        },
    ),
    Task(
        "prune_blocks",
        cases=lambda: [(small_network(), {"layer1.0": 2, "layer2.0": 8, "layer3.0": 5}, torch.rand(32, 3, 16, 16))],
        hint="Keep two inputs for each block: the dense network's gives `wanted`, and the pruned network's is `x`.",
        mistakes={
            "Each block is fitted on the dense network's input, which it will never get. Pass x along.": (
                "x = F.relu(before_relu(smaller, x))",
                "x = F.relu(wanted)",
            ),
            "`wanted` must come from the dense network's own input, or earlier errors are never repaired.": (
                "(block, inputs[name])",
                "(block, x)",
            ),
            "A block's output has passed its last ReLU.": ("F.relu(", "("),
            "Refit the blocks that keep their width too: they can repair earlier errors.": (
                "x, wanted)",
                "x, wanted) if widths[name] < block.conv1.out_channels else block",
            ),
        },
        observe=_observe_network,
        tolerance=5e-3,
    ),
)
