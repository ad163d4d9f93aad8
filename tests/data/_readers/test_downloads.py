import multiprocessing
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from course_utils import CourseError, start_language_lesson
from course_utils.cli import main
from course_utils.data import load_data
from course_utils.data._readers import cifar10_cache, download
from course_utils.data._readers.cifar10_files import ARCHIVES, PARQUET_FILES
from course_utils.language.model import load_language_model
from tests.helpers import same_weights

TRAIN, TEST = PARQUET_FILES
ARCHIVE = ARCHIVES[0]


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`. Each request for a name first uses up one of `server.faults[name]`."""

    def do_GET(self):
        name, wanted = self.path.lstrip("/"), self.headers.get("Range")
        self.server.requests.append((name, wanted))
        faults = self.server.faults.get(name)
        fault = faults.pop(0) if faults else None
        if fault == "silence":
            self.server.finished.wait(30)
            return
        if fault in (404, 503):
            self.send_error(fault)
            return
        start = int(wanted[6:-1]) if wanted and fault not in ("ignore range", "page", "junk") else 0
        content = {"page": b"<html>Sign in</html>", "junk": b"junk" * 99}.get(fault, self.server.files[name])
        if start >= len(content):
            self.send_error(416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Type", "text/html" if fault == "page" else "application/octet-stream")
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start : start + 1000] if fault == "cut" else content[start:])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(miniature, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = miniature.parquet() | {ARCHIVE: miniature.archive(miniature.binary())}
        server.faults, server.requests, server.finished = {}, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/"
        sources = {"first": (server.url, PARQUET_FILES), "second": (server.url, (ARCHIVE,))}
        monkeypatch.setattr(cifar10_cache, "SOURCES", sources)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


def test_the_first_source_is_fetched_once_and_then_cached(server):
    first, again = load_data("cifar10"), load_data("auto")
    assert server.requests == [(TRAIN, None), (TEST, None)]
    assert again.name == "cifar10" and again.train.images.equal(first.train.images)


def test_a_broken_connection_resumes(server):
    server.faults[TRAIN] = ["cut", "cut"]
    assert len(load_data("cifar10").test) == 20
    assert server.requests == [(TRAIN, None), (TRAIN, "bytes=1000-"), (TRAIN, "bytes=2000-"), (TEST, None)]


def test_a_server_that_ignores_ranges_starts_the_file_again(server):
    server.faults[TRAIN] = ["cut", "ignore range"]
    load_data("cifar10")
    assert [name for name, _ in server.requests] == [TRAIN, TRAIN, TEST]


@pytest.mark.parametrize("fault", [404, 503, "page", "junk", "silence"])
def test_a_failing_source_gives_way_to_the_next(server, monkeypatch, fault):
    if fault == "silence":
        monkeypatch.setattr(download, "SILENCE_SECONDS", 2)
    server.faults[TRAIN] = [fault]
    assert load_data("cifar10").name == "cifar10"
    assert server.requests[-1] == (ARCHIVE, None)


def test_a_slow_server_is_given_up(server, monkeypatch, tmp_path):
    monkeypatch.setattr(download, "DEADLINE_SECONDS", -1)
    with pytest.raises(CourseError, match="too slow"):
        download.download(server.url + TRAIN, tmp_path / "file")


def test_a_later_call_goes_on_with_a_partial_download(server):
    server.faults = {TRAIN: ["cut", "page"], ARCHIVE: [404]}
    with pytest.raises(CourseError, match=r"(?s)first: .*error page.*second: .*Not Found.*shapes"):
        load_data("cifar10")
    load_data("cifar10")
    assert server.requests[-2:] == [(TRAIN, "bytes=1000-"), (TEST, None)]


def test_a_download_killed_after_its_last_byte_is_kept(server, tmp_path):
    (tmp_path / "file.part").write_bytes(server.files[TEST])
    download.download(server.url + TEST, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == server.files[TEST]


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
