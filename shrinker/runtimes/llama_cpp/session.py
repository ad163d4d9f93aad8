"""A GGUF file in llama.cpp, through the wheel `xllamacpp`."""

import json
import secrets
import statistics
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Self

import gguf
import torch
from torch import Tensor

from shrinker.core import CourseError, user_path
from shrinker.core.errors import raise_if_out_of_resources
from shrinker.layers.grids import Stored

_GREEDY = {"temperature": 0, "top_k": 1, "cache_prompt": False}
_OTHER_FIX = "Check the prompt, and the tokenizer and the chat template that the file was written with."


@dataclass(frozen=True)
class Speed:
    """In tokens a second."""

    prefill: float
    decoding: float


class GgufModel:
    """llama.cpp on the CPU. Use it in a `with` block, which frees its memory and lets the file be replaced.

    While it is open, the runtime listens on a port of this machine alone, behind a random key.
    """

    def __init__(self, path: str | Path, threads: int | None = None, context: int = 512) -> None:
        import xllamacpp

        self.path, self._key = user_path(path), secrets.token_hex()
        _require_gguf(self.path)
        settings = xllamacpp.CommonParams()
        settings.model.path, settings.api_keys = str(self.path), [self._key]
        settings.n_ctx = settings.n_batch = settings.n_ubatch = context
        settings.cpuparams.n_threads = settings.cpuparams_batch.n_threads = threads or torch.get_num_threads()
        settings.n_parallel, settings.n_gpu_layers, settings.cache_ram_mib, settings.verbosity = 1, 0, 0, 0
        settings.ui, settings.fit_params, settings.endpoint_slots = False, False, True
        self._settings, self._runtime = settings, xllamacpp
        self._server: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server = None

    def generate(self, prompt: str, tokens: int = 40) -> str:
        """What follows `prompt`, when it always takes the likeliest token."""
        if not prompt:
            raise CourseError("The prompt is empty.\nGive the model a few words to go on from.")
        return str(self._ask("completion", prompt=prompt, n_predict=tokens, **_GREEDY)["content"])

    def chat(self, message: str, tokens: int = 40) -> str:
        """The answer of an instruction-tuned model, through the file's chat template."""
        reply = self._ask(
            "chat/completions", messages=[{"role": "user", "content": message}], n_predict=tokens, **_GREEDY
        )
        return str(reply["choices"][0]["message"]["content"])

    def speed(self, prompt: int = 64, tokens: int = 32, repeats: int = 3) -> Speed:
        """Reading a prompt of so many tokens, and writing so many after it. The medians, by llama.cpp's own clock."""
        request = {"prompt": prompt * self.tokenize("a")[:1], "ignore_eos": True, **_GREEDY}
        self._ask("completion", n_predict=2, **request)  # the file's pages come in
        timings = [self._ask("completion", n_predict=tokens + 1, **request)["timings"] for _ in range(repeats)]
        return Speed(
            1000 * prompt / statistics.median(each["prompt_ms"] for each in timings),
            1000 * tokens / statistics.median(each["predicted_ms"] for each in timings),  # the first comes with prefill
        )

    def tokenize(self, text: str) -> list[int]:
        return list(self._ask("tokenize", content=text)["tokens"])

    def prompt_tokens(self, text: str) -> list[int]:
        """Return the tokens that `generate` reads, with those that the file puts around a text."""
        return list(self._ask("tokenize", content=text, add_special=True)["tokens"])

    def chat_prompt(self, messages: list[dict[str, str]], variables: dict[str, Any]) -> str:
        """Return what the file's chat template makes of a conversation."""
        return str(self._ask("apply-template", messages=messages, chat_template_kwargs=variables)["prompt"])

    def stop_tokens(self) -> set[int]:
        """Return the tokens that end a generation. llama.cpp lists them when it is asked to forbid them."""
        reply = self._ask("completion", prompt=self.tokenize("a")[:1], n_predict=0, ignore_eos=True, **_GREEDY)
        return {entry["token"] for entry in reply["generation_settings"]["logit_bias"]}

    def hidden(self, tokens: Tensor) -> Tensor:
        """What the head reads at each position of one window."""
        (reply,) = self._ask("embeddings", input=[tokens.tolist()])
        return torch.tensor(reply["embedding"], dtype=torch.float32)

    def __call__(self, tokens: Tensor) -> Tensor:
        """Logits, as from the PyTorch model. The runtime gives out none, so PyTorch applies the file's head."""
        return self._head.times(torch.stack([self.hidden(window) for window in tokens]))

    @cached_property
    def _head(self) -> Stored:
        return read_head(self.path)

    def _ask(self, route: str, **request: Any) -> Any:
        self._start(embedding=route == "embeddings")
        reply = self._send("POST", route, json.dumps(request))
        if "error" in reply:
            message = " ".join(reply["error"]["message"].split())[:300]
            is_too_long = "context" in message or "too large" in message
            fix = "Give fewer tokens, or a larger `context`, up to the model's own." if is_too_long else _OTHER_FIX
            raise CourseError(f"llama.cpp says: {message}\n{fix}")
        return reply

    def _send(self, method: str, route: str, body: str | None = None) -> Any:
        with closing(HTTPConnection(self._server.listening_address.removeprefix("http://"))) as connection:
            connection.request(method, f"/{route}", body, {"Authorization": f"Bearer {self._key}"})
            return json.load(connection.getresponse())

    def _start(self, embedding: bool) -> None:
        """A server that gives out hidden states runs every position through the head, which would spoil timings."""
        if self._server is None or self._settings.embedding != embedding:
            self._server, self._settings.embedding = None, embedding
            self._settings.pooling_type = self._runtime.llama_pooling_type.LLAMA_POOLING_TYPE_NONE
            try:
                self._server = self._runtime.Server(self._settings)
            except RuntimeError as error:
                raise_if_out_of_resources(error)
                raise CourseError(
                    f"llama.cpp cannot open {self.path}.\nIt may be cut short: write it again. Or free some memory."
                ) from error
            # A server that is closed before its loop runs waits for ever. This answer comes from that loop.
            self._send("GET", "slots")


def read_head(path: Path) -> Stored:
    """Return the matrix that turns a file's last hidden states into logits."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    head = tensors.get("output.weight") or tensors["token_embd.weight"]
    return Stored(head.tensor_type.name, torch.from_numpy(head.data.copy()))


def _require_gguf(path: Path) -> None:
    try:
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
    except OSError as error:
        raise CourseError(f"Cannot read {path}: {error.strerror}.\nGive the path of a GGUF file.") from error
    if not is_gguf:
        raise CourseError(f"{path} is not a GGUF file.\nWrite one with save_gguf or shrink.")
