"""llama.cpp's HTTP server inside this process, from the wheel `xllamacpp`."""

import json
import secrets
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from shrinker.core import CourseError
from shrinker.core.errors import raise_if_out_of_resources

_LONGEST_MESSAGE = 300


class Server:
    """Serves one file on the CPU, on a loopback port behind a random key.

    With `embeddings` it returns hidden states. It then runs every position through the head, which would spoil timings.
    """

    def __init__(self, path: Path, threads: int, context: int, embeddings: bool) -> None:
        import xllamacpp

        self.embeddings = embeddings
        self._key = secrets.token_hex()
        settings = xllamacpp.CommonParams()
        settings.model.path = str(path)
        settings.api_keys = [self._key]
        settings.n_ctx = settings.n_batch = settings.n_ubatch = context
        settings.cpuparams.n_threads = settings.cpuparams_batch.n_threads = threads
        settings.embedding = embeddings
        settings.pooling_type = xllamacpp.llama_pooling_type.LLAMA_POOLING_TYPE_NONE
        settings.n_parallel = 1
        settings.n_gpu_layers = 0
        settings.cache_ram_mib = 0
        settings.verbosity = 0
        settings.ui = False
        settings.fit_params = False
        settings.endpoint_slots = True
        try:
            self._server: Any = xllamacpp.Server(settings)
        except RuntimeError as error:
            raise_if_out_of_resources(error)
            raise CourseError(
                f"llama.cpp cannot open {path}.\nIt may be cut short: write it again. Or free some memory."
            ) from error
        self._settings = settings  # the server refers to them, so they must live as long
        # A server that is closed before its loop runs waits for ever. This answer comes from that loop.
        self._send("GET", "slots")

    def post(self, route: str, request: dict[str, Any]) -> Any:
        """Return the server's reply, or raise the error that it reports."""
        reply = self._send("POST", route, json.dumps(request))
        if "error" in reply:
            raise CourseError(_explanation(reply["error"]["message"]))
        return reply

    def close(self) -> None:
        """Stop the server and free its memory. xllamacpp does both when the last reference goes."""
        self._server = None

    def _send(self, method: str, route: str, body: str | None = None) -> Any:
        with closing(HTTPConnection(self._server.listening_address.removeprefix("http://"))) as connection:
            connection.request(method, f"/{route}", body, {"Authorization": f"Bearer {self._key}"})
            return json.load(connection.getresponse())


def _explanation(error_text: str) -> str:
    message = " ".join(error_text.split())[:_LONGEST_MESSAGE]
    if "context" in message or "too large" in message:
        fix = "Give fewer tokens, or a larger `context`, up to the model's own."
    else:
        fix = "Check the prompt, and the tokenizer and the chat template that the file was written with."
    return f"llama.cpp says: {message}\n{fix}"
