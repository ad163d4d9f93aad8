"""A file's latency is replaced by its size, so that every decision is repeatable."""

import pytest

from shrinker.runtimes.llama_cpp.session import GgufModel, Speed
from tests import tiny_llamas


@pytest.fixture(scope="session")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    (folder / "R&D notes.txt").write_text(tiny_llamas.prose()[:14_000], encoding="utf-8")
    return tiny_llamas.folder(folder / "model"), folder / "R&D notes.txt"


@pytest.fixture(autouse=True)
def latency_by_size(monkeypatch):
    monkeypatch.setattr(GgufModel, "speed", lambda self, **_: Speed(1, 1e8 / self.path.stat().st_size))
