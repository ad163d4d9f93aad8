"""Running a GGUF file in llama.cpp: generating, timing, tokenizing and computing logits."""

import statistics
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import gguf
import torch
from torch import Tensor

from shrinker.core import CourseError, user_path
from shrinker.layers.grids import EncodedTensor
from shrinker.runtimes.llama_cpp.server import Server

_GREEDY = {"temperature": 0, "top_k": 1, "cache_prompt": False}


@dataclass(frozen=True)
class Speed:
    """How many tokens a second a model reads, and how many it generates."""

    prefill: float
    decoding: float


class GgufModel:
    """A GGUF file in llama.cpp, on the CPU. A `with` block frees its memory, and lets the file be replaced.

    While it is open, the runtime listens on a port of this machine alone, behind a random key.
    """

    def __init__(self, path: str | Path, threads: int | None = None, context: int = 512) -> None:
        self.path = user_path(path)
        _require_gguf(self.path)
        self._threads = threads or torch.get_num_threads()
        self._context = context
        self._server: Server | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_server()

    def generate(self, prompt: str, tokens: int = 40) -> str:
        """Return the text that follows `prompt`, by greedy decoding."""
        if not prompt:
            raise CourseError("The prompt is empty.\nGive the model a few words to go on from.")
        return str(self._ask("completion", prompt=prompt, n_predict=tokens, **_GREEDY)["content"])

    def chat(self, message: str, tokens: int = 40) -> str:
        """Return the answer of an instruction-tuned model, through the file's chat template."""
        messages = [{"role": "user", "content": message}]
        reply = self._ask("chat/completions", messages=messages, n_predict=tokens, **_GREEDY)
        return str(reply["choices"][0]["message"]["content"])

    def speed(self, prompt: int = 64, tokens: int = 32, repeats: int = 3) -> Speed:
        """Time reading a prompt of so many tokens, and generating so many. It takes medians, by llama.cpp's clock."""
        request = {"prompt": prompt * self._any_token(), "ignore_eos": True, **_GREEDY}
        self._ask("completion", n_predict=2, **request)  # a warm-up, which pages the file in
        generated = tokens + 1  # the first one comes with the prefill
        timings = [self._ask("completion", n_predict=generated, **request)["timings"] for _ in range(repeats)]
        prefill_ms = statistics.median(timing["prompt_ms"] for timing in timings)
        decoding_ms = statistics.median(timing["predicted_ms"] for timing in timings)
        return Speed(prefill=1000 * prompt / prefill_ms, decoding=1000 * tokens / decoding_ms)

    def tokenize(self, text: str) -> list[int]:
        """Return a text's tokens, without special ones around it."""
        return list(self._ask("tokenize", content=text)["tokens"])

    def prompt_tokens(self, text: str) -> list[int]:
        """Return the tokens that `generate` reads, with those that the file puts around a text."""
        return list(self._ask("tokenize", content=text, add_special=True)["tokens"])

    def chat_prompt(self, messages: list[dict[str, str]], variables: dict[str, Any]) -> str:
        """Return what the file's chat template makes of a conversation."""
        return str(self._ask("apply-template", messages=messages, chat_template_kwargs=variables)["prompt"])

    def stop_tokens(self) -> set[int]:
        """Return the tokens that end a generation. llama.cpp lists them when it is asked to forbid them."""
        reply = self._ask("completion", prompt=self._any_token(), n_predict=0, ignore_eos=True, **_GREEDY)
        return {entry["token"] for entry in reply["generation_settings"]["logit_bias"]}

    def hidden(self, tokens: Tensor) -> Tensor:
        """Return the last hidden states of one window: what the head reads at each position."""
        (reply,) = self._ask("embeddings", input=[tokens.tolist()])
        return torch.tensor(reply["embedding"], dtype=torch.float32)

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return logits, as the PyTorch model does. The server returns none, so PyTorch applies the file's head."""
        return self._head.linear(torch.stack([self.hidden(window) for window in tokens]))

    @cached_property
    def _head(self) -> EncodedTensor:
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(self.path).tensors}
        head = tensors.get("output.weight") or tensors["token_embd.weight"]
        return EncodedTensor(head.tensor_type.name, torch.from_numpy(head.data.copy()))

    def _any_token(self) -> list[int]:
        """Return a prompt of one valid token."""
        return self.tokenize("a")[:1]

    def _ask(self, route: str, **request: Any) -> Any:
        """Return the reply to a request. The server starts on first use, and again if a route needs its other mode."""
        embeddings = route == "embeddings"
        if self._server is None or self._server.embeddings != embeddings:
            self._stop_server()  # first, so that two are never in memory together
            self._server = Server(self.path, self._threads, self._context, embeddings)
        return self._server.post(route, request)

    def _stop_server(self) -> None:
        if self._server is not None:
            self._server.close()
        self._server = None


def _require_gguf(path: Path) -> None:
    try:
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
    except OSError as error:
        raise CourseError(f"Cannot read {path}: {error.strerror}.\nGive the path of a GGUF file.") from error
    if not is_gguf:
        raise CourseError(f"{path} is not a GGUF file.\nWrite one with save_gguf or shrink.")
