"""Lab A, solved."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from course_utils import measure
from course_utils.models.resnet import ResidualBlock, ResNet

Errors = dict[str, dict[int, float]]


def inner(block: ResidualBlock, x: Tensor) -> Tensor:
    with torch.no_grad():
        return F.relu(block.bn1(block.conv1(x)))


def before_relu(block: ResidualBlock, x: Tensor) -> Tensor:
    with torch.no_grad():
        return block.bn2(block.conv2(inner(block, x))) + block.shortcut(x)


def block_inputs(model: ResNet, images: Tensor) -> dict[str, Tensor]:
    inputs = {}
    with torch.no_grad():
        x = F.relu(model.bn1(model.conv1(model.normalize(images))))
        for name, block in model.blocks().items():
            inputs[name] = x
            x = block(x)
    return inputs


def importance(block: Any, x: Tensor) -> Tensor:
    spread = inner(block, x).std(dim=(0, 2, 3))
    gain = block.bn2.weight / (block.bn2.running_var + block.bn2.eps).sqrt()
    reading = gain.view(-1, 1, 1, 1) * block.conv2.weight
    return (spread * reading.square().sum(dim=(0, 2, 3)).sqrt()).detach()


def narrow_conv(conv: Any, keep: Tensor, axis: int) -> nn.Conv2d:
    weight = conv.weight.detach().index_select(axis, keep)
    smaller = nn.Conv2d(weight.shape[1], weight.shape[0], conv.kernel_size, conv.stride, conv.padding, bias=False)
    smaller.weight = nn.Parameter(weight)
    return smaller


def narrow_batchnorm(norm: nn.BatchNorm2d, keep: Tensor) -> nn.BatchNorm2d:
    smaller = nn.BatchNorm2d(len(keep), eps=norm.eps)
    for name in ("weight", "bias", "running_mean", "running_var"):
        getattr(smaller, name).data = getattr(norm, name).detach()[keep]
    return smaller.eval()


def narrow_block(block: ResidualBlock, width: int, x: Tensor) -> ResidualBlock:
    keep = importance(block, x).topk(width).indices
    smaller = copy.deepcopy(block)
    smaller.conv1 = narrow_conv(block.conv1, keep, 0)
    smaller.bn1 = narrow_batchnorm(block.bn1, keep)
    smaller.conv2 = narrow_conv(block.conv2, keep, 1)
    return smaller


def patches(activations: Tensor) -> Tensor:
    columns = F.unfold(activations, kernel_size=3, padding=1)
    return columns.transpose(1, 2).flatten(0, 1)


def least_squares(rows: Tensor, targets: Tensor, damping: float = 1e-3) -> tuple[Tensor, Tensor]:
    row_mean, target_mean = rows.mean(dim=0), targets.mean(dim=0)
    centred = rows - row_mean
    gram = centred.T @ centred
    ridge = damping * gram.diagonal().mean() * torch.eye(len(gram))
    weight = torch.linalg.solve(gram + ridge, centred.T @ (targets - target_mean)).T
    return weight, target_mean - weight @ row_mean


def refit(block: Any, x: Tensor, wanted: Tensor) -> ResidualBlock:
    targets = (wanted - block.shortcut(x)).permute(0, 2, 3, 1).flatten(0, 2)
    weight, bias = least_squares(patches(inner(block, x)), targets)
    fitted = copy.deepcopy(block)
    fitted.conv2.weight.data = weight.reshape(block.conv2.weight.shape).contiguous()
    fitted.bn2.reset_parameters()
    fitted.bn2.bias.data = bias
    return fitted


def scan(model: ResNet, images: Tensor) -> Errors:
    inputs, errors = block_inputs(model, images), {}
    with torch.no_grad():
        logits = model(images)
        for name, block in model.blocks().items():
            x, full, trial = inputs[name], block.conv1.out_channels, copy.deepcopy(model)
            wanted = before_relu(block, x)
            errors[name] = {full: 0.0}
            for width in (3 * full // 4, full // 2, full // 4):
                trial.set_submodule(name, refit(narrow_block(block, width, x), x, wanted))
                errors[name][width] = (trial(images) - logits).square().mean().item()
    return errors


def channel_price(block: ResidualBlock, x: Tensor) -> int:
    height, width = inner(block, x[:1]).shape[2:]
    weights = block.conv1.weight[0].numel() + block.conv2.weight[:, 0].numel()
    return 2 * weights * height * width


def allocate(errors: Errors, prices: dict[str, int], saving: float) -> dict[str, int]:
    widths = {name: max(curve) for name, curve in errors.items()}
    while saving > 0:
        offers = []
        for name, now in widths.items():
            for width in errors[name]:
                if width < now:
                    saved = min((now - width) * prices[name], saving)
                    offers.append(((errors[name][width] - errors[name][now]) / saved, name, width, saved))
        _, name, width, saved = min(offers)
        widths[name] = width
        saving -= saved
    return widths


def prune_blocks(model: ResNet, widths: dict[str, int], images: Tensor) -> ResNet:
    pruned, inputs = copy.deepcopy(model), block_inputs(model, images)
    x = inputs["layer1.0"]
    for name, block in model.blocks().items():
        wanted = before_relu(block, inputs[name])
        smaller = refit(narrow_block(block, widths[name], x), x, wanted)
        pruned.set_submodule(name, smaller)
        x = F.relu(before_relu(smaller, x))
    return pruned


def half_the_flops(model: ResNet, images: Tensor) -> ResNet:
    inputs = block_inputs(model, images[:1])
    prices = {name: channel_price(block, inputs[name]) for name, block in model.blocks().items()}
    widths = allocate(scan(model, images[:128]), prices, measure.count_flops(model) / 2)
    return prune_blocks(model, widths, images)
