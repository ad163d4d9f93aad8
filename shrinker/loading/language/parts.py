"""A Llama-family model as its parts, each of which is read only when it is needed."""

import copy
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from shrinker.core import CourseError
from shrinker.core.errors import cause_of, raise_if_out_of_resources
from shrinker.layers.grids import GROUP
from shrinker.loading.language.model import import_transformers

ARCHITECTURES = {"LlamaForCausalLM": "llama", "MistralForCausalLM": "llama", "Qwen2ForCausalLM": "qwen2"}
"""transformers' names, and llama.cpp's."""
EMBEDDING, LAST_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


def require_family(architecture: str, name: str) -> None:
    if architecture not in ARCHITECTURES:
        raise CourseError(
            f"{name} is a {architecture}, which the course cannot write as GGUF.\n"
            f"Name a model of the Llama family: {', '.join(ARCHITECTURES)}."
        )


class Llama:
    """`read(name)` gives a weight by transformers' name for it. Everything is computed on the CPU, in float32."""

    def __init__(self, config: Any, read: Callable[[str], Tensor]) -> None:
        self.config, self.read = config, read
        with torch.device("meta"):
            self.skeleton = import_transformers().AutoModelForCausalLM.from_config(
                copy.deepcopy(config), attn_implementation="sdpa"
            )
        require_family(type(self.skeleton).__name__, "This model")
        self.shapes = {name: tuple(each.shape) for name, each in self.skeleton.named_parameters()}
        self.matrices = [name for name, shape in self.shapes.items() if len(shape) == 2]
        self.head = EMBEDDING if config.tie_word_embeddings else HEAD
        self.depth: int = config.num_hidden_layers
        # llama.cpp lets these architectures attend to everything, which is the same only inside a sliding window.
        self.context: int = getattr(config, "sliding_window", None) or config.max_position_embeddings
        self._require_what_llama_cpp_computes()

    def _require_what_llama_cpp_computes(self) -> None:
        config, widths = self.config, {self.shapes[name][1] for name in self.matrices}
        rope = config.rope_parameters["rope_type"]
        faults = {
            f"widths that are not multiples of {GROUP}": any(width % GROUP for width in widths),
            f"the activation {config.hidden_act}": config.hidden_act != "silu",
            f"{rope} scaling of its positions": rope not in ("default", "linear", "llama3"),
            "weights that are quantized already": getattr(config, "quantization_config", None),
        }
        if fault := next((fault for fault, has_it in faults.items() if has_it), None):
            raise CourseError(f"This model has {fault}, which the course cannot write as GGUF.\nName another model.")

    def require_weights(self, found: dict[str, tuple[int, ...]]) -> None:
        if wrong := [name for name, shape in self.shapes.items() if found.get(name) != shape]:
            raise CourseError(
                f"The weight {wrong[0]} is missing, or has not the shape that the model's config describes.\n"
                "Give a whole float model. After pruning one, set its config's depth and widths to match."
            )

    def weight(self, name: str) -> Tensor:
        return self.read(name).detach().to("cpu", torch.float32, copy=True)

    def part(self, path: str) -> Any:
        """A frozen copy of a submodule."""
        module = copy.deepcopy(self.skeleton.get_submodule(path))
        module.load_state_dict({name: self.weight(f"{path}.{name}") for name in module.state_dict()}, assign=True)
        return module.eval().requires_grad_(False)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.read(EMBEDDING).detach().cpu()[tokens].float()

    @cached_property
    def rotary(self) -> Any:
        return type(self.skeleton.model.rotary_emb)(self.config)

    def through(self, block: nn.Module, hidden: Tensor) -> Tensor:
        angles = self.rotary(hidden, torch.arange(hidden.shape[1])[None])
        output: Tensor = block(hidden, attention_mask=None, position_embeddings=angles)  # no mask means causal
        return output


def block_path(index: int) -> str:
    return f"model.layers.{index}"


def from_network(network: Any) -> Llama:
    require_family(type(network).__name__, "This model")
    weights = network.state_dict()
    return _whole_model(network.config, weights.__getitem__, {name: tuple(weights[name].shape) for name in weights})


def from_files(config: Any, files: list[Path]) -> Llama:
    """A file is opened anew for each weight, so that the pages which were read do not stay mapped."""

    def read(name: str) -> Tensor:
        with safe_open(places[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
            return tensor

    places, shapes = {}, {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    places[name], shapes[name] = path, tuple(file.get_slice(name).get_shape())
        except (OSError, SafetensorError) as error:
            raise_if_out_of_resources(error)
            raise CourseError(f"{path} cannot be read ({cause_of(error)}).\nCopy or download it again.") from error
    return _whole_model(config, read, shapes)


def _whole_model(config: Any, read: Callable[[str], Tensor], shapes: dict[str, tuple[int, ...]]) -> Llama:
    """Build the model as transformers does, which believes the weights where the config says "tied"."""
    if config.tie_word_embeddings and HEAD in shapes:
        if EMBEDDING not in shapes:  # of two tied weights, safetensors may keep either name
            renamed = {EMBEDDING if name == HEAD else name: shape for name, shape in shapes.items()}
            return _whole_model(config, lambda name: read(HEAD if name == EMBEDDING else name), renamed)
        if not torch.equal(read(HEAD), read(EMBEDDING)):
            config = copy.deepcopy(config)
            config.tie_word_embeddings = False
    model = Llama(config, read)
    model.require_weights(shapes)
    return model
