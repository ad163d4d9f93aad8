"""Lab F, solved."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Quantized = tuple[Tensor, Tensor, Tensor]
"""The levels, and each group's step and zero point."""
Stored = dict[str, Tensor]


def choose_grid(groups: Tensor) -> tuple[Tensor, Tensor]:
    low, high = groups.amin(dim=-1).clamp(max=0), groups.amax(dim=-1).clamp(min=0)
    steps = ((high - low) / 7).clamp(min=1e-6)
    return steps, (-low / steps).round().to(torch.uint8)


def to_levels(values: Tensor, steps: Tensor, zeros: Tensor) -> Tensor:
    levels = (values / steps).round() + zeros
    return levels.clamp(0, 7).to(torch.uint8)


def round_to_nearest(weight: Tensor, group: int = 32) -> Quantized:
    groups = weight.unflatten(1, (-1, group))
    steps, zeros = choose_grid(groups)
    levels = to_levels(groups, steps[..., None], zeros[..., None])
    return levels.flatten(1), steps, zeros


def dequantize(levels: Tensor, steps: Tensor, zeros: Tensor) -> Tensor:
    groups = levels.unflatten(1, (steps.shape[1], -1))
    return ((groups.float() - zeros[..., None]) * steps[..., None]).flatten(1)


def hessians_of(block: nn.Module, hidden: Tensor) -> dict[str, Tensor]:
    names = {layer: name for name, layer in block.named_modules() if isinstance(layer, nn.Linear)}
    hessians = {}

    def record(layer: nn.Linear, inputs: tuple[torch.Tensor]) -> None:
        x = inputs[0].flatten(0, -2)
        hessians[names[layer]] = x.T @ x / len(x)

    hooks = [layer.register_forward_pre_hook(record) for layer in names]
    try:
        block(hidden)
    finally:
        for hook in hooks:
            hook.remove()
    return hessians


def output_error(error: Tensor, hessian: Tensor) -> float:
    return ((error @ hessian) * error).sum().item()


def inverse_factor(hessian: Tensor, damping: float) -> Tensor:
    damped = hessian + torch.diag(damping * hessian.diagonal() + 1e-8)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    return torch.linalg.cholesky(inverse, upper=True)


def gptq_group(weight: Tensor, factor: Tensor, steps: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
    weight, errors = weight.clone(), torch.zeros_like(weight)
    levels = torch.zeros_like(weight, dtype=torch.uint8)
    for j in range(weight.shape[1]):
        levels[:, j] = to_levels(weight[:, j], steps, zeros)
        rounded = (levels[:, j].float() - zeros) * steps
        errors[:, j] = (weight[:, j] - rounded) / factor[j, j]
        weight[:, j + 1 :] -= errors[:, j, None] * factor[j, j + 1 :]
    return levels, errors


def gptq(weight: Tensor, hessian: Tensor, damping: float, group: int = 32) -> Quantized:
    work, factor = weight.clone(), inverse_factor(hessian, damping)
    all_levels, all_steps, all_zeros = [], [], []
    for start in range(0, weight.shape[1], group):
        now, later = slice(start, start + group), slice(start + group, None)
        steps, zeros = choose_grid(work[:, now])
        levels, errors = gptq_group(work[:, now], factor[now, now], steps, zeros)
        work[:, later] -= errors @ factor[now, later]
        all_levels.append(levels)
        all_steps.append(steps)
        all_zeros.append(zeros)
    return torch.cat(all_levels, dim=1), torch.stack(all_steps, dim=1), torch.stack(all_zeros, dim=1)


def awq_scales(hessian: Tensor, alpha: float) -> Tensor:
    scales = hessian.diagonal().sqrt().clamp(min=1e-4) ** alpha
    return scales / scales.log().mean().exp()


def search_scales(weight: Tensor, hessian: Tensor, group: int = 32) -> Tensor:
    tried = []
    for alpha in (0, 0.2, 0.4, 0.6, 0.8, 1):
        scales = awq_scales(hessian, alpha)
        rounded = dequantize(*round_to_nearest(weight * scales, group)) / scales
        tried.append((output_error(rounded - weight, hessian), alpha))
    return awq_scales(hessian, min(tried)[1])


def pack(levels: Tensor) -> Tensor:
    eights = F.pad(levels.flatten().long(), (0, -levels.numel() % 8)).view(-1, 8)
    words = (eights << 3 * torch.arange(8)).sum(dim=1)
    triples = (words[:, None] >> 8 * torch.arange(3)) & 255
    return triples.flatten().to(torch.uint8)


def unpack(packed: Tensor, rows: int, columns: int) -> Tensor:
    words = (packed.long().view(-1, 3) << 8 * torch.arange(3)).sum(dim=1)
    eights = (words[:, None] >> 3 * torch.arange(8)) & 7
    return eights.flatten()[: rows * columns].view(rows, columns).to(torch.uint8)


def compress_layer(weight: Tensor, hessian: Tensor, damping: float, group: int = 32) -> Stored:
    scales = search_scales(weight, hessian, group)
    levels, steps, zeros = gptq(weight * scales, hessian / scales.outer(scales), damping, group)
    return {"levels": pack(levels), "zeros": pack(zeros), "steps": steps.half(), "scales": scales.half()}


def restore_layer(stored: Stored) -> Tensor:
    steps, scales = stored["steps"].float(), stored["scales"].float()
    levels = unpack(stored["levels"], len(steps), len(scales))
    zeros = unpack(stored["zeros"], *steps.shape)
    return dequantize(levels, steps, zeros) / scales


def compress_blocks(blocks: nn.Sequential, hidden: Tensor, damping: float) -> dict[str, Stored]:
    stored = {}
    for index, block in enumerate(copy.deepcopy(blocks)):
        for name, hessian in hessians_of(block, hidden).items():
            weight = block.get_parameter(f"{name}.weight")
            stored[f"{index}.{name}"] = compress_layer(weight, hessian, damping)
            weight.copy_(restore_layer(stored[f"{index}.{name}"]))
        hidden = block(hidden)
    return stored


def three_bits(blocks: nn.Sequential, hidden: Tensor) -> dict[str, Stored]:
    return compress_blocks(blocks, hidden, damping=0.3)
