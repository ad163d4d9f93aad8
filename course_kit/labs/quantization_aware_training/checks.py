"""Lab C's checks."""

from typing import Any

import torch
from torch import Tensor, nn

from course_kit.labs.images import as_if_trained, small_network
from course_kit.labs.lab import Task
from course_kit.labs.quantization_aware_training.solution import block_convolutions
from course_kit.labs.rules import RuleViolation


def _learnable(tensor: Tensor) -> Tensor:
    """Return the tensor as a leaf in float64, where the order of operations cannot flip a rounding."""
    return tensor.double().requires_grad_()


def _observe_gradients(result: Any, **sources: Tensor) -> Any:
    """Return the result with its gradients with respect to `sources`."""
    if not isinstance(result, Tensor):
        return result
    upstream = torch.linspace(1, 2, result.numel(), dtype=result.dtype).view(result.shape)
    zero = sum(0 * source.sum() for source in sources.values())  # so that a detached source gets zeros, and no error
    total = (upstream * result).sum() + zero
    gradients = torch.autograd.grad(total, list(sources.values()))
    labels = [f"gradient of {name}" for name in sources]
    return {"values": result, **dict(zip(labels, gradients, strict=True))}


def _quantizers() -> list[tuple[Any, ...]]:
    per_filter = _learnable(torch.randn(3, 2, 3, 3)), _learnable(0.2 + torch.rand(3, 1, 1, 1) / 5), -4, 3
    return [(_learnable(4 * torch.rand(5, 8)), _learnable(torch.tensor([0.4])), 0, 7), per_filter]


def _rows() -> list[tuple[Any, ...]]:
    signed = torch.randn(6, 300).double() * torch.arange(6).view(6, 1)
    signed[:, 0] = -1.7 * signed.abs().amax(dim=1)
    narrowest_wins = torch.tensor([[1] + [0.05] * 599])
    widest_wins = torch.tensor([[3] + [1.05] * 59])
    return [
        (signed[1:], -4, 3),
        (torch.randn(1, 500).double().square(), 0, 7),
        (signed, -2, 1),
        (torch.randint(-3, 4, (2, 60)) / 3, -4, 3),
        (narrowest_wins, -2, 1),
        (widest_wins, -4, 3),
    ]


def _observe_steps(steps: Any, rows: Tensor, *_: Any) -> Any:
    """Return the steps, unless a row of zeros has a step of 0. Any tiny step suits such a row."""
    if isinstance(steps, Tensor) and steps.shape == (len(rows),) and (steps[~rows.any(dim=1)] == 0).any():
        raise RuleViolation("A row of zeros gets a step of 0. Clamp the largest magnitude to at least 1e-8.")
    return steps


def _with_steps(conv: Any, bits: int) -> Any:
    """Give `conv` the attributes of the notebook's own `QuantizedConv`, and return it."""
    conv.bits = bits
    conv.input_step = nn.Parameter(0.1 + torch.rand(1) / 20)
    spread = conv.weight.detach().std() / 2 ** max(bits - 3, 0)  # so that some weights are clipped at any bits
    conv.weight_step = nn.Parameter(spread * (0.4 + torch.rand(len(conv.weight)) / 4))
    return conv


def _layers() -> list[tuple[Any, ...]]:
    convs = {4: nn.Conv2d(3, 3, 3, 2, 1, bias=False), 2: nn.Conv2d(2, 4, 3, 1, 1, bias=False)}
    return [
        (_with_steps(conv, bits).double(), _learnable(2.6 * torch.rand(2, conv.in_channels, 6, 6) - 0.3))
        for bits, conv in convs.items()
    ]


def _quantized_network(bits: int) -> nn.Module:
    model = small_network()
    for conv in block_convolutions(model).values():
        _with_steps(conv, bits)
    return model


def _observe_inputs(inputs: Any, model: nn.Module, _: Tensor) -> Any:
    hooks = sum(len(layer._forward_pre_hooks) + len(layer._forward_hooks) for layer in model.modules())
    return f"{hooks} hooks left on the model" if hooks else inputs


def _observe_converted(model: Any, _model: Any, _images: Tensor, bits: int) -> Any:
    layers = block_convolutions(model).items()
    missed = [name for name, layer in layers if getattr(layer, "bits", None) != bits]
    return f"a network whose {missed[0]} does not have {bits} bits" if missed else model


def _batches(count: int, side: int) -> list[tuple[Tensor, Tensor]]:
    return [((1 + index) * torch.rand(6, 3, side, side), torch.randint(4, (6,))) for index in range(count)]


def _plain_network() -> nn.Module:
    model = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten())
    model.state_dict()["1.num_batches_tracked"].fill_(1000)
    return as_if_trained(model)


def _nested_network() -> nn.Module:
    return nn.Sequential(as_if_trained(nn.BatchNorm2d(3)), _plain_network()).eval()


def _observe_recalibrated(model: Any, *_: Any) -> Any:
    momenta = {layer.momentum for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)} - {0.1}
    return f"a momentum of {momenta.pop()}" if momenta else model


def _distillations() -> list[tuple[Any, ...]]:
    student: Any = _plain_network()
    student[0].input_step = nn.Parameter(torch.tensor([-1.0]))  # as if an update had pushed it below zero
    return [(student, _plain_network(), _batches(4, 3), 0.2)]


def _observe_student(student: Any, _student: nn.Module, teacher: nn.Module, *_: Any) -> Any:
    if any(parameter.grad is not None for parameter in teacher.parameters()):
        raise RuleViolation("The teacher gets gradients too. Run it under `torch.no_grad()`.")
    return student


TASKS = (
    Task(
        "round_through",
        cases=lambda: [(_learnable(3 * torch.randn(4, 5)),)],
        hint="Add the rounding error to x, but detached, so that autograd takes it for a constant.",
        mistakes={
            "The values are right, but round's own gradient is zero.": (".detach()", ""),
            "Round to the nearest integer.": (".round()", ".floor()"),
        },
        observe=lambda result, x: _observe_gradients(result, x=x),
    ),
    Task(
        "scale_gradient",
        cases=lambda: [(_learnable(torch.randn(6)), factor) for factor in (0.01, 3.0)],
        hint="`y - y.detach()` is zero, and has y's gradient. Add that to something with x's value and no gradient.",
        mistakes={
            "The values must stay as they are.": ("x.detach() + (scaled - scaled.detach())", "scaled"),
            "x brings a gradient of its own, on top of the scaled one. Detach it.": ("x.detach() +", "x +"),
            "The gradient is not scaled.": ("factor * x", "x"),
        },
        observe=lambda result, x, _: _observe_gradients(result, x=x),
    ),
    Task(
        "fake_quantize",
        cases=_quantizers,
        hint="Scale the step's gradient first, and use that step twice. Divide, clamp, round through, and multiply.",
        mistakes={
            "The step's gradient is not scaled.": ("1 / math.sqrt(sharing * high)", "1"),
            "N counts only the values that share one step.": (" // step.numel()", ""),
            "The factor has a square root.": ("math.sqrt(", "("),
            "Clamp before you round.": (
                "round_through((x / step).clamp(low, high))",
                "round_through(x / step).clamp(low, high)",
            ),
            "Both uses of the step need the scaled gradient.": (
                "levels * step",
                "levels * scale_gradient(step, math.sqrt(sharing * high))",
            ),
            "Clamp before you round, or a value just outside the range keeps its gradient.": (
                "round_through((x / step).clamp(low, high))",
                "torch.where(((x / step).round() >= low) & ((x / step).round() <= high), "
                "round_through(x / step), (x / step).round().clamp(low, high))",
            ),
            "Nothing is clipped.": (".clamp(low, high)", ""),
            "Those are the levels. Multiply them by the step.": ("levels * step", "levels"),
            "A plain round lets no gradient through to x.": ("round_through(", "torch.round("),
        },
        observe=lambda result, x, step, *_: _observe_gradients(result, x=x, step=step),
    ),
    Task(
        "initial_steps",
        cases=_rows,
        hint="Collect each candidate's errors as a column. argmin picks each row's best, and gather fetches its step.",
        mistakes={
            "That is the amax. Divide it by `high`.": (".flatten()", ".flatten() * high"),
            "Square the errors.": (".square()", ".abs()"),
            "Each row chooses its own candidate.": (
                "(errors, dim=1).argmin(",
                "(errors, dim=1).sum(dim=0).expand(len(rows), -1).argmin(",
            ),
            "The largest magnitude can be that of a negative value.": ("rows.abs().amax", "rows.amax"),
            "Return a vector, with no second axis.": (".flatten()", ""),
            "The last candidate is 20/20 of the widest step. `range` leaves out its upper end.": ("1, 21", "1, 20"),
        },
        observe=_observe_steps,
    ),
    Task(
        "quantized_conv",
        cases=_layers,
        hint="View weight_step as (-1, 1, 1, 1), so that each filter gets its own. Then F.conv2d, with no bias.",
        mistakes={
            "The inputs are never negative, so their levels run from 0 to 2**bits - 1.": (
                "0, 2 * half - 1",
                "-half, half - 1",
            ),
            "Signed levels run from -2**(bits - 1), one further than upwards.": ("-half, half", "1 - half, half"),
            "The inputs are not quantized.": ("x = fake", "fake"),
            "The stride was lost.": ("layer.stride", "1"),
            "The padding was lost.": ("layer.padding", "0"),
            "The weight gets no gradient. Use the parameter, and not its `.data`.": (
                "layer.weight,",
                "layer.weight.data,",
            ),
        },
        observe=lambda result, layer, x: _observe_gradients(result, x=x, **dict(layer.named_parameters())),
    ),
    Task(
        "collect_inputs",
        cases=lambda: [(small_network(), torch.rand(3, 3, 8, 8))],
        hint="A pre-hook gets (layer, arguments). Bind the name with a default argument, and `.remove()` each handle.",
        mistakes={
            "Remove the hooks afterwards.": ("hook.remove()", "pass"),
            "All hooks store under the last name. Bind it with a default argument.": (", name: str = name", ""),
            "A hook gets a tuple of the layer's arguments. Store the first.": ("arguments[0]", "arguments"),
        },
        observe=_observe_inputs,
        without_gradients=True,
    ),
    Task(
        "convert",
        cases=lambda: [(small_network().double(), torch.rand(4, 3, 8, 8).double(), bits) for bits in (4, 2)],
        hint="The weight has a row for each filter, and the input is one long row. set_submodule puts a layer in.",
        mistakes={
            "The inputs' levels are unsigned.": ("0, 2 * half - 1", "-half, half - 1"),
            "The weights' levels are signed.": ("-half, half - 1", "0, 2 * half - 1"),
            "Each filter needs a step of its own.": (".flatten(1)", ".reshape(1, -1)"),
            "All of a layer's inputs share one step.": (".reshape(1, -1)", ".flatten(1)"),
            "Collect the inputs once, from the float network.": (
                "inputs[name]",
                "collect_inputs(student, images)[name]",
            ),
        },
        observe=_observe_converted,
    ),
    Task(
        "recalibrate",
        cases=lambda: [(_nested_network(), _batches(3, 5))],
        hint="In a copy, reset_running_stats() and set momentum to None. Run the batches in training mode.",
        mistakes={
            "The old statistics still count for a thousand batches. Reset them.": (
                "norm.reset_running_stats()",
                "pass",
            ),
            "Set the momentum back to 0.1.": ("norm.momentum = 0.1", "pass"),
            "That is a moving average, which favours the last batches.": ("norm.momentum = None", "pass"),
            "`children()` misses the layers inside blocks. Use `modules()`.": (".modules()", ".children()"),
            "BatchNorm measures only in training mode.": (".train()", ""),
            "Return it in evaluation mode.": (".eval()", ""),
        },
        observe=_observe_recalibrated,
    ),
    Task(
        "distillation_loss",
        cases=lambda: [(_learnable(3 * torch.randn(5, 4)), 3 * torch.randn(5, 4).double(), t) for t in (2, 3)],
        hint="Take log_softmax of both, divided by the temperature. Sum over the classes, and average over the images.",
        mistakes={
            "The factor T² is missing.": ("temperature**2 * ", ""),
            "Sum over the classes, and take the mean only over the images.": (".sum(dim=1)", ""),
            "Take the mean over the images.": (".mean()", ".sum()"),
            "p is the teacher's, and q the student's.": (
                "log_p.exp() * (log_p - log_q)",
                "log_q.exp() * (log_q - log_p)",
            ),
        },
        observe=lambda result, logits, *_: _observe_gradients(result, logits=logits),
    ),
    Task(
        "distil",
        cases=_distillations,
        hint='Set optimizer.param_groups[0]["lr"] before each step. After it, clamp the `.data` of every step size.',
        mistakes={
            "The learning rate must fall.": (" * (1 - done / len(batches))", ""),
            "The first batch gets the full rate.": ("done / len", "(done + 1) / len"),
            "The gradients pile up. Zero them before each backward pass.": ("optimizer.zero_grad()", "pass"),
            "The student must train in training mode.": (".train()", ""),
            "The momentum is missing.": (", momentum=0.9", ""),
            "The temperature is 2.": ("wanted, 2", "wanted, 1"),
            "The temperature is 2, not lesson 06's 4.": ("wanted, 2", "wanted, 4"),
            "The loss takes the student's logits first.": ("student(images), wanted", "wanted, student(images)"),
            "Use no weight decay.": ("momentum=0.9", "momentum=0.9, weight_decay=5e-4"),
            "A step size fell below the floor.": ("step.data.clamp_(min=1e-4)", "pass"),
            "Return it in evaluation mode.": ("student.eval()", "student"),
        },
        observe=_observe_student,
    ),
    Task(
        "export",
        cases=lambda: [(_quantized_network(bits),) for bits in (3, 2, 5)],
        hint="Start from model.state_dict(). Divide each filter by its step, round, clamp, and convert to torch.int8.",
        mistakes={
            "Converting to int8 cuts off the fraction. Round first.": (".round()", ""),
            "A latent weight may lie beyond the grid. Clamp the levels.": (".clamp(-half, half - 1)", ""),
            "Convert the levels to torch.int8.": (".to(torch.int8)", ""),
            "Each layer has its own `bits`.": ("layer.bits", "3"),
        },
        ties=True,
    ),
)
