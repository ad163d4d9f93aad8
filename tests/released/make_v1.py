"""Writes `v1/` with the code of release 1. From this checkout's root:

git worktree add ../release-1 7146fbf
PYTHONPATH=../release-1 .venv/bin/python tests/released/make_v1.py
"""

import importlib
import json
import shutil
from contextlib import suppress
from unittest.mock import patch

import torch
from cases import DATA, FACTORY, IMAGES, RECIPE, STORED, TOKENS, TRAININGS, losses, run, run_undercounted
from course_utils.models.language import LanguageModel, import_transformers
from course_utils.models.own import OwnNetwork, build
from course_utils.settings import BUNDLED
from course_utils.training_state import TrainingState
from safetensors.torch import save_file
from signatures import commands, released_names, signatures

from course_utils import language, results, save_checkpoint
from course_utils.compression import blocks, criteria, fastnas, fp4, low_rank, sparsity
from course_utils.compression.quantization import to_int8
from course_utils.models import ResNet, VisionTransformer

# Lessons reach these through the objects that they are given.
RETURNED = {
    "Checkpoint": "checkpoints",
    "Check": "training_state",
    "Int8Network": "models.int8",
    "LanguageLesson": "lesson",
    "Lesson": "lesson",
    "Profile": "profiles",
    "Round": "compression.regimes",
    "Run": "pipeline",
    "Score": "scoreboard",
    "Scoreboard": "scoreboard",
    "TextData": "data.text",
    "TextSplit": "data.text",
    "TrainingResult": "training",
    "Verdict": "exercises.checking",
}


def write_interface():
    def found(module, name):
        return signatures(getattr(importlib.import_module(module), name))

    interface = {
        "names": {name: found(*name.split(":")) for name in sorted(set(released_names(BUNDLED)))},
        "returned": {name: found(f"course_utils.{module}", name) for name, module in RETURNED.items()},
        "commands": commands(),
    }
    (STORED / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


def narrowed(model):
    return sparsity.remove_channels(model, sparsity.select(sparsity.per_channel(model, criteria.magnitude(model)), 0.3))


def models():
    resnet = blocks.remove(ResNet(14, (2, 4, 4), classes=3, seed=0), ["layer1.1", "layer2.1", "layer3.1"])
    resnet = fastnas.recalibrate(narrowed(resnet), [IMAGES]).eval()
    transformer = VisionTransformer(8, (8,), patch=8, classes=3).eval()
    own = OwnNetwork(build(FACTORY, 3), "nets.py:tiny", 3, (0.5,) * 3, (0.25,) * 3)
    own = fastnas.recalibrate(own, [IMAGES]).eval()
    factored = low_rank.factor(low_rank.factor(resnet, {"layer2.0.conv2": (2, 2), "linear": 2}), {"linear.0": 1})
    formats = {"conv1": "int8", "layer1.0.conv1": "mxfp4", "layer2.0.conv2.1": "nvfp4", "linear.1": "int4"}
    return {
        "resnet": resnet,
        "resnet_sparse": sparsity.apply_masks(resnet, sparsity.select(criteria.magnitude(resnet), 0.6)),
        "resnet_int8": to_int8(resnet, [IMAGES]),
        "resnet_factored": factored,
        "resnet_low_bit": fp4.quantize(factored, formats, IMAGES),
        "resnet_packed": fp4.pack(fp4.quantize(factored, formats)),
        "transformer": transformer,
        "transformer_int8": to_int8(transformer, [IMAGES]),
        "own": own,
        "own_narrowed": narrowed(own),
        "own_int8": to_int8(narrowed(own), [IMAGES]),
        "own_packed": fp4.pack(fp4.quantize(low_rank.factor(narrowed(own), {"network.3": 2}))),
    }


@torch.no_grad()
def write_models():
    logits = {}
    for name, model in models().items():
        path = STORED / "checkpoints" / f"{name}.safetensors"
        save_checkpoint(model, path, DATA, recipe=RECIPE, record={"name": name}, sparse="sparse" in name)
        logits[name] = model(IMAGES)
    transformers = import_transformers()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    network = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, tie_word_embeddings=True, **sizes))
    packed = fp4.pack(fp4.quantize(LanguageModel(network).eval()))
    language.save_packed(packed, STORED / "language.safetensors")
    return logits | {"language": packed(TOKENS)}


def stop_after_saving(stem):
    """As Ctrl-C would, once the resume file with this name exists."""
    save = TrainingState.save

    def saving(state, path, run):
        save(state, path, run)
        if path.stem == stem:
            raise KeyboardInterrupt

    return patch.object(TrainingState, "save", saving)


def write_interrupted_work():
    """Returns each training's losses when nothing interrupts it."""
    for name, training in TRAININGS.items():
        with stop_after_saving(name), suppress(KeyboardInterrupt):
            training(STORED / "states" / f"{name}.state")
    with stop_after_saving("distilled"), suppress(KeyboardInterrupt):
        run(STORED / "interrupted")
    with patch("course_utils.pipeline._stages", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        run_undercounted(STORED / "undercounted")
    return {f"losses of {name}": losses(training(None)) for name, training in TRAININGS.items()}


if __name__ == "__main__":
    torch.manual_seed(0)
    for folder in ("checkpoints", "states", "finished", "interrupted", "undercounted"):
        shutil.rmtree(STORED / folder, ignore_errors=True)
    write_interface()
    save_file(write_models() | write_interrupted_work(), STORED / "expected.safetensors")
    run(STORED / "finished")
    for lock in STORED.rglob(".lock"):
        lock.unlink()
    (STORED / "rows.jsonl").unlink(missing_ok=True)
    for row in results.load_results("low_rank")[:2]:
        results.append_result(STORED / "rows.jsonl", row)
