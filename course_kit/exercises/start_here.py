"""Lesson 00's exercises."""

import math

import torch
from torch import Tensor, nn

from course_kit.exercises.checking import Exercise


def weight_mebibytes(parameters: int, bits: int) -> float:
    return parameters * bits / 8 / 2**20


def conv_macs(conv: nn.Conv2d, output_side: int) -> int:
    height, width = conv.kernel_size
    one_filter = conv.in_channels // conv.groups * height * width
    return output_side**2 * conv.out_channels * one_filter


def images_needed(accuracy: float, margin: float) -> int:
    return math.ceil(1.96**2 * accuracy * (100 - accuracy) / margin**2)


def global_masks(scores: list[Tensor], sparsity: float) -> list[Tensor]:
    in_one_row = torch.cat([layer.flatten() for layer in scores])
    keep = torch.ones_like(in_one_row)
    keep[in_one_row.argsort()[: round(sparsity * len(in_one_row))]] = 0
    parts = keep.split([layer.numel() for layer in scores])
    return [part.view_as(layer) for part, layer in zip(parts, scores, strict=True)]


def _scores() -> list[Tensor]:
    return [torch.tensor([[0.9, 0.4], [0.7, 0.8]]), torch.tensor([-2, 0.6, 0.2, 0.3, 0.5, 1.0])]


EXERCISES = (
    Exercise(
        global_masks,
        cases=lambda: [(_scores(), sparsity) for sparsity in (0.4, 0.67, 0.0, 0.22)],
        hint="torch.cat joins the flattened scores, and argsort puts the lowest first. split cuts a vector up again.",
        mistakes={
            "That ranks each layer by itself. Put all the scores into one ranking.": (
                lambda scores, sparsity: [global_masks([layer], sparsity)[0] for layer in scores]
            ),
            "A 1 marks a weight that stays.": lambda scores, share: [1 - mask for mask in global_masks(scores, share)],
            "That removes the highest scores.": lambda scores, share: global_masks([-x for x in scores], share),
            "The sparsity is the fraction that is removed.": lambda scores, sparsity: global_masks(
                scores, 1 - sparsity
            ),
            "Round the number of weights to remove with `round`. `int` rounds it down.": (
                lambda scores, sparsity: global_masks(scores, math.floor(10 * sparsity) / 10)
            ),
            "Give each mask the shape of its scores.": (
                lambda scores, share: [mask.flatten() for mask in global_masks(scores, share)]
            ),
        },
        is_strict=True,
        observe=lambda masks, *_: [mask.float() if isinstance(mask, Tensor) else mask for mask in masks],
    ),
    Exercise(
        weight_mebibytes,
        cases=lambda: [(269_722, 32), (7_000_000_000, 4), (27, 3)],
        hint="Go from bits to bytes, then from bytes to MiB. One MiB is 2**20 bytes.",
        mistakes={
            "It is 8 times too large: a byte holds 8 bits.": lambda n, bits: 8 * weight_mebibytes(n, bits),
            "That is in MB, millions of bytes. A MiB is 2**20 bytes.": lambda n, bits: n * bits / 8e6,
            "That is in bytes. Divide by 2**20.": lambda n, bits: n * bits / 8,
            "`bits // 8` is 0 for four bits: divide with `/`.": lambda n, bits: n * (bits // 8) / 2**20,
            "`//` drops the bits that do not fill a byte: divide with `/`.": lambda n, bits: n * bits // 8 / 2**20,
        },
        also_right=[lambda n, bits: math.ceil(n * bits / 8) / 2**20],
    ),
    Exercise(
        conv_macs,
        cases=lambda: [
            (nn.Conv2d(16, 32, 3), 16),
            (nn.Conv2d(8, 24, 1), 4),
            (nn.Conv2d(32, 32, 5, groups=32), 8),
            (nn.Conv2d(6, 10, (1, 3), stride=2, groups=2), 5),
        ],
        hint="Count the output values, then the weights in one filter. A filter sees in_channels / groups channels.",
        mistakes={
            "It is twice too large: those are FLOPs, not MACs.": lambda conv, side: 2 * conv_macs(conv, side),
            "Grouped layers come out too large: a filter sees only its own group's channels.": (
                lambda conv, side: conv_macs(conv, side) * conv.groups
            ),
            "A kernel need not be square: multiply its height by its width.": (
                lambda conv, side: conv_macs(conv, side) * conv.kernel_size[0] // conv.kernel_size[1]
            ),
            "That counts the weights once. Each is used at every output position.": lambda conv, _: conv_macs(conv, 1),
            "The output has side × side positions, not side.": lambda conv, side: conv_macs(conv, side) // side,
        },
    ),
    Exercise(
        images_needed,
        cases=lambda: [(92.0, 0.1), (75.0, 2.0), (50.0, 1.3), (90.0, 1.0)],
        hint="Square both sides of margin = 1.96 * sqrt(accuracy * (100 - accuracy) / n), solve for n, and round up.",
        mistakes={
            "Round up to a whole number: one image too few misses the margin.": (
                lambda a, margin: images_needed(a, margin) - 1
            ),
            "`round` may round down, and then the margin is missed. Use `math.ceil`.": (
                lambda a, margin: round(1.96**2 * a * (100 - a) / margin**2)
            ),
            "Nearly: round up to a whole number of images.": lambda a, margin: 1.96**2 * a * (100 - a) / margin**2,
            "That is a margin of one standard error. A 95% interval spans 1.96 of them.": (
                lambda a, margin: math.ceil(a * (100 - a) / margin**2)
            ),
            "The accuracy is in percent, so its complement is 100 - accuracy.": (
                lambda a, margin: math.ceil(1.96**2 * a * (1 - a) / margin**2)
            ),
        },
    ),
)
