import errno
import hashlib
import importlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import huggingface_hub.file_download
import pytest

from course_utils import CourseError
from shrinker.core.errors import OutOfResources
from shrinker.loading import hub
from shrinker.loading.hub import hub_file, hub_folder, model_file, model_folder

COMMIT = "a" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights", "README.md": b"text"}
PATTERNS = ["*.json", "*.safetensors"]
REFUSALS = {"gated": (401, "GatedRepo"), "forbidden": (403, ""), "missing": (401, "RepoNotFound")}


class Hub(BaseHTTPRequestHandler):
    """Serves FILES under any name. As on the real hub, a gated model lists its files and refuses to send them."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append(path)
        if self.server.fault == "silence":
            self.server.finished.wait(30)
        if self.server.fault:
            return
        model = path.partition("/course/")[2].partition("/")[0]
        name = path.rpartition("/")[2]
        if model in REFUSALS and (model == "missing" or "/resolve/" in path):
            self.reply(REFUSALS[model][0], b"", {"X-Error-Code": REFUSALS[model][1]})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": "b" * 40} for name, data in FILES.items()]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/models/"):
            about = {"id": f"course/{model}", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            self.reply(200, json.dumps(about).encode())
        elif name in FILES:
            self.reply(200, FILES[name], {"ETag": f'"{hashlib.sha256(FILES[name]).hexdigest()}"'})
        else:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, content, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(content)), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, serving, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests = []
    server.fault = None
    server.finished = threading.Event()
    with serving(server) as url:
        settings = {
            "ENDPOINT": url.rstrip("/"),
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(hub, "SECONDS_IF_CACHED", 1.0)
        yield server
        server.finished.set()


@pytest.fixture(params=["file", "folder"])
def fetch(request):
    if request.param == "file":
        return lambda repository: hub_file(repository, "model.safetensors")
    return lambda repository: hub_folder(repository, PATTERNS) / "model.safetensors"


def test_only_the_wanted_files_are_downloaded(server):
    folder = hub_folder("course/open", PATTERNS)
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]


def test_progress_is_shown_only_while_weights_are_downloaded(server, capsys, monkeypatch):
    # transformers switches the hub's bars off for the whole process.
    bars = importlib.import_module("huggingface_hub.utils.tqdm")
    monkeypatch.setattr(bars, "are_progress_bars_disabled", lambda name=None: False)
    hub_folder("course/open", ["*.json"])
    assert "Fetching" not in capsys.readouterr().err
    hub_folder("course/open", PATTERNS)
    assert "Fetching" in capsys.readouterr().err
    hub_folder("course/open", PATTERNS)
    assert "Fetching" not in capsys.readouterr().err


def test_a_model_is_named_on_the_hub_or_by_its_folder(server):
    folder = model_folder("hf:course/open", PATTERNS)
    assert model_folder(str(folder), PATTERNS) == folder
    for name in ("hf:course/open", str(folder)):
        assert model_file(name, "config.json") == folder / "config.json"
        assert model_file(name, "other.json") is None


@pytest.mark.parametrize(
    ("repository", "message"),
    [
        ("course/gated", "gated.*\nAccept its terms at https://huggingface.co/course/gated.*hf auth login"),
        ("course/forbidden", "gated.*proxy.*\nAccept its terms"),
        ("course/missing", "no model course/missing.*\nCheck the name.*private.*hf auth login"),
        ("course/open/tree/main", "not a valid name.*\nCheck the name"),
    ],
)
def test_a_refusal_names_its_cause(server, fetch, repository, message):
    with pytest.raises(CourseError, match=message):
        fetch(repository)


def test_a_missing_file_is_named(server):
    with pytest.raises(CourseError, match=r"has no other\.json"):
        hub_file("course/open", "other.json")


@pytest.mark.parametrize("fault", ["disconnect", "silence"])
def test_without_a_network_a_cached_model_opens_after_one_request(server, fetch, fault):
    fetch("course/open")
    server.fault = fault
    server.requests.clear()
    assert fetch("course/open").read_bytes() == b"weights"
    assert len(server.requests) == 1


@pytest.mark.parametrize("has_config", [False, True])
def test_without_a_network_an_uncached_model_says_so_after_one_request(server, fetch, has_config):
    if has_config:
        hub_file("course/open", "config.json")
    server.fault = "disconnect"
    server.requests.clear()
    with pytest.raises(CourseError, match="not in the cache, and the hub cannot be reached"):
        fetch("course/open")
    assert len(server.requests) == 1


def test_offline_mode_is_named_and_makes_no_request(server, fetch, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CourseError, match="Unset HF_HUB_OFFLINE"):
        fetch("course/open")
    assert server.requests == []


def test_a_full_disk_says_so(server, fetch, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub.file_download, "http_get", full)
    with pytest.raises(OutOfResources, match="disk is full"):
        fetch("course/open")
