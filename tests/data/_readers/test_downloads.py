import errno
import hashlib
import importlib
import multiprocessing
import os
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import torch

from course_kit.cli import main
from course_utils import CourseError, start_language_lesson
from course_utils.data import load_data
from course_utils.data._readers import cifar10_cache, download
from course_utils.data._readers.cifar10_files import ARCHIVES, PARQUET_FILES
from shrinker.loading.language.model import load_language_model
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
        name, wanted = self.path.rpartition("/")[2], self.headers.get("Range")
        if name not in self.server.files:  # the hub's client has questions of its own
            self.send_error(404)
            return
        self.server.requests.append((name, wanted))
        faults = self.server.faults.get(name)
        fault = faults.pop(0) if faults else None
        if fault in ("silence", 404, 503):
            self.refuse(fault)
            return
        start = int(wanted[6:-1]) if wanted and fault not in ("ignore range", "page", "junk") else 0
        whole = self.server.files[name]
        content = {"page": b"<html>Sign in</html>", "junk": b"j" * len(whole)}.get(fault, whole)
        if start >= len(content):
            self.send_error(416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        self.wfile.write(content[start : start + 1000] if fault == "cut" else content[start:])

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
        monkeypatch.setattr(importlib.import_module("gdown.download"), "CHUNK_SIZE", 100)
        monkeypatch.setattr(random, "uniform", lambda *_: 0)  # the pause before a retry
        sources = {
            "first": partial(download.from_hub, "course/images", [f"plain_text/{name}" for name in PARQUET_FILES]),
            "second": partial(download.from_address, server.url + ARCHIVE),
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
    assert server.requests == [(TRAIN, None), (TEST, None)]
    assert again.name == "cifar10" and again.train.images.equal(first.train.images)


def test_a_busy_hub_is_asked_again(server):
    server.head_faults = [503, 503]
    assert len(load_data("cifar10").test) == 20 and server.requests == [(TRAIN, None), (TEST, None)]


def test_the_hubs_offline_mode_is_kept_to(server, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert len(load_data("cifar10").test) == 20 and server.requests == [(ARCHIVE, None)]


def test_a_broken_connection_resumes(plain_server):
    plain_server.faults[ARCHIVE] = ["cut", "cut"]
    assert len(load_data("cifar10").test) == 20
    assert [wanted for _, wanted in plain_server.requests] == [None, "bytes=1000-", "bytes=2000-"]


def test_a_server_that_ignores_ranges_starts_the_file_again(plain_server):
    plain_server.faults[ARCHIVE] = ["cut", "ignore range"]
    assert len(load_data("cifar10").test) == 20
    assert [wanted for _, wanted in plain_server.requests] == [None, "bytes=1000-", None]


@pytest.mark.parametrize("fault", [404, 503, "page", "junk", "silence"])
def test_a_failing_source_gives_way_to_the_next(server, monkeypatch, fault):
    if fault == "silence":
        monkeypatch.setattr(download, "SILENCE_SECONDS", 2)
        server.head_faults = [fault]
    server.faults[TRAIN] = [fault]
    assert load_data("cifar10").name == "cifar10"
    assert server.requests[-1] == (ARCHIVE, None)


@pytest.fixture
def crawling(server, monkeypatch):
    """By the downloads' clock, every piece takes a minute."""
    for module in (download, cifar10_cache):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=count(0, 60).__next__, time=time.time))
    monkeypatch.setattr(huggingface_hub.constants, "DOWNLOAD_CHUNK_SIZE", 100)
    return server


def test_auto_gives_up_a_slow_source_early_and_remembers_it_for_a_day(crawling, monkeypatch, capsys):
    assert load_data("auto", images=(10, 10, 10)).name == load_data("auto", images=(10, 10, 10)).name == "shapes"
    assert crawling.requests == [(TRAIN, None), (ARCHIVE, None)]
    assert re.search(r"(?s)about \d+ minutes.*too slow.*not asked again.*`cifar10`", capsys.readouterr().err)
    monkeypatch.setattr(cifar10_cache, "REMEMBERED_SECONDS", 0)
    load_data("auto", images=(10, 10, 10))
    assert crawling.requests[-1] == (ARCHIVE, "bytes=200-")


def test_cifar10_by_name_waits_for_a_slow_source_and_says_how_long(crawling, capsys):
    load_data("auto", images=(10, 10, 10))
    capsys.readouterr()
    assert load_data("cifar10").name == "cifar10" and "the rest takes about" in capsys.readouterr().err


def test_a_failure_that_cost_no_time_is_not_remembered(server):
    server.faults = {TRAIN: [404], ARCHIVE: [404]}
    assert [load_data("auto", images=(10, 10, 10)).name for _ in range(2)] == ["shapes", "cifar10"]


def test_a_later_call_goes_on_with_a_partial_download(server):
    server.faults = {TRAIN: [404, 404], ARCHIVE: ["cut", "page", "page"]}
    with pytest.raises(CourseError, match=r"(?s)first: .*404.*second: .*error page.*shapes"):
        load_data("cifar10")
    load_data("cifar10")
    assert server.requests[-1] == (ARCHIVE, "bytes=1000-")


def test_a_download_killed_after_its_last_byte_still_ends_well(server, tmp_path):
    (tmp_path / f"{ARCHIVE}12345678.gdown.part").write_bytes(server.files[ARCHIVE])
    (tmp_path / f"{ARCHIVE}87654321.gdown.part").write_bytes(b"an attempt that got less far")
    download.from_address(server.url + ARCHIVE, tmp_path)
    assert (tmp_path / ARCHIVE).read_bytes() == server.files[ARCHIVE]


def test_auto_falls_back_on_shapes_and_says_so(server, capsys):
    server.faults = {TRAIN: [503], ARCHIVE: [503]}
    assert load_data("auto", images=(10, 10, 10)).name == "shapes"
    assert "NO FIGURE BELOW IS A CIFAR-10 FIGURE" in capsys.readouterr().err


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
    for each in learners:
        each.start()
    for each in learners:
        each.join(timeout=120)
    assert [each.exitcode for each in learners] == [0] * 30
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


def test_a_full_disk_is_not_remembered_as_a_failure_of_the_source(plain_server, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("gdown.download", full_disk)
    monkeypatch.setattr(cifar10_cache, "COSTLY_SECONDS", -1)
    with pytest.raises(CourseError, match=r"^The disk is full"):
        load_data("cifar10")
    assert not list(tmp_path.rglob("*.failed"))
