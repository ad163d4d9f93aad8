"""Right answers that are written unlike the solution must pass, and wrong ones that no mutant resembles must not."""

import math
import random

import pytest
import torch

from course_kit.labs import NAMES, load_lab
from course_kit.labs.evaluation import evaluate_task
from course_utils.exercises import check

LABS = {name[0]: load_lab(name) for name in NAMES}


def weight_mebibytes(parameters, bits):
    return -(-parameters * bits // 8) / 1024 / 1024


def images_needed(accuracy, margin):
    fraction = accuracy / 100
    return (196 / margin) ** 2 * fraction * (1 - fraction) // 1 + 1


def global_masks(scores, sparsity):
    ordered = sorted(value for layer in scores for value in layer.flatten().tolist())
    return [layer >= ordered[round(sparsity * len(ordered))] for layer in scores]


def smallest_tolerance(flops_at, budget):
    low, high = 0, 100
    while high - low > 1e-4:
        middle = low + (high - low) / 2
        low, high = (middle, high) if flops_at(middle) > budget else (low, middle)
    return high


def _fake_quantize(x, scale, low, high):
    """As lesson 05 defines it."""
    steps = (x / scale).clamp(low, high)
    return scale * (steps + (steps.round() - steps).detach())


def straight_through_gradient(x, upstream, scale, low, high):
    return torch.autograd.grad(_fake_quantize(x.requires_grad_(), scale, low, high), x, upstream)[0]


def scale_gradient(x, scale, low, high):
    scales = torch.full_like(x, scale, requires_grad=True)
    return torch.autograd.grad(_fake_quantize(x, scales, low, high).sum(), scales)[0]


def convolve_in_bits(x, conv, input_amax, weight_amax, bits):
    top = 2 ** (bits - 1) - 1
    weight = _fake_quantize(conv.weight, weight_amax / top, -top - 1, top)
    x = _fake_quantize(x, input_amax / (2**bits - 1), 0, 2**bits - 1)
    return torch.nn.functional.conv2d(x, weight, stride=conv.stride, padding=conv.padding)


def steps_until_flip(weight, scale, update):
    return next(steps for steps in range(999) if round((weight + steps * update) / scale) != round(weight / scale))


def tail_latency(readings, percent):
    return min(one for one in readings if sum(other <= one for other in readings) / len(readings) >= percent / 100)


def channel_statistics(images):
    pixels = images.numpy() / 255  # NumPy divides by n, and PyTorch by n - 1
    return pixels.mean(axis=(0, 2, 3)), pixels.std(axis=(0, 2, 3))


def cut_deeper(weights, masks, sparsity):
    survivors = torch.cat([weights[name][masks[name]].abs() for name in weights]).sort().values
    total = sum(mask.numel() for mask in masks.values())
    smallest_kept = survivors[len(survivors) - total + round(sparsity * total)]
    return {name: masks[name] & (weight.abs() >= smallest_kept) for name, weight in weights.items()}


def share_out(shapes, total):
    kept, left = {}, sum(map(sum, shapes))
    for shape in sorted(shapes, key=lambda shape: math.prod(shape) / sum(shape)):
        kept[shape] = min(math.prod(shape), total * sum(shape) / left)
        total, left = total - kept[shape], left - sum(shape)
    return [kept[shape] for shape in shapes]


def regrow(weight, gradient, mask, count):
    dropped = mask & (weight.abs() <= weight[mask].abs().sort().values[count - 1])
    grown = ~mask & (gradient.abs() >= gradient[~mask].abs().sort().values[-count])
    return mask.float() - dropped.float() + grown.float()


def largest_useful_rank(rows, columns):
    return max(rank for rank in range(rows) if rank * (rows + columns) < rows * columns)


def rank_for_energy(singular_values, share):
    fractions = (singular_values / singular_values.norm()) ** 2
    return next(rank for rank in range(len(fractions) + 1) if fractions[:rank].sum() >= share)


def round_with_zero_point(weight, group_size, bits):
    rounded = weight.clone()
    for row in rounded:
        for group in row.split(group_size):
            low, high = min(*group.tolist(), 0), max(*group.tolist(), 0)
            scale = (high - low) / (2**bits - 1)
            group.copy_(torch.fake_quantize_per_tensor_affine(group, scale, round(-low / scale), 0, 2**bits - 1))
    return rounded


def users_that_fit(free_bytes, blocks, kv_heads, head_width, context, bits):
    return 4 * free_bytes // (blocks * kv_heads * head_width * context * bits)


@pytest.mark.parametrize(
    "answer",
    [
        *(weight_mebibytes, images_needed, global_masks, smallest_tolerance, straight_through_gradient, scale_gradient),
        *(convolve_in_bits, steps_until_flip, tail_latency, channel_statistics, cut_deeper, share_out, regrow),
        *(largest_useful_rank, rank_for_energy, round_with_zero_point, users_that_fit),
    ],
)
def test_a_lessons_exercise_accepts_another_right_answer(answer):
    assert check(answer).message == f"{answer.__name__}: correct."


def verdict_on(name, old, new, seed=0):
    """On a lab's solution with an edit. If `old` is empty, `new` replaces the function's whole body."""
    lab, function = LABS[name[0]], name[2:]
    names = lab.solved(**{function: (old or lab.body(function), new)})
    names["random"] = random.Random(seed)
    return evaluate_task(lab, next(task for task in lab.tasks if task.name == function), names, seed)


RIGHT = [
    ("a.importance", "dim=(0, 2, 3))\n", "dim=(0, 2, 3), correction=0)\n"),
    ("b.quantize_weights", ".clamp(min=1e-4) / 127", ".div(127).clamp(min=1e-4 / 127)"),
    ("b.prepare_conv", "(bias / sum_scales)", "(bias / scales / in_grid[0])"),
    ("b.prepare_add", "round(2**24 * a_scale / out_scale)", "int(a_scale / out_scale * 2**24 + 0.5)"),
    ("c.initial_steps", "range(1, 21)", "range(20, 0, -1)"),
    ("c.collect_inputs", "no_grad", "inference_mode"),
    ("c.export", "layer.weight.detach() / layer.weight_step.detach()", "layer.weight * layer.weight_step.reciprocal()"),
    ("d.magnitude_masks", "kthvalue(removed).values", "sort().values[removed - 1]"),
    ("e.sample", "", "    return torch.tensor([random.choices(choices, k=count) for choices in space]).T"),
    ("e.expected_accuracy", "model(batch) for batch in images.split(128)", "model(x) for x in images.chunk(2)"),
    ("e.recalibrated", "layer.momentum = 1.0", "layer.reset_running_stats(); layer.momentum = None"),
    ("e.latency_table", "supernet.conv1, supernet.bn1,", "nn.Sequential(supernet.conv1, supernet.bn1),"),
    ("e.sample_within", "256", "1000"),
    ("e.crossover", "torch.rand(mothers.shape) < 0.5", "torch.randint(2, mothers.shape).bool()"),
    ("e.mutate", "torch.rand(designs.shape) < rate", "torch.full(designs.shape, rate).bernoulli().bool()"),
    (
        "e.evolve",
        "",
        """
    torch.manual_seed(random.randrange(2**32))
    population = sample_within(space, fits, 200)
    for _ in range(30):
        parents = select(population, fitness, 50)
        population = torch.cat([mutate(crossover(parents, 200), space, 0.2), parents])
        population = population[fits(population)]
    return select(population, fitness, 50)""",
    ),
    ("f.to_levels", "(values / steps).round() + zeros", "(values * steps.reciprocal() + zeros + 0.5).floor()"),
    ("f.inverse_factor", "torch.cholesky_inverse(torch.linalg.cholesky(damped))", "damped.double().inverse().float()"),
    ("f.gptq_group", "errors[:, j, None] * factor[j, j + 1 :]", "errors[:, j].outer(factor[j, j + 1 :])"),
    ("f.search_scales", "(0, 0.2, 0.4, 0.6, 0.8, 1)", "torch.linspace(1, 0, 6).tolist()"),
    ("f.compress_layer", "hessian / scales.outer(scales)", "hessian / scales / scales[:, None]"),
]


@pytest.mark.parametrize(("name", "old", "new"), RIGHT, ids=[name for name, *_ in RIGHT])
def test_a_labs_exercise_accepts_another_right_answer(name, old, new):
    assert {verdict_on(name, old, new, seed).message for seed in range(3)} == {f"{name[2:]}: correct."}


WRONG = [
    ("c.distil", "no_grad", "enable_grad", "The teacher gets gradients"),
    ("e.recalibrated", "no_grad", "enable_grad", "It records gradients"),
    ("e.expected_accuracy", "images.split(128)", "[images]", "128 at a time"),
    ("e.sample_within", "found[:count]", "torch.cat([sample(space, 50), found])[:count]", "every design fits"),
    ("e.sample_within", "found[:count]", "found", "of the shape"),
    ("e.crossover", "torch.rand(mothers.shape) < 0.5", "torch.arange(6) < torch.randint(7, (count, 1))", "same parent"),
    ("e.evolve", "[parents, children[fits(children)]]", "[children[fits(children)]]", "Good designs get lost"),
    ("e.evolve", "return parents", "return parents[:1].repeat(50, 1)", "must all differ"),
    ("e.evolve", "return parents", "return parents[[0, *range(49, 0, -1)]]", "the best must come first"),
    ("e.evolve", "range(30)", "range(20)", "30 generations"),
]


@pytest.mark.parametrize(("name", "old", "new", "advice"), WRONG, ids=[name for name, *_ in WRONG])
def test_a_labs_exercise_says_what_is_wrong(name, old, new, advice):
    verdict = verdict_on(name, old, new)
    assert verdict.status == "wrong" and advice in verdict.message
