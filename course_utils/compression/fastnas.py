"""Channel pruning under a FLOPs budget with Model Optimizer's FastNAS, and workarounds for its pitfalls."""

import copy
import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from course_utils.compression.batchnorm import calibration_batches
from course_utils.compression.budgets import flops_budget, in_millions
from course_utils.compression.model_optimizer import quietly, require_model_optimizer
from course_utils.measure import accuracy, count_flops
from course_utils.models import ResNet
from course_utils.recipes import Recipe
from shrinker.core import CourseError, progress_bar
from shrinker.core.devices import device_of
from shrinker.layers.changes import record_change
from shrinker.layers.low_bit import refuse_rounded
from shrinker.loading.images.splits import ImageData
from shrinker.passes.batchnorm import Loader, recalibrate

__all__ = ["calibration_batches", "prune", "quietly", "recalibrate", "require_model_optimizer"]

DIVISORS = (16, 8)
_CALIBRATION_BATCH = 32


def prune(
    model: nn.Module,
    data: ImageData,
    flops: float | str = "74%",
    *,
    channel_divisor: int | None = None,
    calibration: Loader | None = None,
    trained_with: Recipe | None = None,
) -> nn.Module:
    """Return a narrower copy of `model` within `flops`, chosen on `data.validation`, with BatchNorm recalibrated.

    Channels go in multiples of `channel_divisor`: by default 16, or 8 when 16 cannot reach the budget.
    `calibration` is a loader of training images, by default the first of `data.train`. Give the recipe
    that the model was `trained_with`, and they get its augmentation, which recalibrates better.
    """
    budget, divisor = plan(model, data, flops, channel_divisor)
    import modelopt.torch.nas as mtn
    import modelopt.torch.prune as mtp
    from modelopt.torch.nas.utils import sort_parameters

    loader = data.train.batches(_CALIBRATION_BATCH) if calibration is None else calibration
    batches = calibration_batches(loader, trained_with)
    with progress_bar("FastNAS", None, unit=" subnets") as bar, quietly():

        def score(subnet: nn.Module) -> float:
            bar.update()
            return accuracy(subnet, data.validation)

        # No search checkpoint: Model Optimizer would reuse one even after the weights have changed.
        config = {"data_loader": batches, "collect_func": lambda images: images, "score_func": score, "verbose": False}
        subnet, search = mtp.prune(plain_copy(model), _mode(divisor), {"flops": budget}, _example(model, data), config)
        if not search["best"]["is_satisfied"]:
            # Its bisection never reaches the top of its range, where the smallest subnet is.
            space = mtn.convert(plain_copy(model), _mode(divisor))
            sort_parameters(space)
            mtn.sample(space, min)
            subnet = mtn.export(space)
    # It leaves the statistics of the last subnet that it tried, which need not be the one that it chose.
    return record_change("resize", model, recalibrate(subnet, batches).eval())


def plan(model: nn.Module, data: ImageData, flops: float | str, channel_divisor: int | None) -> tuple[float, int]:
    """Return the budget in FLOPs and a divisor that reaches it. Only shapes matter, so this can precede training."""
    refuse_rounded(model, "narrow")
    dense_flops = count_flops(model, data.image_shape)
    budget = flops_budget(flops, dense_flops)
    candidates = divisors(channel_divisor)
    require_model_optimizer()
    for divisor in candidates:
        smallest = smallest_flops(model, data, divisor)
        if smallest <= budget:
            return budget, divisor
    half = divisor // 2
    or_finer = f", or pass channel_divisor={half} (--divisor {half} on the command line)" if half else ""
    if smallest >= dense_flops:
        raise CourseError(
            f"There is nothing to prune: with channels in multiples of {divisor}, FastNAS can narrow no layer.\n"
            f"Use a wider model{or_finer}."
        )
    rounded_up = math.ceil(smallest / 1e5) * 1e5  # so that the number shown is itself a budget that works
    raise CourseError(
        f"A budget of {in_millions(budget)} FLOPs is out of reach: with channels in multiples of {divisor}, "
        f"the smallest subnet has {in_millions(rounded_up)}.\nRaise the budget{or_finer}."
    )


def divisors(channel_divisor: int | None) -> tuple[int, ...]:
    """Return the channel divisors to try, coarsest first."""
    if channel_divisor is not None and (not isinstance(channel_divisor, Integral) or channel_divisor < 1):
        raise CourseError(
            f"The channel divisor {channel_divisor!r} cannot be used.\nGive a whole number such as 8 or 16."
        )
    return DIVISORS if channel_divisor is None else (int(channel_divisor),)


def untraced_layers(model: nn.Module) -> list[str]:
    """Describe the layers that Model Optimizer cannot trace. Channels that go in or out of them stay."""
    require_model_optimizer()
    from modelopt.torch.trace import recursive_trace

    model = plain_copy(model)
    with quietly():
        graphs = recursive_trace(model)
    return [
        f"{name} ({type(layer).__name__})".lstrip() for name, layer in model.named_modules() if graphs.is_failed(layer)
    ]


def smallest_flops(model: nn.Module, data: ImageData, divisor: int) -> float:
    """Return the FLOPs of the smallest subnet, or infinity if FastNAS can narrow no layer."""
    import modelopt.torch.nas as mtn
    from modelopt.torch.opt.conversion import ApplyModeError

    with quietly():
        try:
            space = mtn.convert(plain_copy(model), _mode(divisor))
        except ApplyModeError as error:
            if "does not contain any configurable" not in str(error):
                raise
            return math.inf
        mtn.sample(space, min)
        with mtn.no_modelopt_patches():  # or it would ask for data to recalibrate with
            return float(mtn.inference_flops(space, _example(model, data), unit=1))


def _mode(divisor: int) -> list[tuple[str, Any]]:
    """Return Model Optimizer's `mode` argument for FastNAS with channels in multiples of `divisor`."""
    from modelopt.torch.prune.fastnas import FastNASConfig

    config = FastNASConfig()
    config["nn.Conv2d"]["*"]["channel_divisor"] = divisor
    config["nn.BatchNorm2d"]["*"]["feature_divisor"] = divisor
    return [("fastnas", config)]


def _example(model: nn.Module, data: ImageData) -> Tensor:
    return torch.zeros(1, *data.image_shape, device=device_of(model))


def plain_copy(model: nn.Module) -> nn.Module:
    """Return a copy that FastNAS accepts, without channels-last weights or the marks of an earlier pruning.

    FastNAS changes the model that it is given, so it always gets a copy.
    """
    plain = copy.deepcopy(model).to(memory_format=torch.contiguous_format).eval()
    for attributes in map(vars, plain.modules()):
        if "_dynamic_depth" in attributes:
            del attributes["_dynamic_depth"], attributes["depth"]
        for name in ("_modelopt_state", "_modelopt_state_version"):
            attributes.pop(name, None)
    return plain.requires_grad_(True) if type(model) is ResNet else plain
