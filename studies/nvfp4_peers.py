"""SmolLM2-135M in NVFP4, by the rounding of `shrink --runtime vllm`, by Model Optimizer and by llm-compressor.

Every method writes a compressed-tensors checkpoint with all linear layers of the blocks in NVFP4, weights and
activations, and the embedding in bfloat16. So all have the same size, and `shrink` keeps no layer in more bits.
All calibrate on the same 64 windows of 256 tokens from WikiText-2's validation file. With `generated`, the model writes
half of them itself, as in `shrink`. transformers loads and scores each checkpoint, and vLLM is not run. Settings
are chosen on the validation text. There is one calibration sample, so a standard error is over windows only.

llm-compressor pins its own versions of other packages, so install it in a second environment, and run its rows from
there with `--only method=llm-compressor`.
"""

import math
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from shrinker.core.devices import fast_cpu_products
from shrinker.core.environment import installed_version
from shrinker.core.progress import TimeBudget
from shrinker.core.runtime_names import VLLM
from shrinker.layers.grids import EncodedTensor
from shrinker.loading.hub import HUB
from shrinker.loading.language.model import import_transformers
from shrinker.loading.language.text import TextSplit
from shrinker.passes.rounding.activations import SequentialWithActivations
from shrinker.passes.rounding.calibration import BATCH_WINDOWS
from shrinker.runtimes.base import PrecisionPlan
from shrinker.runtimes.vllm.runtime import VllmRuntime
from shrinker.search.mixed_precision.generated_text import GENERATED_FILE, calibration_windows, generate_windows
from shrinker.tasks.language.inputs import open_job
from studies.common import Row, work_folder
from studies.text import evenly_spaced, run_text_list, scored_texts

CALIBRATION_WINDOWS = 64
SCORED_WINDOWS = {"validation": 8, "wikitext-2": 16, "Python's reference": 16}
_TUNED = {"dampening": 0.1, "observer": "nvfp4_expanded_imatrix"}
RUNS: list[Row] = [
    {"method": "modelopt", "arm": "default"},
    {"method": "llm-compressor", "arm": "GPTQ", "dampening": 0.01, "observer": "memoryless_minmax"},
    {"method": "llm-compressor", "arm": "GPTQ, tuned", **_TUNED},
    {"method": "llm-compressor", "arm": "SmoothQuant and GPTQ, tuned", **_TUNED, "smoothing": 0.5},
    {"method": "llm-compressor", "arm": "SmoothQuant and GPTQ, tuned", **_TUNED, "smoothing": 0.5, "generated": True},
    {"method": "shrink", "arm": "AWQ and sequential GPTQ"},
    {"method": "shrink", "arm": "AWQ and sequential GPTQ", "generated": True},
]
_A_DAY = 86_400  # seconds
_OBSERVER_GRID = 20  # 11 scales for each group, about as many as E4M3 has in that range. The default tries 112
_SMOOTHED_LAYERS = [  # llm-compressor's usual two, and the input of the MLP's last layer
    [["re:.*q_proj", "re:.*k_proj", "re:.*v_proj"], "re:.*input_layernorm"],
    [["re:.*gate_proj", "re:.*up_proj"], "re:.*post_attention_layernorm"],
    [["re:.*down_proj"], "re:.*up_proj"],
]


@dataclass
class Bench:
    """The model and the texts that all methods share. `folder` holds valid.txt and test.txt."""

    model_name: str
    folder: Path
    generated: bool

    def __post_init__(self) -> None:
        name = self.model_name if Path(self.model_name).is_dir() else HUB + self.model_name
        self.job = open_job(name, self.folder / "valid.txt", seed=0, runtime=VLLM)
        self.tokenizer = self.job.vocabulary.tokenizer
        windows = self._mixed_windows() if self.generated else self.job.text.calibration.tokens
        self.tokens = windows[:CALIBRATION_WINDOWS]
        self.runtime = VllmRuntime(self.job.model, self.tokenizer, self.job.generation, "nvfp4", self.tokens)

    def network(self) -> Any:
        """Return a new copy of the original in transformers, as a peer's user would load it."""
        return import_transformers().AutoModelForCausalLM.from_pretrained(self.job.files[0].parent, dtype="bfloat16")

    @cached_property
    def texts(self) -> dict[str, TextSplit]:
        splits = scored_texts(self.tokenizer, self.job.text.validation, self.folder)
        return {name: evenly_spaced(split, SCORED_WINDOWS[name]) for name, split in splits.items()}

    @cached_property
    def original(self) -> tuple[dict[str, list[Tensor]], EncodedTensor]:
        with tempfile.TemporaryDirectory() as scratch:
            self.runtime.build(lambda _: None, PrecisionPlan("BF16"), Path(scratch, "original"))
            return self._outputs(Path(scratch, "original"))

    def scores(self, path: Path) -> dict[str, Row]:
        """Return a checkpoint's KL divergence from the original and its perplexity, by text."""
        original_hidden, original_head = self.original
        hidden, head = self._outputs(path)
        scores = {}
        for name, text in self.texts.items():
            divergences = []
            losses = []
            for states, original_states, labels in zip(hidden[name], original_hidden[name], text.labels, strict=True):
                log_probabilities = head.linear(states).log_softmax(dim=-1)
                reference = original_head.linear(original_states).softmax(dim=-1)
                divergences.append(F.kl_div(log_probabilities, reference, reduction="batchmean").item())
                losses.append(F.nll_loss(log_probabilities, labels).item())
            scores[name] = {
                "divergence": statistics.mean(divergences),
                "standard_error": statistics.stdev(divergences) / math.sqrt(len(divergences)),
                "perplexity": math.exp(statistics.mean(losses)),
                "window_divergences": [round(divergence, 5) for divergence in divergences],
            }
        return scores

    def _mixed_windows(self) -> Tensor:
        """Return the windows of `shrink`. They are kept in a file, so that both environments get the same."""
        folder = work_folder() / "nvfp4_peers" / Path(self.model_name).name
        if not (folder / GENERATED_FILE).exists():
            folder.mkdir(parents=True, exist_ok=True)
            generate_windows(self.job, folder, TimeBudget(_A_DAY, time.monotonic(), time.monotonic), seed=0)
        return calibration_windows(self.job, folder)

    def _outputs(self, path: Path) -> tuple[dict[str, list[Tensor]], EncodedTensor]:
        with self.runtime.open(path) as session:
            hidden = {name: [session.hidden(window) for window in text.tokens] for name, text in self.texts.items()}
        return hidden, session.read_head()


def by_shrink(bench: Bench, settings: Row, path: Path) -> None:
    """Do what a search does when it refits the smallest mix, on a fixed amount of text."""
    model = bench.job.model
    formats = {name: bench.runtime.formats_of(name)[0] for name in model.matrices}
    rounding = SequentialWithActivations(model, bench.tokens, formats)
    weights: dict[str, EncodedTensor] = {}
    for index in range(model.depth):
        encodings, _ = rounding.round_block(index)
        weights |= {name: encoded for name, by_format in encodings.items() for encoded in by_format.values()}
    bench.runtime.build(weights.get, PrecisionPlan("NVFP4"), path)


def by_model_optimizer(bench: Bench, settings: Row, path: Path) -> None:
    """Calibrate and export, and let compressed-tensors' converter rename the tensors."""
    import modelopt.torch.quantization as mtq
    from compressed_tensors.entrypoints.convert import ModelOptNvfp4Converter, convert_checkpoint
    from modelopt.torch.export import export_hf_checkpoint

    def calibrate(network: Any) -> None:
        for batch in bench.tokens.split(BATCH_WINDOWS):
            network.model(batch, use_cache=False)

    exported = path.with_name("exported")
    export_hf_checkpoint(mtq.quantize(bench.network(), mtq.NVFP4_DEFAULT_CFG, calibrate), export_dir=exported)
    (exported / "hf_quant_config.json").unlink()
    convert_checkpoint(exported, path, ModelOptNvfp4Converter(targets=["re:.*_proj$"], ignore=["lm_head"]), 1)
    for file in path.glob("*.safetensors"):  # transformers wants a global scale as a vector of one number
        save_file({name: torch.atleast_1d(tensor).clone() for name, tensor in load_file(file).items()}, file)


def by_llm_compressor(bench: Bench, settings: Row, path: Path) -> None:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.transform import SmoothQuantModifier

    scheme = preset_name_to_scheme("NVFP4", ["Linear"])
    scheme.weights.observer = settings["observer"]
    scheme.weights.observer_kwargs = {"grid": _OBSERVER_GRID}
    recipe = [GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"], dampening_frac=settings["dampening"])]
    if "smoothing" in settings:
        recipe.insert(0, SmoothQuantModifier(smoothing_strength=settings["smoothing"], mappings=_SMOOTHED_LAYERS))
    windows: Any = [{"input_ids": window, "attention_mask": torch.ones_like(window)} for window in bench.tokens]
    network = bench.network()
    oneshot(network, processor=bench.tokenizer, dataset=DataLoader(windows, BATCH_WINDOWS), recipe=recipe)
    network.save_pretrained(path, save_compressed=True)


_METHODS = {"shrink": by_shrink, "modelopt": by_model_optimizer, "llm-compressor": by_llm_compressor}
_bench = cache(Bench)


@fast_cpu_products()
def run(folder: Path, settings: Row) -> Row:
    """Write one method's checkpoint, and return its size and its scores."""
    bench = _bench(settings["model"], folder, settings.get("generated", False))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model")
        started = time.perf_counter()
        _METHODS[settings["method"]](bench, settings, path)
        return {
            "seconds": time.perf_counter() - started,
            "weight_bytes": sum(file.stat().st_size for file in path.glob("*.safetensors")),
            "calibration_tokens": bench.tokens.numel(),
            "scores": bench.scores(path),
            "packages": {name: installed_version(name) for name in ("compressed-tensors", "llmcompressor")},
        }


if __name__ == "__main__":
    run_text_list("nvfp4_peers")
