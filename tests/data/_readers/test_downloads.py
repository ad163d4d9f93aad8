import errno
import hashlib
import multiprocessing
import os
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest
import torch

from course_kit.cli import main
from course_utils import CourseError, start_language_lesson
from course_utils.data import load_data
from course_utils.data._readers import cifar10_cache
from course_utils.data._readers.cifar10_files import ARCHIVES, PARQUET_FILES
from course_utils.language.model import load_language_model
from shrinker.loading import downloads
from tests.helpers import same_weights

TRAIN, TEST = PARQUET_FILES
ARCHIVE = ARCHIVES[0]
HUB = "datasets/course/images/resolve/main/plain_text/"


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`, plainly and as the hub does. Each GET first uses up one of `server.faults[name]`."""

    def do_HEAD(self):
        name = self.path.removeprefix(f"/{HUB}")
        if self.server.head_faults:
            self.refuse(self.server.head_faults.pop(0))
            return
        self.send_response(200)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(self.server.files[name]).hexdigest()}"')
        self.send_header("Content-Length", str(len(self.server.files[name])))
        self.end_headers()

    def do_GET(self):
        name = self.path.rpartition("/")[2]
        if name not in self.server.files:  # the hub's client has questions of its own
            self.send_error(404)
            return
        self.server.requests.append(name)
        faults = self.server.faults.get(name)
        fault = faults.pop(0) if faults else None
        if fault in ("silence", 404, 503):
            self.refuse(fault)
            return
        whole = self.server.files[name]
        content = {"page": b"<html>Sign in</html>", "junk": b"j" * len(whole)}.get(fault, whole)
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:1000] if fault == "cut" else content)

    def refuse(self, fault):
        if fault == "silence":
            self.server.finished.wait(30)
        else:
            self.send_error(fault)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(miniature, monkeypatch, serving):
    with serving(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server.url:
        server.files = miniature.parquet() | {ARCHIVE: miniature.archive(miniature.binary())}
        server.faults, server.head_faults, server.requests, server.finished = {}, [], [], threading.Event()
        template = server.url + "{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url.rstrip("/"))
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        hub_files = [f"plain_text/{name}" for name in PARQUET_FILES]
        sources = {
            "first": partial(downloads.download_from_hub, "course/images", hub_files),
            "second": partial(downloads.download_file, server.url + ARCHIVE),
        }
        monkeypatch.setattr(cifar10_cache, "SOURCES", sources)
        yield server
        server.finished.set()


@pytest.fixture
def plain_server(server):
    del cifar10_cache.SOURCES["first"]
    return server


def test_the_first_source_is_fetched_once_and_then_cached(server):
    first, again = load_data("cifar10"), load_data("auto")
    assert server.requests == [TRAIN, TEST]
    assert again.name == "cifar10" and again.train.images.equal(first.train.images)


def test_a_busy_hub_is_asked_again(server):
    server.head_faults = [503, 503]
    assert len(load_data("cifar10").test) == 20 and server.requests == [TRAIN, TEST]


def test_the_hubs_offline_mode_is_kept_to(server, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert len(load_data("cifar10").test) == 20 and server.requests == [ARCHIVE]


@pytest.mark.parametrize("fault", [404, "cut", "page", "junk", "silence"])
def test_a_failed_download_leaves_nothing_that_stops_the_next(plain_server, monkeypatch, fault):
    plain_server.faults[ARCHIVE] = [fault]
    with monkeypatch.context() as patch, pytest.raises(CourseError, match="could not be downloaded"):
        patch.setattr(downloads, "SILENCE_SECONDS", 0.5)
        load_data("cifar10")
    assert len(load_data("cifar10").test) == 20


def test_without_a_network_no_source_is_retried(server, monkeypatch, capsys):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))  # it does not listen
        url = f"http://127.0.0.1:{refusing.getsockname()[1]}/"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url.rstrip("/"))
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "{repo_id}/{filename}")
        monkeypatch.setitem(cifar10_cache.SOURCES, "second", partial(downloads.download_file, url + ARCHIVE))
        monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waited for a retry"))
        assert load_data("auto", images=(10, 10, 10)).name == "shapes"
    assert capsys.readouterr().err.count("did not arrive") == 2


@pytest.mark.parametrize("fault", [404, 503, "page", "junk", "silence"])
def test_a_failing_source_gives_way_to_the_next(server, monkeypatch, fault):
    if fault == "silence":
        monkeypatch.setattr(downloads, "CONNECT_SECONDS", 2)
        server.head_faults = [fault]
    server.faults[TRAIN] = [fault]
    assert load_data("cifar10").name == "cifar10"
    assert server.requests[-1] == ARCHIVE


def test_auto_tries_again_after_a_failure(server):
    server.faults = {TRAIN: [404], ARCHIVE: [404]}
    assert [load_data("auto", images=(10, 10, 10)).name for _ in range(2)] == ["shapes", "cifar10"]


def test_the_error_names_each_sources_failure(server):
    server.faults = {TRAIN: [404], ARCHIVE: ["page"]}
    with pytest.raises(CourseError, match=r"(?s)first: .*404.*second: .*error page.*shapes"):
        load_data("cifar10")


def test_auto_falls_back_on_shapes_and_says_so(server, capsys):
    server.faults = {TRAIN: [503], ARCHIVE: [503]}
    assert load_data("auto", images=(10, 10, 10)).name == "shapes"
    assert "NO RESULT BELOW IS A CIFAR-10 RESULT" in capsys.readouterr().err


def test_a_damaged_cache_is_replaced(server, tmp_path):
    expected = load_data("cifar10")
    (tmp_path / "home/cache/cifar10/data_batch_2.bin").write_bytes(b"oops")
    assert load_data("cifar10").train.images.equal(expected.train.images)


def test_simultaneous_first_uses_download_once(server):
    with ThreadPoolExecutor(3) as pool:
        assert [len(data.train) for data in pool.map(load_data, ["cifar10"] * 3)] == [30] * 3
    assert len(server.requests) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the miniature reaches other processes only by fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_thirty_processes_share_one_download(server):
    context = multiprocessing.get_context("fork")
    together = context.Barrier(30)

    def learner():
        torch.set_num_threads(1)
        together.wait()
        assert len(load_data("cifar10").train) == 30

    learners = [context.Process(target=learner, daemon=True) for _ in range(30)]
    for process in learners:
        process.start()
    for process in learners:
        process.join(timeout=120)
    assert [process.exitcode for process in learners] == [0] * 30
    assert len(load_data("cifar10").train) == 30 and len(server.requests) == 2


def test_a_prepared_folder_serves_a_learner_without_a_network_or_a_write(server, tmp_path, monkeypatch, capsys):
    model, tokenizer = load_language_model("tiny")
    for part in (model.network, tokenizer):
        part.save_pretrained(tmp_path / "small model")
    room = tmp_path / "room"
    command = ["prepare", str(room), "--data", "cifar10", "--language-model", str(tmp_path / "small model")]
    assert main(command) == 0
    for name, value in re.findall(r"(COURSE_\w+)=(.*)", capsys.readouterr().out):
        monkeypatch.setenv(name, value)
    before = {path: path.stat().st_mtime_ns for path in room.rglob("*")}

    monkeypatch.setenv("COURSE_HOME", str(tmp_path / "learner"))
    assert len(load_data().train) == 30 and start_language_lesson(profile="quick").model_name == "small model"
    assert start_language_lesson(profile="smoke").model_name == "tiny"
    assert main(command) == 0 and len(server.requests) == 2
    assert before == {path: path.stat().st_mtime_ns for path in room.rglob("*")}

    (room / "small model" / "model.safetensors").write_bytes(b"cut short")
    assert main(command) == 0
    assert same_weights(load_language_model(room / "small model")[0], model)
    assert (room / "small model" / "model.safetensors.old1").read_bytes() == b"cut short"


def test_prepare_leaves_another_model_of_the_same_name_alone(tmp_path, capsys):
    model, tokenizer = load_language_model("tiny")
    for part in (model.network, tokenizer):
        part.save_pretrained(tmp_path / "model")
    mine = tmp_path / "room" / "model" / "config.json"
    mine.parent.mkdir(parents=True)
    mine.write_text("{}")
    assert main(["prepare", str(tmp_path / "room"), "--language-model", str(tmp_path / "model")]) == 1
    assert "holds another model" in capsys.readouterr().err
    assert list(mine.parent.iterdir()) == [mine] and mine.read_text() == "{}"


def test_a_full_disk_is_not_taken_for_a_failure_of_the_source(plain_server, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("pooch.retrieve", full_disk)
    with pytest.raises(CourseError, match=r"^The disk is full"):
        load_data("auto")
