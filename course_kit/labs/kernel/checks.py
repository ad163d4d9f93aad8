"""Lab G's checks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from course_kit.labs.kernel import solution
from course_kit.labs.kernel.compiling import bounds_checked, compiler_errors_explained
from course_kit.labs.kernel.interpreting import interpreted
from course_kit.labs.lab import Task
from course_kit.labs.rules import provided

Cases = list[tuple[Any, ...]]
_SHAPES = ((6, 3, 2), (4, 2, 16))  # rows, groups, and bytes in a group
_RACE_ATTEMPTS = 3


def _weights(rows: int, groups: int, pairs: int) -> tuple[Tensor, Tensor]:
    """Return packed weights and their scales."""
    return torch.randint(256, (rows, groups, pairs), dtype=torch.uint8), torch.rand(rows, groups) + 0.1


def _operands(rows: int, groups: int, pairs: int, tile_size: int | None = None) -> tuple[np.ndarray, ...]:
    """Return the four arguments of an integer kernel, in tiles if their size is given."""
    packed, scales = _weights(rows, groups, pairs)
    if tile_size:
        packed, scales = solution.to_tiles(packed, tile_size), solution.to_tiles(scales, tile_size)
    x_levels = torch.randint(-127, 128, (groups, 2 * pairs), dtype=torch.int8)
    return packed.numpy(), scales.numpy(), x_levels.numpy(), (torch.rand(groups) + 0.1).numpy()


def _unfused_cases() -> Cases:
    return [(*_weights(rows, groups, pairs), torch.randn(2 * groups * pairs)) for rows, groups, pairs in _SHAPES]


def _fused_cases() -> Cases:
    return [
        (packed.numpy(), scales.numpy(), x.view(scales.shape[1], -1).numpy()) for packed, scales, x in _unfused_cases()
    ]


def _input_cases() -> Cases:
    inputs = torch.randn(3, 32), -torch.rand(5, 4), torch.zeros(2, 4)
    return [(x.numpy(),) for x in inputs]


def _tiled_cases() -> Cases:
    return [_operands(10, 3, 4, tile_size=5), _operands(6, 2, 16, tile_size=2)]


def _triton_cases() -> Cases:
    packed, scales = _weights(16, 3, 16)
    return [(solution.to_tiles(packed, 8), solution.to_tiles(scales, 8), torch.randn(3 * 32))]


def _product_of_tiles(packed: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    return solution.unfused_matvec(packed.movedim(-1, 1).flatten(0, 1), scales.movedim(-1, 1).flatten(0, 1), x)


def _observe_tiles(tiles: Any, *_: Any) -> Any:
    is_view = isinstance(tiles, Tensor) and not tiles.is_contiguous()
    return "a view, with its bytes in their old order" if is_view else tiles


def _review_kernel(answer: Any) -> str | None:
    from numba.extending import is_jitted

    return None if is_jitted(answer) else "Its results are right, but it is not compiled. Put its `@njit` line back."


def _review_threads(answer: Any) -> str | None:
    """Return why a kernel does not use threads, or uses them wrongly. So far it has run on one thread."""
    if problem := _review_kernel(answer):
        return problem
    if not answer.targetoptions.get("parallel") or "prange" not in answer.py_func.__code__.co_names:
        return "Its results are right, but it uses one thread. It needs both `parallel=True` and a loop over `prange`."
    with torch.random.fork_rng([]):
        arguments = _operands(4096, 128, 16, tile_size=256)  # enough work for the threads to overlap
    with bounds_checked(answer) as on_one_thread:
        expected = on_one_thread(*arguments)
    with compiler_errors_explained():
        errors = [np.abs(answer(*arguments) - expected).max() for _ in range(_RACE_ATTEMPTS)]
    if not np.max(errors) <= 1e-4 * np.abs(expected).max():
        return (
            "It is right on one thread and wrong on several, so two threads write to the same place. "
            "Use `prange` only for the tiles, and create `sums` inside that loop."
        )
    return None


_KernelTask: Callable[..., Task] = partial(Task, guard=bounds_checked, review=_review_kernel)
_SWAPPED = "The two halves of a byte are swapped. The low four bits hold the weight with the even index."
_NO_OFFSET = "A code is its level plus 8. Subtract the 8 from both halves of the byte."
_NO_INPUT_SCALE = "The inputs' scale is missing. Each group's sum is multiplied by two scales."
_LAST_GROUP = "Only a row's last group counts. Add each group to y with `+=`."

TASKS = (
    Task(
        "quantize_weights",
        cases=lambda: [(torch.randn(5, 24), 8), (torch.randn(3, 64),), (torch.zeros(2, 8), 4)],
        hint="weight.unflatten(1, (-1, group_size)) is (rows, groups, group_size). Take amax of abs over dim=2.",
        mistakes={
            "The scale comes from the largest magnitude, which may belong to a negative weight.": (".abs()", ""),
            "The largest magnitude gets the level 7.": ("/ 7", "/ 8"),
            "Round first: the conversion to an integer only truncates.": (".round()", ""),
            "A group of zeros gets a scale of 0. Keep the largest magnitude at 1e-4 or more.": (".clamp(min=1e-4)", ""),
        },
        ties=True,
    ),
    Task(
        "pack",
        cases=lambda: [(torch.randint(-8, 8, shape, dtype=torch.int8),) for shape in ((3, 2, 4), (2, 3, 32))],
        hint="Add 8 and convert to uint8. Then codes[:, :, 0::2] are the low halves, and codes[:, :, 1::2] the high.",
        mistakes={
            _SWAPPED: ("0::2] | (codes[:, :, 1::2]", "1::2] | (codes[:, :, 0::2]"),
            "Add 8 to each level first, so that its code is not negative.": ("(levels + 8)", "levels"),
        },
    ),
    Task(
        "unpack",
        cases=lambda: [_weights(*shape)[:1] for shape in _SHAPES],
        hint="torch.stack([low, high], dim=3) puts the two codes of a byte side by side. Then flatten(2).",
        mistakes={
            _SWAPPED: ("packed & 15, packed >> 4", "packed >> 4, packed & 15"),
            _NO_OFFSET: (" - 8", ""),
            "All the low halves come first. Low and high must alternate.": ("dim=3", "dim=2"),
        },
    ),
    Task(
        "unfused_matvec",
        cases=_unfused_cases,
        hint="Multiply unpack(packed) by scales[:, :, None], flatten the last two axes, and use @.",
        mistakes={"The scales are missing.": (" * scales[:, :, None]", ".float()")},
    ),
    _KernelTask(
        "float_matvec",
        cases=lambda: [(torch.randn(rows, size).numpy(), torch.randn(size).numpy()) for rows, size in ((3, 5), (7, 2))],
        hint="Start with y = np.zeros(rows, np.float32). Each row needs its own total, which starts at np.float32(0).",
        mistakes={
            "The total still holds the earlier rows. Set it to zero for each row.": ("np.float32(0)", "y[row - 1]"),
        },
    ),
    _KernelTask(
        "fused_matvec",
        cases=_fused_cases,
        hint="Loop over row, group and pair. The byte of `pair` meets x[group, 2 * pair] and x[group, 2 * pair + 1].",
        mistakes={
            _SWAPPED: ("low * x[group, 2 * pair] + high *", "high * x[group, 2 * pair] + low *"),
            _NO_OFFSET: (" - 8", ""),
            "The scales are missing.": (" * scales[row, group]", ""),
            _LAST_GROUP: ("y[row] +=", "y[row] ="),
        },
    ),
    _KernelTask(
        "quantize_input",
        cases=_input_cases,
        hint="Go through each group twice: first for its largest magnitude, then for round(value / scale).",
        mistakes={
            "Round first: storing a float in an integer array only truncates.": ("round(", "int("),
            "The largest magnitude gets the level 127.": ("largest / 127", "largest / 7"),
        },
        ties=True,
    ),
    _KernelTask(
        "integer_matvec",
        cases=lambda: [_operands(*shape) for shape in _SHAPES],
        hint="Copy fused_matvec. Start the total at the integer 0, and convert it to float32 only after the group.",
        mistakes={
            _NO_OFFSET: (" - 8", ""),
            _NO_INPUT_SCALE: (" * x_scales[group]", ""),
        },
    ),
    Task(
        "to_tiles",
        cases=lambda: [(_weights(10, 3, 4)[0], 5), (torch.rand(6, 4), 2)],
        hint="unflatten(0, (-1, tile_size)) divides the rows. movedim(1, -1) makes a tile's rows the last axis.",
        mistakes={
            "The bytes are still in their old order in memory. Add `.contiguous()`.": (".contiguous()", ""),
            "A tile consists of neighbouring rows: the first tile has the rows from 0 to tile_size - 1.": (
                "(-1, tile_size))",
                "(tile_size, -1)).transpose(0, 1)",
            ),
        },
        observe=_observe_tiles,
    ),
    _KernelTask(
        "tiled_matvec",
        cases=_tiled_cases,
        hint="The loops are tile, group, pair, row. After a group's pairs, a second loop over the rows scales `sums`.",
        mistakes={
            _NO_INPUT_SCALE: (" * x_scales[group]", ""),
            _LAST_GROUP: ("y[tile, row] +=", "y[tile, row] ="),
            "`sums` still holds the earlier groups. Set it to zero for each group.": ("sums[:] = 0", "pass"),
        },
    ),
    _KernelTask(
        "threaded_matvec",
        cases=_tiled_cases,
        hint="Copy the body of tiled_matvec, and write prange(tiles) in place of range(tiles).",
        mistakes={},
        review=_review_threads,
    ),
)

TRITON_TASK = Task(
    "triton_matvec",
    cases=_triton_cases,
    hint=(
        "With number = tile * GROUPS + group, the bytes are at (number * 16 + pairs[:, None]) * TILE + rows[None, :], "
        "and the scales at number * TILE + rows. Keep totals of shape (16, TILE), and sum axis 0 at the end."
    ),
    mistakes={},
    guard=interpreted,
    reference=provided(_product_of_tiles),
    package="triton",
)
