import gc
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from course_kit.browser import libraries
from course_utils.data import load_data
from course_utils.data._readers import cifar10_cache
from course_utils.models import ResNet
from shrinker.core.allocator import keep_freed_memory
from tests.helpers import GIVEN_DATA
from tests.tracing import export_tracing_once, keep_the_exporters_registry

keep_freed_memory()
keep_the_exporters_registry()
gc.set_threshold(50_000)  # or imports and tracing walk all of PyTorch's objects again and again
settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees the developer's settings, and none knows the address of a public host."""
    monkeypatch.setenv("COURSE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("COURSE_DATA", "shapes")
    monkeypatch.setenv("COURSE_PROFILE", "smoke")
    monkeypatch.delenv("COURSE_LANGUAGE_MODEL", raising=False)
    monkeypatch.delenv("COURSE_PHOTOS", raising=False)
    monkeypatch.delenv("COURSE_TEXTS", raising=False)
    monkeypatch.delenv("COURSE_PREPARED", raising=False)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(cifar10_cache, "SOURCES", {})
    monkeypatch.setattr(libraries, "SOURCES", {})
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shapes():
    return load_data("shapes", images=(100, 50, 50))


@pytest.fixture(scope="session")
def cifar10():
    if not Path(GIVEN_DATA).exists():
        pytest.skip("COURSE_DATA does not name a copy of CIFAR-10")
    return load_data(GIVEN_DATA)


@pytest.fixture
def small_resnet():
    return ResNet(depth=8, widths=(4, 8, 8), seed=0).eval()


@pytest.fixture
def serving():
    @contextmanager
    def served(server):
        with server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/"
            finally:
                server.shutdown()

    return served


@pytest.fixture(scope="module")
def tracing_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.onnx, "export", export_tracing_once)
        yield


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Marks what can be told from a test itself. Long files go first, so that two workers end together."""
    for item in items:
        if item.path.suffix == ".ipynb":
            item.add_marker("notebook")
        if "cifar10" in getattr(item, "fixturenames", ()):
            item.add_marker("cifar10")
    items.sort(key=lambda item: [item.get_closest_marker(name) is None for name in ("slow", "notebook")])
