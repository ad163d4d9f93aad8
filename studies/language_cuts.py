"""Which weights, channels and blocks can SmolLM2-135M lose? Lesson 16's functions, on the whole model.

magnitude, Wanda, SparseGPT   half of each linear layer in the blocks, unstructured or 2:4, with no training
blocks                        the fifth of the blocks with the least influence
channels                      as many weights, as the MLP channels with the least importance
channels, refitted            the same, with each `down` layer refitted by least squares
..., random                   the controls, with three seeds. The first and the last block always stay
..., distilled                12 steps of 256 tokens through LoRA of rank 8, at an untuned rate, with three seeds

All arms share the dense model's input statistics, from 8,192 tokens. The papers take 32 times as many, and collect
each block's after pruning those before it. Calibration and training text are parts of WikiText-2's validation file.
Scores are on 8 windows of 256 tokens, evenly spread, from each of WikiText-2's test file and Python's reference.

The functions down to `distil` are those in the lesson's cells, and a test keeps them the same.
"""

import copy
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from course_kit.exercises.pruning_language_models import refit_columns
from course_utils import language, measure
from shrinker.core.devices import device_of, seeded
from shrinker.loading.language.text import TextSplit
from studies.common import Row
from studies.text import original, run_text_list

METHODS = ("magnitude", "Wanda", "SparseGPT")
CALIBRATION_WINDOWS, TEST_WINDOWS, STEPS = 32, 8, 12
DAMPING = 0.3  # between 0.1 and 1, which both beat the usual 0.01 in two layers' errors on validation text
PROMPT = "The main reason to make a neural network smaller is"
RUNS: list[Row] = [
    *({"arm": arm, "seed": 0} for arm in ("original", "blocks", "channels", "channels, refitted")),
    *({"arm": f"{method}, {pattern}", "seed": 0} for pattern in ("unstructured", "2:4") for method in METHODS),
    *({"arm": f"{cut}, random", "seed": seed} for seed in (0, 1, 2) for cut in ("blocks", "channels")),
    *(
        {"arm": f"{cut}, distilled", "steps": STEPS, "seed": seed}
        for seed in (0, 1, 2)
        for cut in ("blocks", "channels")
    ),
]


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear) and ".layers." in name}


def sharing_copy(model: Any) -> Any:
    """New modules around the same weights. Replace a weight of the copy, and never edit one in place."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def set_weight(layer: Any, weight: Tensor) -> None:
    layer.weight = nn.Parameter(weight.to(layer.weight.device).contiguous(), requires_grad=False)
    layer.out_features, layer.in_features = weight.shape


@torch.no_grad()
def watch(model: Any, modules: dict[Any, Any], tokens: Tensor, note: Callable[..., None]) -> None:
    """Run the windows, and call `note(key, inputs, outputs)` for each of `modules`, with a row for each token."""
    hooks = [
        module.register_forward_hook(lambda _, inputs, outputs, key=key: note(key, inputs[0][0], outputs[0]))
        for key, module in modules.items()
    ]
    try:
        for window in tokens.split(1):
            model.network.model(window, use_cache=False)  # without the head
    finally:
        for hook in hooks:
            hook.remove()


def collect_hessians(model: Any, layers: dict[str, nn.Linear], tokens: Tensor) -> dict[str, Tensor]:
    sums = {name: each.weight.new_zeros(each.in_features, each.in_features) for name, each in layers.items()}

    def note(name: str, inputs: Tensor, outputs: Tensor) -> None:
        sums[name] += inputs.T @ inputs / tokens.numel()

    watch(model, layers, tokens, note)
    return {name: each.cpu() for name, each in sums.items()}


def keep_half(scores: Tensor, group: int) -> Tensor:
    """True for the higher half of every `group` scores, counted along the rows."""
    groups = scores.reshape(-1, group)
    best = groups.topk(group // 2, dim=1, sorted=False).indices
    return torch.zeros_like(groups, dtype=torch.bool).scatter(1, best, True).view(scores.shape)


def magnitude(weight: Tensor, hessian: Tensor, two_four: bool) -> Tensor:
    return weight * keep_half(weight.abs(), 4 if two_four else weight.numel())


def wanda(weight: Tensor, hessian: Tensor, two_four: bool) -> Tensor:
    scores = weight.abs() * hessian.diagonal().sqrt()
    return weight * keep_half(scores, 4 if two_four else weight.shape[1])


def sparsegpt(weight: Tensor, hessian: Tensor, two_four: bool, damping: float = DAMPING) -> Tensor:
    damped = hessian + damping * hessian.diagonal().mean() * torch.eye(len(hessian))
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
    weight, span = weight.clone(), 4 if two_four else 128
    for start in range(0, len(factor), span):
        here, later = slice(start, start + span), slice(start + span, None)
        columns, local = weight[:, here], factor[here, here]  # views, so changing `columns` changes `weight`
        keep = keep_half(columns.abs() / local.diagonal(), 4 if two_four else columns.numel())
        errors = torch.zeros_like(columns)
        for j in range(len(local)):
            errors[:, j] = columns[:, j] * ~keep[:, j] / local[j, j]
            columns[:, j:] -= errors[:, j, None] * local[j, j:]
        columns *= keep  # exact zeros
        weight[:, later] -= errors @ factor[here, later]
    return weight


def sparsify(model: Any, hessians: dict[str, Tensor], method: Callable[..., Tensor], two_four: bool) -> Any:
    sparse = sharing_copy(model)
    for name, layer in linear_layers(sparse).items():
        set_weight(layer, method(layer.weight.cpu(), hessians[name], two_four))
    return sparse


def block_influence(model: Any, tokens: Tensor) -> Tensor:
    blocks = dict(enumerate(model.network.model.layers))
    influence = torch.zeros(len(blocks))

    def note(index: int, before: Tensor, after: Tensor) -> None:
        influence[index] += (1 - F.cosine_similarity(before, after, dim=1)).mean().item() / len(tokens)

    watch(model, blocks, tokens, note)
    return influence


def remove_blocks(model: Any, removed: list[int]) -> Any:
    shallow = sharing_copy(model)
    body = shallow.network.model
    body.layers = nn.ModuleList(block for index, block in enumerate(body.layers) if index not in removed)
    for index, block in enumerate(body.layers):
        block.self_attn.layer_idx = index  # its place in the KV cache
    shallow.network.config.num_hidden_layers = len(body.layers)
    return shallow


def channel_importance(down: Tensor, hessian: Tensor) -> Tensor:
    return down.norm(dim=0) * hessian.diagonal().sqrt()


def remove_channels(
    model: Any, hessians: dict[str, Tensor], width: int, score: Callable[..., Tensor], refit: bool = False
) -> Any:
    narrow = sharing_copy(model)
    for index, block in enumerate(narrow.network.model.layers):
        mlp, hessian = block.mlp, hessians[f"network.model.layers.{index}.mlp.down_proj"]
        down = mlp.down_proj.weight.cpu()
        kept = score(down, hessian).topk(width).indices.sort().values
        set_weight(mlp.gate_proj, mlp.gate_proj.weight[kept])
        set_weight(mlp.up_proj, mlp.up_proj.weight[kept])
        set_weight(mlp.down_proj, refit_columns(down, hessian, kept, DAMPING) if refit else down[:, kept])
    narrow.network.config.intermediate_size = width
    return narrow


def matching_width(model: Any, blocks_removed: int) -> int:
    """The MLP width, in multiples of 32, that saves as many weights as removing so many blocks."""
    config, block = model.network.config, model.network.model.layers[0]
    channels = blocks_removed * measure.count_parameters(block) / (config.num_hidden_layers * 3 * config.hidden_size)
    return 32 * round((config.intermediate_size - channels) / 32)


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 8, alpha: float = 16) -> None:
        super().__init__()
        self.base, self.scale = base, alpha / rank
        self.a = nn.Linear(base.in_features, rank, bias=False)
        self.b = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.b(self.scale * self.a(x))


def with_adapters(model: Any) -> Any:
    student = sharing_copy(model).requires_grad_(False)
    for name, layer in linear_layers(student).items():
        student.set_submodule(name, LoRA(layer).to(layer.weight.device))
    return student


@torch.no_grad()
def merge_adapters(student: Any) -> Any:
    merged = sharing_copy(student)
    for name, each in list(merged.named_modules()):
        if isinstance(each, LoRA):
            set_weight(each.base, each.base.weight + each.scale * each.b.weight @ each.a.weight)
            merged.set_submodule(name, each.base)
    return merged


def distil(student: Any, teacher: Any, tokens: Tensor, learning_rate: float = 3e-3) -> None:
    """One step on each window."""
    adapters = [each for each in student.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(adapters, learning_rate, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=len(tokens))
    for window in tokens.split(1):
        with torch.no_grad():
            target = teacher(window)[0].log_softmax(dim=-1)
        F.kl_div(student(window)[0].log_softmax(dim=-1), target, reduction="batchmean", log_target=True).backward()
        nn.utils.clip_grad_norm_(adapters, 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@dataclass(frozen=True)
class Dense:
    """The original, and what every arm needs to know of it."""

    model: Any
    hessians: dict[str, Tensor]
    influence: Tensor
    train: Tensor

    @classmethod
    def of(cls, model: Any, calibration: TextSplit, train: TextSplit) -> "Dense":
        tokens = calibration.tokens.to(device_of(model.requires_grad_(False)))
        hessians = collect_hessians(model, linear_layers(model), tokens)
        return cls(model, hessians, block_influence(model, tokens[::4]), train.tokens.to(tokens.device))


def pruned(dense: Dense, settings: Row) -> Any:
    cut, _, variant = settings["arm"].partition(", ")
    model, depth = dense.model, len(dense.influence)
    count = max(1, depth // 5)
    with seeded(settings["seed"]):
        windows = dense.train[torch.randperm(len(dense.train))[: settings.get("steps")]]
        if cut in METHODS:
            method = dict(zip(METHODS, (magnitude, wanda, sparsegpt), strict=True))[cut]
            model = sparsify(model, dense.hessians, method, variant == "2:4")
        elif cut == "blocks":
            order = 1 + torch.randperm(depth - 2) if variant == "random" else dense.influence.argsort()
            model = remove_blocks(model, order[:count].tolist())
        elif cut == "channels":
            score = (lambda _, hessian: torch.rand(len(hessian))) if variant == "random" else channel_importance
            model = remove_channels(model, dense.hessians, matching_width(model, count), score, variant == "refitted")
        if variant == "distilled":
            student = with_adapters(model)
            distil(student, dense.model, windows)
            model = merge_adapters(student)
    return model


def spread(split: TextSplit, count: int) -> TextSplit:
    """Neighbouring windows share their subject, so these are as far apart as they can be."""
    stride = max(1, len(split) // count)
    return TextSplit(split.tokens[::stride], split.labels[::stride]).head(count)


@cache
def _prepared(folder: Path) -> tuple[Dense, dict[str, language.Evaluator]]:
    model, tokenizer, text = original(folder)
    tests = {"wikitext-2": text.test, "python": language.load_text(tokenizer).test}
    evaluators = {
        name: language.Evaluator(model, tokenizer, spread(each, TEST_WINDOWS)) for name, each in tests.items()
    }
    return Dense.of(model, spread(text.calibration, CALIBRATION_WINDOWS), text.train), evaluators


def run(folder: Path, settings: Row) -> Row:
    dense, evaluators = _prepared(folder)
    started = time.perf_counter()
    model = pruned(dense, settings)
    return {
        "seconds": time.perf_counter() - started,
        "parameters": measure.count_parameters(model),
        "nonzero": sum(int(each.count_nonzero()) for each in model.parameters()),
        "scores": {name: asdict(evaluate(model)) for name, evaluate in evaluators.items()},
        "sample": language.continue_text(model, original(folder)[1], PROMPT, tokens=12),
    }


if __name__ == "__main__":
    run_text_list("language_cuts")
