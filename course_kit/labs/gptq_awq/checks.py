"""Lab F's checks."""

from typing import Any

import torch
from torch import Tensor, nn

from course_kit.labs.gptq_awq import solution
from course_kit.labs.lab import Task

Cases = list[tuple[Any, ...]]


def _hessian(width: int, spread: float = 1.0) -> Tensor:
    """Return the Hessian of correlated channels whose magnitudes differ."""
    x = torch.randn(200, width) + torch.randn(200, 3) @ torch.randn(3, width)
    x = x * (spread * torch.randn(width)).exp()
    return x.T @ x / len(x)


def _with_a_dead_channel(hessian: Tensor) -> Tensor:
    hessian[2], hessian[:, 2] = 0, 0
    return hessian


def _levels(*shape: int) -> Tensor:
    return torch.randint(8, shape, dtype=torch.uint8)


def _grids() -> Cases:
    one_sided = torch.stack([torch.rand(8) + 1, -torch.rand(8) - 1, torch.zeros(8)])
    return [(torch.randn(6, 8),), (torch.randn(4, 3, 8),), (one_sided,), (torch.zeros(2, 8),)]


def _block() -> nn.Module:
    inner = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Tanh())
    return nn.Sequential(nn.LayerNorm(32), inner, nn.Linear(32, 32, bias=False)).requires_grad_(False)


def _hidden() -> Tensor:
    return torch.randn(3, 20, 4) @ torch.randn(4, 32) + torch.randn(3, 20, 32) + 1


def _observe_hessians(hessians: Any, block: nn.Module, _: Tensor) -> Any:
    hooks = sum(len(layer._forward_pre_hooks) + len(layer._forward_hooks) for layer in block.modules())
    return f"{hooks} hooks left on the block" if hooks else hessians


def _groups() -> Cases:
    weight = torch.randn(12, 8)
    return [(weight, solution.inverse_factor(_hessian(8), 0.01), *solution.choose_grid(weight))]


def _wide() -> tuple[Tensor, float]:
    """Return a case with so many scales that their product is 0 in float32, as it is in a real layer."""
    return torch.diag(torch.rand(300) / 10 + 0.01), 1


def _searches() -> Cases:
    sizes = torch.logspace(-1, 1, 32)[torch.randperm(32)]
    on_the_grid = torch.tensor([-3.0, 4, 1, 2]).repeat(8, 8)
    drawn = [(torch.randn(8, 32), _hessian(32, spread), group) for spread in (0.3, 1, 2) for group in (4, 16)]
    # Each alpha wins once, because it alone puts these weights back on the grid.
    return drawn + [(on_the_grid / sizes**alpha, torch.diag(sizes**2), 4) for alpha in (0, 0.2, 0.4, 0.6, 0.8, 1)]


def _stored() -> Cases:
    steps, scales = (torch.rand(5, 3) + 0.1).half(), (torch.rand(12) + 0.5).half()
    packed = {"levels": solution.pack(_levels(5, 12)), "zeros": solution.pack(_levels(5, 3))}
    return [(packed | {"steps": steps, "scales": scales},)]


TASKS = (
    Task(
        "choose_grid",
        cases=_grids,
        hint="amin and amax take dim=-1. Clamp the one to at most 0, and the other to at least 0.",
        mistakes={
            "Eight levels have seven steps between them.": ("/ 7", "/ 8"),
            "The range must include 0, even when a group's weights all have one sign.": (
                ".clamp(max=0), groups.amax(dim=-1).clamp(min=0)",
                ", groups.amax(dim=-1)",
            ),
            "Round the zero point first: the conversion to an integer only truncates.": (".round()", ""),
            "A group of zeros gets a step of 0, which you will divide by. Keep it at 1e-6 or more.": (
                ".clamp(min=1e-6)",
                "",
            ),
        },
    ),
    Task(
        "to_levels",
        cases=lambda: [(2 * torch.randn(6, 10), torch.rand(6, 1) + 0.2, _levels(6, 1))],
        hint="Divide, round, add the zero point and clamp, all in floats. Convert last.",
        mistakes={
            "Round first: the conversion to an integer only truncates.": (".round()", ""),
            "The zero point is missing.": (" + zeros", ""),
            "Values beyond the grid must be clamped to the levels 0 and 7.": (".clamp(0, 7)", ""),
            "The highest level is 7.": ("(0, 7)", "(0, 8)"),
            "Clamp before you convert: a negative number wraps around in uint8.": (
                ".clamp(0, 7).to(torch.uint8)",
                ".long().to(torch.uint8).clamp(0, 7)",
            ),
        },
    ),
    Task(
        "round_to_nearest",
        cases=lambda: [(torch.randn(5, 24), 8), (torch.randn(3, 64),)],
        hint="weight.unflatten(1, (-1, group)) is rows × groups × group. Give the steps and zeros a last axis of 1.",
        mistakes={
            "A group is a run of neighbouring weights. Yours are spread over the row.": (
                "(-1, group))",
                "(group, -1)).transpose(1, 2)",
            ),
            "The levels should have the weight's shape again.": (".flatten(1)", ""),
        },
    ),
    Task(
        "dequantize",
        cases=lambda: [(_levels(5, width), torch.rand(5, 3) + 0.1, _levels(5, 3)) for width in (12, 24)],
        hint="There are steps.shape[1] groups in a row. Convert the levels to floats before you subtract.",
        mistakes={
            "In uint8, 2 − 3 is 255. Convert to floats before you subtract.": (".float()", ""),
            "The zero point is missing.": (" - zeros[..., None]", ""),
            "Neighbouring weights share a step. That takes `repeat_interleave`, and not `repeat`.": (
                "((groups.float() - zeros[..., None]) * steps[..., None]).flatten(1)",
                "(levels.float() - zeros.repeat(1, groups.shape[2])) * steps.repeat(1, groups.shape[2])",
            ),
        },
    ),
    Task(
        "hessians_of",
        cases=lambda: [(_block(), _hidden())],
        hint="A pre-hook is called with the layer and a tuple of its inputs. flatten(0, -2) makes a row of each token.",
        mistakes={
            "Divide by the number of tokens.": (" / len(x)", ""),
            "Divide by the number of tokens in all windows, not by the number of windows.": ("len(x)", "len(hidden)"),
            "Do not subtract the mean: a constant input multiplies the error too.": (
                "x.T @ x / len(x)",
                "x.T.cov(correction=0)",
            ),
            "Those are of the layers' outputs. The error is multiplied by the input.": (
                "inputs[0].",
                "layer.forward(inputs[0]).",
            ),
            "Every hook writes under the last name. Each must remember its own.": (
                "[names[layer]]",
                "[[*names.values()][-1]]",
            ),
            "Your hooks are still on the layers, and would run at every later call.": ("hook.remove()", "pass"),
        },
        observe=_observe_hessians,
    ),
    Task(
        "output_error",
        cases=lambda: [(torch.randn(6, 6), _hessian(6)), (torch.randn(3, 8), _hessian(8))],
        hint="Row i of error @ hessian is e_i H. Multiply by the error element by element, and add everything up.",
        mistakes={
            "Sum over the rows, and do not average.": (".sum()", ".sum(dim=1).mean()"),
            "That also adds the products of different rows. Only e_i H e_i belongs.": (") * error)", ") @ error.T)"),
            "That uses only the Hessian's diagonal.": ("error @ hessian", "error * hessian.diagonal()"),
        },
    ),
    Task(
        "inverse_factor",
        cases=lambda: [(_hessian(6, 0.5), 0.1), (_hessian(8, 0.5), 1.0), (_with_a_dead_channel(_hessian(4)), 0.5)],
        hint="torch.diag makes a matrix of a vector. Invert, and then call torch.linalg.cholesky with upper=True.",
        mistakes={
            "That is the lower factor. GPTQ reads the rows of the upper one.": (", upper=True", ""),
            "Damp each channel by a fraction of its own entry, not of the diagonal's mean.": (
                "hessian.diagonal()",
                "hessian.diagonal().mean().expand(len(hessian))",
            ),
            "The damping is missing.": ("damping * ", "0 * "),
            "That is the factor of the Hessian. Invert it first.": ("(inverse, ", "(damped, "),
            "`cholesky_inverse` takes the matrix's Cholesky factor, and not the matrix.": (
                "torch.linalg.cholesky(damped))",
                "damped)",
            ),
            "Invert first, and then factor. The other order gives a different matrix.": (
                "torch.linalg.cholesky(inverse, upper=True)",
                "torch.linalg.cholesky(damped, upper=True).inverse()",
            ),
        },
        tolerance=1e-3,
    ),
    Task(
        "gptq_group",
        cases=_groups,
        hint="Work on a clone. The update is an outer product: this column's errors, by the rest of the factor's row.",
        mistakes={
            "The later columns are never updated: this is round-to-nearest.": ("-= errors", "-= 0 * errors"),
            "The update has the wrong sign, and adds to the error that it should cancel.": ("-=", "+="),
            "Round each column as the earlier updates have left it, not as it was given.": (
                "to_levels(weight[:, j]",
                "to_levels((weight[:, j] + errors[:, :j] @ factor[:j, j])",
            ),
            "Divide the error by the factor's diagonal entry.": (" / factor[j, j]", ""),
            "The error is the weight minus its rounded value.": ("weight[:, j] - rounded", "rounded - weight[:, j]"),
            "In uint8, 2 − 3 is 255. Convert the levels to floats before you subtract.": (".float()", ""),
        },
        tolerance=1e-3,
    ),
    Task(
        "gptq",
        cases=lambda: [(torch.randn(6, 32), _hessian(32), 0.05, 8), (torch.randn(3, 64), _hessian(64), 0.5)],
        hint="With the slices `now` and `later`, a group needs factor[now, now], and its update factor[now, later].",
        mistakes={
            "A group's errors never reach the later groups.": ("-= errors", "-= 0 * errors"),
            "The update of the later groups has the wrong sign.": ("-=", "+="),
            "Choose a group's grid from its updated weights, not from the original ones.": (
                "choose_grid(work",
                "choose_grid(weight",
            ),
            "Each group has its own square on the factor's diagonal.": ("factor[now, now]", "factor[:group, :group]"),
        },
        tolerance=1e-3,
    ),
    Task(
        "awq_scales",
        cases=lambda: [(_hessian(8), 0.4), (_hessian(6), 1), (_with_a_dead_channel(_hessian(6)), 0.6), _wide()],
        hint="The geometric mean is the exponential of the mean logarithm.",
        mistakes={
            "The diagonal holds mean squares. Take the root.": (".sqrt().clamp(min=1e-4)", ".clamp(min=1e-8)"),
            "Divide by the scales' geometric mean.": (" / scales.log().mean().exp()", ""),
            "A product of hundreds of scales underflows. Take the exponential of the mean logarithm.": (
                "scales.log().mean().exp()",
                "scales.prod().pow(1 / len(scales))",
            ),
            "That is the arithmetic mean. Use the geometric one.": (".log().mean().exp()", ".mean()"),
            "A channel with large inputs should get a large scale.": ("** alpha", "** -alpha"),
        },
    ),
    Task(
        "search_scales",
        cases=_searches,
        hint="Multiply by the scales, round, dequantize, divide by the scales, and only then compare with the weight.",
        mistakes={
            "Divide by the scales again before you compare with the weight.": (")) / scales", "))"),
            "The weights are multiplied by the scales before the rounding, and divided after it.": (
                "weight * scales, group)) / scales",
                "weight / scales, group)) * scales",
            ),
            "Try an alpha of 0 too, which is plain round-to-nearest.": ("(0, 0.2", "(0.2"),
            "Try an alpha of 1 too.": ("0.8, 1)", "0.8)"),
            "That keeps the largest error.": ("min(", "max("),
            "Pass `group` on to `round_to_nearest`.": ("scales, group)", "scales)"),
        },
    ),
    Task(
        "pack",
        cases=lambda: [(_levels(2, 8),), (_levels(3, 7),), (_levels(2, 3, 3),), (_levels(1),)],
        hint="In int64, shift each row of eight levels left by 0, 3, ..., 21 and sum. Byte k is (word >> 8 * k) & 255.",
        mistakes={
            "The first level belongs in the lowest bits.": ("torch.arange(8)", "torch.arange(8).flip(0)"),
            "The lowest byte of a word comes first.": ("torch.arange(3)", "torch.arange(3).flip(0)"),
            "A multiple of eight needs no padding.": ("-levels.numel() % 8", "8 - levels.numel() % 8"),
            "The padding goes at the end.": ("(0, -levels.numel() % 8)", "(-levels.numel() % 8, 0)"),
            "Bits were shifted out of a uint8. Convert to int64 first.": (
                "(eights << 3 * torch.arange(8))",
                "((eights << 3 * torch.arange(8)) & 255)",
            ),
        },
    ),
    Task(
        "unpack",
        cases=lambda: [(solution.pack(_levels(*shape)), *shape) for shape in ((2, 8), (3, 7), (1, 1))],
        hint="Join each three bytes into a word, in int64. Level k is (word >> 3 * k) & 7. Cut the padding off.",
        mistakes={
            "The first level is in the lowest bits.": ("torch.arange(8)", "torch.arange(8).flip(0)"),
            "The lowest byte of a word comes first.": ("torch.arange(3)", "torch.arange(3).flip(0)"),
            "Bits were shifted out of a uint8. Convert to int64 first.": (".sum(dim=1)", ".sum(dim=1) & 255"),
            "After the shift, keep only the lowest three bits: `& 7`.": (" & 7", ""),
        },
    ),
    Task(
        "compress_layer",
        cases=lambda: [(torch.randn(6, 32), _hessian(32, 1.5), 0.1, 8), (torch.randn(3, 64), _hessian(64, 1.5), 0.5)],
        hint="Entry (i, j) of the Hessian is divided by scales[i] * scales[j]. `.half()` converts to float16.",
        mistakes={
            "GPTQ needs the Hessian of the scaled inputs, x / s.": (" / scales.outer(scales)", ""),
            "The inputs are divided by the scales, and so is their Hessian.": ("hessian / scales", "hessian * scales"),
            "GPTQ should round the scaled weights.": ("weight * scales", "weight"),
            "The zero points are packed too.": ("pack(zeros)", "zeros"),
            "Store the steps and the scales in float16.": (".half()", ""),
        },
        tolerance=2e-3,
    ),
    Task(
        "restore_layer",
        cases=_stored,
        hint="The steps are rows × groups, and there is one scale for each column. Convert both to float32 first.",
        mistakes={
            "Those are the scaled weights. Divide by the scales.": (" / scales", ""),
            "The weights were multiplied by the scales, so divide.": ("/ scales", "* scales"),
        },
        tolerance=2e-3,
    ),
    Task(
        "compress_blocks",
        cases=lambda: [(nn.Sequential(_block(), _block()), _hidden(), 0.2)],
        hint="In a deep copy: take a block's Hessians, compress each layer, put its restored weight in, run the block.",
        mistakes={
            "Every block gets the first one's input. Move `hidden` on.": ("hidden = block(hidden)", "pass"),
            "The next block's input should come from the rounded block, and yours is from the original.": (
                "weight.copy_(",
                "(",
            ),
        },
        tolerance=2e-3,
    ),
)
