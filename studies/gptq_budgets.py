"""Does GPTQ overfit its calibration text when it gets more? SmolLM2-135M, with 8,192 to 131,072 tokens.

All linear layers in the blocks become INT4 in groups of 32, on the grid of lesson 15. The blocks are rounded one after
another, and each is calibrated on the outputs of the rounded blocks before it. The embedding stays in float.

RTN               the control: rounding to the nearest level, with no calibration
GPTQ              the paper's settings: damping of 1% of the mean diagonal, columns in their own order, WikiText-2
tuned damping     each input gets the damping with the lowest output error on 4,096 validation tokens
activation order  the columns with the largest inputs are rounded first; the groups and their scales stay as they are
mixed text        half the calibration windows are from Python's reference
all three         the last three together

The tuned damping is a multiple of each channel's own diagonal entry. A seed draws the calibration windows, from
WikiText-2's validation file and from the first 80% of Python's reference. Windows have 256 tokens, where the paper has
2,048. Each run is scored on 32 windows of three texts: WikiText-2's word-level test file, the end of Python's
reference, and the source code of `argparse`, which no run calibrates on.
"""

import argparse
import copy
import inspect
from collections import Counter
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from course_utils import language
from shrinker.core.devices import device_of
from shrinker.core.hooks import watching
from shrinker.loading.language.architectures import LLAMA
from shrinker.loading.language.model import LanguageModel
from shrinker.loading.language.text import TextData, split_text
from studies.common import Row
from studies.language_rounding import PYTHON, WIKITEXT, weight_lesson
from studies.text import evenly_spaced, original, run_text_list

SOURCE_CODE = "Python source code"
WINDOW = 256
VALIDATION_WINDOWS = 16
TEST_WINDOWS = 32
BATCH_WINDOWS = 4
PAPER_DAMPING = 0.01
DAMPINGS = (0.01, 0.03, 0.1, 0.3, 1.0)
CHANGES = ("tuned damping", "activation order", "mixed text")
SEEDS = (0, 1, 2)
RUNS: list[Row] = [
    {"arm": "original"},
    {"arm": "RTN"},
    *({"arm": arm, "tokens": 8192, "seed": seed} for seed in SEEDS for arm in CHANGES),
    *(
        {"arm": arm, "tokens": tokens, "seed": seed}
        for tokens in (8192, 32768, 131072)
        for seed in SEEDS
        for arm in ("GPTQ", "all three")
    ),
]


def gptq(weight: Tensor, hessian: Tensor, damping: Tensor, activation_order: bool) -> Tensor:
    """Return `weight` rounded by GPTQ. `damping` is added to the Hessian's diagonal."""
    order = torch.arange(len(hessian), device=hessian.device)
    if activation_order:
        order = hessian.diagonal().argsort(descending=True)
    damped = (hessian.double() + torch.diag(damping))[order][:, order]
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    factor = torch.linalg.cholesky(inverse, upper=True).float()
    columns = weight.T[order]
    scales = weight_lesson().scales_of(weight).T[order]
    rounded = torch.zeros_like(columns)
    errors = torch.zeros_like(columns)
    for index in range(len(columns)):
        corrected = columns[index] - factor[:index, index] @ errors[:index]
        rounded[index] = weight_lesson().fake_quantize(corrected, scales[index])
        errors[index] = (corrected - rounded[index]) / factor[index, index]
    return rounded[order.argsort()].T


def run_block(network: Any, block: Any, hidden: Tensor) -> Tensor:
    """Return one block's outputs for a batch of windows, (windows, tokens, width)."""
    positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
    outputs: Tensor = block(hidden, position_embeddings=network.model.rotary_emb(hidden, positions))
    return outputs


def input_hessians(network: Any, block: Any, batches: list[Tensor]) -> dict[str, Tensor]:
    """Return the mean of x xᵀ for each input in a block, under the name of the first layer that reads it."""
    layers = {names[0]: block.get_submodule(names[0]) for names in LLAMA.layers_by_source.values()}
    hessians = {name: layer.weight.new_zeros(layer.in_features, layer.in_features) for name, layer in layers.items()}
    windows = sum(len(batch) for batch in batches)
    with watching(layers, lambda inputs, _: weight_lesson().hessian_of(inputs)) as seen:
        for batch in batches:
            run_block(network, block, batch)
            for name in layers:
                hessians[name] += len(batch) / windows * seen[name].pop()
    return {name: hessian.cpu() for name, hessian in hessians.items()}  # GPTQ's many small steps are faster there


@torch.no_grad()
def quantize(model: LanguageModel, arm: str, calibration: Tensor, validation: Tensor) -> Counter[float]:
    """Round `model` in place, block after block. Return how often each damping was chosen."""
    network = model.network
    is_tuned = arm in ("tuned damping", "all three")
    is_ordered = arm in ("activation order", "all three")
    batches = list(network.model.embed_tokens(calibration.to(device_of(model))).split(BATCH_WINDOWS))
    held_out = list(network.model.embed_tokens(validation.to(device_of(model))).split(BATCH_WINDOWS))
    if not is_tuned:
        held_out = []
    chosen: Counter[float] = Counter()
    for block in network.model.layers:
        hessians = input_hessians(network, block, batches)
        held_out_hessians = input_hessians(network, block, held_out)
        for names in LLAMA.layers_by_source.values():
            parts = [block.get_submodule(name).weight for name in names]
            weight = torch.cat(parts).cpu()
            hessian = hessians[names[0]]
            diagonal = hessian.diagonal()
            if is_tuned:
                results = {damping: gptq(weight, hessian, damping * diagonal, is_ordered) for damping in DAMPINGS}
                errors = {
                    damping: weight_lesson().output_error(result, weight, held_out_hessians[names[0]])
                    for damping, result in results.items()
                }
                best = min(errors, key=errors.__getitem__)
                chosen[best] += 1
                rounded = results[best]
            else:
                rounded = gptq(weight, hessian, PAPER_DAMPING * diagonal.mean().expand_as(diagonal), is_ordered)
            for part, rows in zip(parts, rounded.split([len(part) for part in parts]), strict=True):
                part.copy_(rows)
        batches = [run_block(network, block, batch) for batch in batches]
        held_out = [run_block(network, block, batch) for batch in held_out]
    return chosen


@torch.no_grad()
def round_to_nearest(model: LanguageModel) -> None:
    for layer in model.network.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(weight_lesson().round_to_nearest(layer.weight))


def draw_windows(texts: list[TextData], tokens: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return calibration windows and validation windows, in equal parts from each text."""
    generator = torch.Generator().manual_seed(seed)
    count = tokens // WINDOW // len(texts)
    calibration, validation = [], []
    for text in texts:
        pool = torch.cat([text.train.tokens, text.calibration.tokens])
        assert len(pool) >= count, f"{text.name} has {len(pool)} windows, and the run needs {count}"
        calibration.append(pool[torch.randperm(len(pool), generator=generator)[:count]])
        validation.append(evenly_spaced(text.validation, VALIDATION_WINDOWS // len(texts)).tokens)
    return torch.cat(calibration), torch.cat(validation)


@cache
def _texts(folder: Path) -> dict[str, TextData]:
    tokenizer = original(folder)[1]
    wikitext = language.load_text(tokenizer, folder / "valid.txt", test=folder / "test.txt")
    return {WIKITEXT: wikitext, PYTHON: language.load_text(tokenizer)}


@cache
def _evaluators(folder: Path) -> dict[str, language.Evaluator]:
    model, tokenizer, _ = original(folder)
    splits = {name: text.test for name, text in _texts(folder).items()}
    splits[SOURCE_CODE] = split_text(tokenizer, SOURCE_CODE, inspect.getsource(argparse), WINDOW).train
    return {
        name: language.Evaluator(model, tokenizer, evenly_spaced(split, TEST_WINDOWS)) for name, split in splits.items()
    }


def run(folder: Path, settings: Row) -> Row:
    arm = settings["arm"]
    model = copy.deepcopy(original(folder)[0])
    chosen: Counter[float] = Counter()
    if arm == "RTN":
        round_to_nearest(model)
    elif arm != "original":
        names = [WIKITEXT, PYTHON] if arm in ("mixed text", "all three") else [WIKITEXT]
        texts = [_texts(folder)[name] for name in names]
        chosen = quantize(model, arm, *draw_windows(texts, settings["tokens"], settings["seed"]))
    evaluators = _evaluators(folder)
    return {
        "scores": {name: asdict(evaluator(model)) for name, evaluator in evaluators.items()},
        "test_tokens": {name: evaluator.split.tokens.numel() for name, evaluator in evaluators.items()},
        "dampings_chosen": sorted(chosen.items()),
    }


if __name__ == "__main__":
    run_text_list("gptq_budgets")
