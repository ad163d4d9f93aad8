"""How much memory does `shrink` need for a language model of a billion parameters?

The model has random weights in bfloat16, Llama 3.2 1B's widths and SmolLM2's tokenizer. It knows only how frequent each
token is, because `shrink` refuses a model near chance. The command runs in a process of its own, on the default text,
and the peak is that process's resident memory, mapped files included. In so few minutes it calibrates only the first
blocks, which take as much memory as any.
"""

import json
import shutil
from pathlib import Path

import torch

from course_utils.language.model import SMOLLM2
from shrinker.loading.language.model import import_transformers
from shrinker.loading.language.text import python_reference
from studies.common import Row, fill_in, plain_errors, study_parser, work_folder
from studies.shrinking.commands import run_command

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
RUNS = [{"blocks": 15, "minutes": 10, "size": "700MB", "seed": 0}]


def save_random_model(folder: Path, blocks: int) -> int:
    """Write the model, and return its number of parameters.

    One tensor is made at a time, since a child process would inherit this one's peak memory.
    """
    from safetensors.torch import save_file

    transformers = import_transformers()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=blocks, tie_word_embeddings=True, dtype="bfloat16", **SHAPE
    )
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in transformers.LlamaForCausalLM(config).named_parameters()}
    files = {name: f"model-{number}.safetensors" for number, name in enumerate(shapes)}
    counts = torch.tensor(tokenizer(python_reference(), verbose=False).input_ids).bincount(minlength=len(tokenizer))
    for name, shape in shapes.items():
        weight = torch.randn(shape).mul_(config.initializer_range) if len(shape) == 2 else torch.ones(shape)
        _predict_by_frequency(name, weight, counts)
        save_file({name: weight.bfloat16()}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return sum(shape.numel() for shape in shapes.values())


def _predict_by_frequency(name: str, weight: torch.Tensor, counts: torch.Tensor) -> None:
    """Change a weight in place, so that channel 0 carries each token's log frequency from the embedding to the head."""
    if name.endswith("embed_tokens.weight"):
        weight[:, 0] = 3 + (counts + 0.1).log()  # positive, and far larger than the other channels
    elif name.endswith(("o_proj.weight", "down_proj.weight")):
        weight *= 0.01  # or the blocks' random outputs would hide that channel
    elif name == "model.norm.weight":
        weight *= len(weight) ** -0.5


def run(settings: Row) -> Row:
    folder = work_folder() / "language_memory"
    torch.manual_seed(settings["seed"])
    parameters = save_random_model(folder / "model", settings["blocks"])
    flags = {name: settings[name] for name in ("minutes", "size", "seed")} | {"threads": torch.get_num_threads()}
    flags |= {"model": folder / "model", "out": folder / "out"}
    written, facts = run_command("shrink", flags, 120 * settings["minutes"], "report.json")
    report = json.loads(written or "{}")
    disk = sum(path.stat().st_size for path in (folder / "out").rglob("*") if path.is_file())
    shutil.rmtree(folder)
    outcome = {name: report.get(name) for name in ("met", "seconds")} | {"steps": report.get("chosen", {}).get("steps")}
    return {"parameters": parameters, "model_bytes": 2 * parameters, "folder_bytes": disk, **facts, **outcome}


if __name__ == "__main__":
    options = study_parser(__doc__, "language_memory").parse_args()
    with plain_errors():
        fill_in(options.out, RUNS, run)
