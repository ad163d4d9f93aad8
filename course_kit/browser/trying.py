"""The command `try`. A browser runs no WebAssembly from a file on disk, so this serves a run's page."""

import webbrowser
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from course_kit.browser.libraries import RUNTIME, fetched
from shrinker.core import CourseError
from shrinker.folders.file_names import BASELINE, MODEL, ORIGINAL, REPORT_PAGE, TRY_PAGE

# Windows' registry may call a script plain text, which a browser refuses to run.
_TYPES = {".html": "text/html", ".mjs": "text/javascript", ".wasm": "application/wasm"}


class RequestHandler(BaseHTTPRequestHandler):
    """Serves a fixed set of files, by their names."""

    def __init__(self, files: Mapping[str, Path], *request: Any) -> None:
        self.files = files
        super().__init__(*request)

    def do_GET(self) -> None:
        file = self.files.get(urlsplit(self.path).path[1:] or TRY_PAGE)
        # Any other host name means DNS rebinding: a site that points its name at this machine, to read the models.
        is_local = self.headers.get("Host", "").partition(":")[0] in ("127.0.0.1", "localhost")
        if not (is_local and file and file.is_file()):
            self.send_error(404)
            return
        content = file.read_bytes()
        self.send_response(200)
        self.send_header("Content-Type", _TYPES.get(file.suffix, "application/octet-stream"))
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Cache-Control", "no-store")  # the next search replaces model.onnx
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        pass


def _language_model_advice(folder: Path) -> str:
    cause = f"{folder} holds a language model, and `try` is for models that classify photos."
    model = folder / "model.gguf"
    if not model.is_file():
        return f"{cause}\nIt has no model.gguf yet: repeat the `shrink` command that made it."
    return (
        f'{cause}\nTo let it write, run `llama-completion -m "{model}" -p "Once upon a time" -n 40` from llama.cpp, '
        f"or copy the Python lines from {folder / REPORT_PAGE}."
    )


def create_server(folder: Path, port: int) -> ThreadingHTTPServer:
    """Return a server for a run's pages and models. It listens only on this machine, and serves nothing else."""
    if any(folder.glob("*.gguf")):
        raise CourseError(_language_model_advice(folder))
    if not (folder / "run.json").is_file():
        raise CourseError(f"{folder} is no folder of `run` or `shrink`.\nName the one that holds report.html.")
    if not (folder / TRY_PAGE).is_file():
        raise CourseError(
            f"{folder} has no {TRY_PAGE} yet.\nRepeat the command that made it. That keeps its work, and adds the page."
        )
    runtime = fetched(RUNTIME)
    files = {name: folder / name for name in (TRY_PAGE, REPORT_PAGE, MODEL, ORIGINAL, BASELINE)}
    files |= {f"{RUNTIME.name}/{name}": runtime / name for name in RUNTIME.files}
    try:
        return ThreadingHTTPServer(("127.0.0.1", port), partial(RequestHandler, files))
    except (OSError, OverflowError) as error:
        raise CourseError(f"Port {port} cannot be used ({error}).\nLeave --port out, to get a free one.") from error


def try_models(folder: Path, port: int) -> None:
    """Serve a run's page and open it in a browser, until Ctrl-C."""
    with create_server(folder, port) as server, suppress(KeyboardInterrupt):
        address = f"http://127.0.0.1:{server.server_port}/"
        print(f"The page is at {address}\nCtrl-C stops it.", flush=True)
        webbrowser.open(address)
        server.serve_forever()
