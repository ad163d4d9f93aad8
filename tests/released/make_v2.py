"""Writes `v2/` with the code of release 2. From this checkout's root:

git worktree add ../release-2 8fbae85
PYTHONPATH=../release-2 .venv/bin/python tests/released/make_v2.py
"""

import importlib
import json
import os
import random
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import onnx
import torch
from cases_v2 import DATA, FACTORY, IMAGES, STORED, run_images, shrink_images, shrink_text
from safetensors.torch import save_file
from signatures import commands, released_names, signatures

from course_utils import Recipe, language, save_checkpoint, train
from course_utils._system.settings import BUNDLED
from course_utils.cli import main
from course_utils.compression import criteria, fp4, low_rank, sparsity
from course_utils.compression.quantization import to_int8
from course_utils.engine.shrinking import judging, layer_times, levers, rounds, search
from course_utils.engine.shrinking_text.search import Search as TextSearch
from course_utils.layers.own import OwnNetwork
from course_utils.models import ResNet
from course_utils.storage.factories import build
from tests import tiny_llamas

# Lessons and programs reach these through the objects that they are given.
RETURNED = {
    "Checkpoint": "storage.checkpoints",
    "ExampleJob": "lesson.example_job",
    "Int8Network": "layers.int8",
    "LanguageLesson": "lesson.start",
    "Lesson": "lesson.start",
    "Profile": "profiles",
    "Run": "engine.pipeline",
    "Scoreboard": "lesson.scoreboard",
    "Shrunk": "engine.shrinking.command",
    "Workbench": "exercises.labs.workbench",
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


def write_checkpoints():
    """One for each kind of change that a checkpoint records. Returns their logits."""
    own = OwnNetwork(build(FACTORY, 3), "nets.py:small", 3, (0.5,) * 3, (0.5,) * 3)
    recipe = Recipe(epochs=30, learning_rate=5e-3, adamw=True, batch_size=20, shift=0, check_every=99)
    own = train(own, DATA, recipe).model.eval()
    save_file(
        {name: each.contiguous() for name, each in own.network.state_dict().items()}, STORED / "weights.safetensors"
    )
    narrowed = sparsity.remove_channels(own, sparsity.select(sparsity.per_channel(own, criteria.magnitude(own)), 0.5))
    factored = low_rank.factor(narrowed, {"network.3": (2, 2)})
    resnet = ResNet(8, (2, 4, 4), classes=3, seed=0).eval()
    models = {
        "own_resampled": levers._resampled(factored, (12, 12)),
        "own_int8": to_int8(narrowed, [IMAGES]),
        "own_packed": fp4.pack(fp4.quantize(factored)),
        "resnet_sparse": sparsity.apply_masks(resnet, sparsity.select(criteria.magnitude(resnet), 0.6)),
    }
    for name, model in models.items():
        path = STORED / "checkpoints" / f"{name}.safetensors"
        save_checkpoint(model, path, DATA, recipe=recipe, record={"name": name}, sparse="sparse" in name)
    with torch.no_grad():
        return {name: model(IMAGES) for name, model in models.items()}


def write_language_model():
    """A tiny Llama that has learnt a made-up text. Returns the logits of its packed form."""
    words = [["the", "a", "one"], ["list", "class", "function", "name"], ["returns", "has", "is"], ["this", "that"]]
    choice = random.Random(0).choice
    text = "".join(f"{' '.join(map(choice, words))} {choice(words[1])}.\n" for _ in range(700))
    (STORED / "notes.txt").write_text(text)
    model = tiny_llamas.model(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    tokens = torch.tensor(tiny_llamas.tokenizer()(text).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(100):
        batch = tokens[step : step + 1024].view(4, 256)
        optimizer.zero_grad()
        model.network(batch, labels=batch).loss.backward()
        optimizer.step()
    packed = fp4.pack(fp4.quantize(model))
    language.save_packed(packed, STORED / "language.safetensors")
    model.network.half().save_pretrained(STORED / "llama")
    tiny_llamas.tokenizer().save_pretrained(STORED / "llama")
    with torch.no_grad():
        return {"language": packed(torch.arange(2).view(1, 2))}


def pretended_times(self, files, seconds):
    """The network is too small to time, so its weights stand in for its latency."""

    def ms(file):
        tensors = onnx.load_from_string(file if isinstance(file, bytes) else file.read_bytes()).graph.initializer
        weights = [each for each in map(onnx.numpy_helper.to_array, tensors) if each.ndim > 1]
        return sum(each.size * (0.4 if each.dtype == "int8" else 1) for each in weights) / 1000

    return [ms(file) for file in files]


def interrupted(owner, name, call):
    """As Ctrl-C would, in this call of that function."""
    function, calls = getattr(owner, name), iter(range(1, 1000))

    def stand_in(*arguments, **options):
        if next(calls) == call:
            raise KeyboardInterrupt
        return function(*arguments, **options)

    stand_in.__name__ = name
    return patch.object(owner, name, stand_in)


def write_folders():
    run_images(STORED / "run_finished")
    with (
        patch.object(judging.Judge, "_race", pretended_times),
        patch.object(layer_times.LayerTimes, "__call__", lambda _, call: call.weights / 2500),
        patch.object(search, "_FASTNAS_SHARE", 0),
    ):
        shrink_images(STORED / "images_finished")
        with interrupted(rounds, "distilled", 1), suppress(KeyboardInterrupt):
            shrink_images(STORED / "images_interrupted")
    shrink_text(STORED / "text_finished")
    with interrupted(TextSearch, "_try", 3), suppress(KeyboardInterrupt):
        shrink_text(STORED / "text_interrupted")
    for lock in STORED.rglob(".lock"):
        lock.unlink()


def write_handed_in():
    """A solved lab and an untouched lesson, without their prose, and the marks that they got."""
    (STORED / "handed_in").mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        main(["init", scratch, "--solved"])
        for name in ("labs/a_channel_pruning.ipynb", "00_start_here.ipynb"):
            notebook = json.loads(Path(scratch, name).read_bytes())
            code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
            notebook["cells"] = [cell | {"outputs": [], "execution_count": None} for cell in code]
            (STORED / "handed_in" / Path(name).name).write_text(json.dumps(notebook, indent=1) + "\n")
    main(["grade", str(STORED / "handed_in"), "--out", str(STORED / "grades.csv"), "--seconds", "900"])


if __name__ == "__main__":
    os.environ["COURSE_DATA"] = "shapes"
    torch.manual_seed(0)
    for path in STORED.iterdir():
        if path.name != "nets.py":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    write_interface()
    save_file(write_checkpoints() | write_language_model(), STORED / "expected.safetensors")
    write_folders()
    write_handed_in()
