"""Torch-Pruning's group-magnitude pruner (Fang et al., 2023), brought to a FLOPs budget."""

import copy

import torch
from torch import nn

from course_utils import CourseError, measure
from course_utils.models import ResNet
from studies.peers import import_peer

_STEPS = 400


def prune(model: ResNet, flops: float, *, global_ranking: bool = True) -> nn.Module:
    """Return a copy with at most `flops`. It removes a few channels at a time, as that project's benchmarks do."""
    pruning = import_peer("torch_pruning")
    model = copy.deepcopy(model).cpu().eval()
    # The padding shortcuts fix the stages' widths, as they do for FastNAS.
    fixed = [model.conv1, model.linear, *(block.conv2 for block in model.blocks().values())]
    pruner = pruning.pruner.BasePruner(
        model,
        torch.zeros(1, *measure.IMAGE_SHAPE),
        pruning.importance.GroupMagnitudeImportance(p=2),
        global_pruning=global_ranking,
        pruning_ratio=0.99,
        iterative_steps=_STEPS,
        ignored_layers=fixed,
    )
    for _ in range(_STEPS):
        if measure.count_flops(model) <= flops:
            return model
        pruner.step()
    raise CourseError(f"Torch-Pruning did not reach {flops:,.0f} FLOPs.\nRaise the budget.")
