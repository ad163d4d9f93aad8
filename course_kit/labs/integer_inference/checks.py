"""Lab B's checks."""

from typing import Any

import torch
from torch import Tensor, nn

from course_kit.labs.images import as_if_trained, small_network
from course_kit.labs.integer_inference.solution import Grid, calibrate, convert, fixed_point, prepare_add
from course_kit.labs.lab import Task

Cases = list[tuple[Any, ...]]


def _levels(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def _grid() -> Grid:
    return 0.01 + 0.02 * torch.rand(()).item(), int(torch.randint(20, 200, ()))


def _pair(stride: int = 1, width: int = 4) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    norm = as_if_trained(nn.BatchNorm2d(width, eps=0.05))
    return nn.Conv2d(4, width, 3, stride, 1, bias=False).eval(), norm


def _tensors_to_cover() -> Cases:
    # Zero lies at 63.75 steps between the ends, and at 191.25 between their negatives: one rounds up, and one down.
    ends = torch.tensor([-1.0, 3.0])
    return [(torch.randn(50),), (torch.rand(9) + 1,), (-torch.rand(9) - 1,), (ends,), (-ends,), (torch.zeros(3),)]


def _filters() -> Cases:
    weight = torch.randn(4, 3, 3, 3) * torch.tensor([1, 0.1, 0, 3]).view(-1, 1, 1, 1)
    weight[0, 0, 0, 0] = -6
    below_the_floor = 1e-5 * torch.randn(2, 3, 3, 3) * torch.tensor([1, 0]).view(-1, 1, 1, 1)
    return [(weight,), (below_the_floor,)]


def _integer_layers() -> Cases:
    weights = torch.randint(-127, 128, (2, 4, 3, 3, 3), dtype=torch.int8)
    bias = torch.randint(-9999, 9999, (4,), dtype=torch.int32)
    return [(_levels(2, 3, 4, 5), 0, weights[0], bias, 1), (_levels(1, 3, 6, 6), _grid()[1], weights[1], bias, 2)]


def _factors() -> Cases:
    return [
        (10 ** (-4 * torch.rand(8, dtype=torch.float64)),),
        (torch.tensor([0.25, 1.5, 0.5 - 2**-40], dtype=torch.float64),),
    ]


def _sums() -> Cases:
    sums = torch.randint(-90_000, 90_000, (2, 3, 4, 3), dtype=torch.int32)
    halves = torch.arange(-6, 6, dtype=torch.int32).view(1, 1, 3, 4)
    return [
        (sums, *fixed_point((1 + torch.rand(3)) * torch.tensor([0.001, 0.0005, 0.002])), _grid()[1]),
        (halves, *fixed_point(torch.tensor([0.5])), 100),
    ]


def _observe_factors(step: Any, *_: Any) -> Any:
    """Replace each multiplier and shift by their factor, since a multiplier's last bits depend on float rounding."""
    if isinstance(step, list):
        return list(map(_observe_factors, step))
    if not isinstance(step, dict):
        return step
    seen = {key: _observe_factors(value) for key, value in step.items()}
    if all(isinstance(seen.get(key), Tensor) and seen[key].dtype == torch.int64 for key in ("multiplier", "shift")):
        seen["multiplier / 2**shift"] = seen.pop("multiplier").double() / 2.0 ** seen.pop("shift").double()
    return seen


def _sums_to_prepare() -> Cases:
    """Return three cases of three grids. In the last two, one multiplier rounds up and the other down."""
    third = (0.01, 7)
    two_thirds = (0.02, 0)
    return [(_grid(), _grid(), _grid()), (third, two_thirds, (0.03, 0)), (two_thirds, third, (0.03, 9))]


def _calibrated() -> tuple[Any, dict[str, Grid]]:
    model = small_network()
    return model, calibrate(model, torch.rand(4, 3, 8, 8))


def _with_zero_points() -> Any:
    """Return an integer network without a zero point of 0, which a ReLU gives and which hides several mistakes."""
    model, grids = _calibrated()
    return convert(model, {name: (2 * scale, zero_point or 40) for name, (scale, zero_point) in grids.items()})


def _blocks() -> Cases:
    plain, strided, _ = _with_zero_points()["blocks"]
    return [(plain, _levels(2, 4, 6, 6) // 2), (strided, _levels(2, 4, 6, 6) // 2)]


TASKS = (
    Task(
        "choose_grid",
        cases=_tensors_to_cover,
        hint="Stretch the range to include 0. There are 255 steps between 256 levels. Use .item() and round().",
        mistakes={
            "The range must include 0, even when the values do not.": (
                "min(x.min().item(), 0), max(x.max().item(), 0)",
                "x.min().item(), x.max().item()",
            ),
            "256 levels have 255 steps between them.": ("/ 255", "/ 256"),
            "Round the zero point to the nearest integer: int() cuts the fraction off.": ("round(", "int("),
            "The zero point has the wrong sign. It counts the steps from the smallest value up to 0.": ("(-s", "(s"),
        },
    ),
    Task(
        "quantize",
        cases=lambda: [(3 * torch.randn(6, 40), _grid()), (torch.randn(2, 3, 4, 4), (0.02, 0))],
        hint="Divide, round, add the zero point and clamp while the values are floats. Convert last.",
        mistakes={
            "Converting to an integer cuts the fraction off. Round first.": (".round()", ""),
            "The zero point is missing.": (" + zero_point", ""),
            "Values beyond the range wrap around. Clamp before you convert.": (".clamp(0, 255)", ".long()"),
        },
        ties=True,
    ),
    Task(
        "calibrate",
        cases=lambda: [(small_network(), torch.rand(4, 3, 8, 8))],
        hint="Write the forward pass out, one line for each row of the table, and keep each grid as you go.",
        mistakes={
            'The "input" is the image after `model.normalize`.': (
                '"input": choose_grid(x)',
                '"input": choose_grid(images)',
            ),
            "The branch has no ReLU of its own, and is negative in places.": ("(branch)", "(branch.relu())"),
            "The shortcut is missing from the blocks' outputs.": (" + block.shortcut(x)", ""),
        },
    ),
    Task(
        "fold",
        cases=lambda: [_pair()],
        hint="The gain has one value for each filter. gain.view(-1, 1, 1, 1) lines it up with the weight's axis 0.",
        mistakes={
            "BatchNorm's `eps` is missing under the root. Read it from the layer.": (" + norm.eps", ""),
            "Divide by the square root of the variance.": (".sqrt()", ""),
            "The gain belongs to the filters, on axis 0, not to the inputs.": ("view(-1, 1, 1, 1)", "view(-1, 1, 1)"),
            "The mean must be multiplied by the gain too.": ("gain * norm.running_mean", "norm.running_mean"),
        },
    ),
    Task(
        "quantize_weights",
        cases=_filters,
        hint="amax(dim=(1, 2, 3)) of the magnitudes gives one value for each filter. Clamp it, then divide by 127.",
        mistakes={
            "Each filter needs a scale of its own.": (".amax(dim=(1, 2, 3))", ".max().expand(len(weight))"),
            "The largest magnitude may be a negative weight's.": (".abs()", ""),
            "The largest magnitude must land on 127: int8 has no +128.": ("/ 127", "/ 128"),
            "A filter of zeros gets a scale of 0. Clamp the largest magnitude to at least 1e-4.": (
                ".clamp(min=1e-4)",
                "",
            ),
            "Converting to an integer cuts the fraction off. Round first.": (".round()", ""),
        },
        ties=True,
    ),
    Task(
        "integer_conv",
        cases=_integer_layers,
        hint="x.unfold(2, 3, stride).unfold(3, 3, stride) is N × C × H' × W' × 3 × 3. Move C next to the 3s.",
        mistakes={
            "The zero point is missing.": (" - zero_point", ""),
            "The border holds the level 0, which is not the value 0. Subtract the zero point first, then pad.": (
                "q.int() - zero_point, (1, 1, 1, 1))",
                "q.int(), (1, 1, 1, 1)) - zero_point",
            ),
            "The subtraction wrapped around in uint8. Convert to int32 first.": (
                "q.int() - zero_point",
                "(q - zero_point).int()",
            ),
            "The bias is missing.": (" + bias", ""),
            "The values are right, but `sum` makes int64 of any integers. Convert to int32.": (
                "sums.p",
                "sums.long().p",
            ),
            "A window's values must be in the weight's order: channel, row, column.": ("1, 4, 5)", "4, 5, 1)"),
        },
        integers_only=True,
    ),
    Task(
        "fixed_point",
        cases=_factors,
        hint="M = f * 2**e = (f * 2**31) / 2**(31 - e). Work in float64. Where you halve m, halve 2**n too.",
        mistakes={
            "A fraction just below 1 gives m = 2**31, which is too large. Halve m, and shift by one less.": (
                "== 2**31",
                "== 0",
            ),
            "The shift must also undo the 31 bits by which the fraction was scaled.": ("31 - exponent", "-exponent"),
            "The exponent has the wrong sign: a smaller factor needs a longer shift.": ("31 - exp", "31 + exp"),
            "float32 has only 24 bits. Stay in float64.": (".double()", ".float()"),
            "Round the multiplier to the nearest integer.": (".round()", ""),
        },
    ),
    Task(
        "requantize",
        cases=_sums,
        hint="view(-1, 1, 1) lines a value per channel up with the sums. Half of 2**shift is 1 << (shift - 1).",
        mistakes={
            "A shift alone rounds down. Add half of 2**shift first.": (" + half", ""),
            "The zero point is missing.": (" + zero_point", ""),
            "In Python, `a >> n + z` means `a >> (n + z)`. Put brackets around the shift.": (
                "shift\n    return (levels + zero_point)",
                "shift + zero_point\n    return levels",
            ),
            "Each channel has a shift of its own. View it as (-1, 1, 1), as you do the multiplier.": (
                "shift.view(-1, 1, 1)",
                "shift",
            ),
            "Dividing by 2**shift is a shift to the right: `>>`.": (">> shift", "<< shift"),
            "Values beyond 0 to 255 wrap around. Clamp before you convert.": (".clamp(0, 255)", ""),
            "Add the zero point before you clamp.": (
                "(levels + zero_point).clamp(0, 255)",
                "(levels.clamp(0, 255) + zero_point)",
            ),
        },
        integers_only=True,
    ),
    Task(
        "prepare_conv",
        # With fewer filters, a bias that is rounded the wrong way could pass for a tie.
        cases=lambda: [(*_pair(), _grid(), _grid()), (*_pair(2, width=32), (0.02, 0), _grid())],
        hint="fold, then quantize_weights. The sums' scale is scales * the input's scale: the bias and factor need it.",
        mistakes={
            "The bias is added to the sums, so it needs their scale: the weight's times the input's.": (
                "bias / sum_scales",
                "bias / scales",
            ),
            "The factor is the sums' scale over the output's.": ("sum_scales / out_grid[0]", "sum_scales"),
            "Converting the bias to an integer cuts the fraction off. Round first.": (".round()", ""),
            "The factor is upside down.": ("sum_scales / out_grid[0]", "out_grid[0] / sum_scales"),
            "The convolution's stride was lost.": ("conv.stride[0]", "1"),
        },
        observe=_observe_factors,
        ties=True,
    ),
    Task(
        "prepare_add",
        cases=_sums_to_prepare,
        hint="Each input's multiplier is round(2**24 * its scale / the output's scale).",
        mistakes={
            "Divide by the output's scale.": (" / out_scale", ""),
            "The multipliers carry 24 bits after the point: scale them by 2**24.": ("2**24 * ", ""),
            "Round the multipliers to the nearest integer: int() cuts the fraction off.": ("round(", "int("),
        },
    ),
    Task(
        "run_add",
        cases=lambda: [(prepare_add(_grid(), _grid(), _grid()), _levels(2, 3, 8, 8), _levels(2, 3, 8, 8))],
        hint="In int64: take each zero point off, multiply, add both and 2**23, shift by 24, add out_zero, clamp.",
        mistakes={
            "A shift alone rounds down. Add 2**23 first.": (" + 2**23", ""),
            "That rounds twice. Add the two products first, and shift once.": (
                "(first + second + 2**23) >> 24",
                "((first + 2**23) >> 24) + ((second + 2**23) >> 24)",
            ),
            "The output's zero point is missing.": (' + add["out_zero"]', ""),
            "Values beyond 0 to 255 wrap around. Clamp before you convert.": (".clamp(0, 255)", ""),
        },
        integers_only=True,
    ),
    Task(
        "run_block",
        cases=_blocks,
        hint="F.pad(x, (0, 0, 0, 0, before, after), value=...) adds channels. The branch is `a`, and the shortcut `b`.",
        mistakes={
            "The new channels must hold the value 0, which is the level b_zero.": (
                ', value=block["add"]["b_zero"]',
                "",
            ),
            "Half of the new channels go before the old ones, and half after.": ("extra // 2, extra // 2", "0, extra"),
            "The branch is the sum's `a`, and the shortcut its `b`.": ("branch, shortcut)", "shortcut, branch)"),
        },
        integers_only=True,
    ),
    Task(
        "convert",
        cases=lambda: [_calibrated()],
        hint="Keep the grid of the tensor that enters the block in a variable. It starts as the stem's.",
        mistakes={
            "Each block's input is on the grid of the block before it.": ("before = out", "pass"),
            "The branch is the sum's `a`, and the block's input its `b`.": ("(branch, before,", "(before, branch,"),
            "conv2 writes onto the branch's grid. Only the sum is on the block's.": ("inner, branch)", "inner, out)"),
        },
        observe=_observe_factors,
        ties=True,
    ),
    Task(
        "run_network",
        cases=lambda: [(_with_zero_points(), _levels(3, 3, 8, 8))],
        hint="table[color][pixels[:, color].long()] looks one colour up. sum gives int64, unless you pass dtype.",
        mistakes={
            "Take the classifier's `in_zero` off before you sum over positions.": (' - classifier["in_zero"]', ""),
            "The classifier's bias is missing.": (' + classifier["bias"]', ""),
            "Each colour has a row of its own in the table.": ('["table"][color]', '["table"][0]'),
        },
        integers_only=True,
    ),
)
