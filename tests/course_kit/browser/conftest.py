import os
import shutil

import pytest

from course_kit.browser import libraries

PREPARED = os.environ.get("COURSE_PREPARED")


@pytest.fixture(scope="module")
def chromium():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the extra `checks`")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")) or not PREPARED:
        pytest.skip("needs Chromium on PATH, and the libraries that the command `test` fetches")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def page(chromium, monkeypatch):
    """At a phone's width. It may ask nothing of another machine, and no script may fail."""
    monkeypatch.setenv("COURSE_PREPARED", PREPARED)
    assert all(libraries.fetched(library) for library in libraries.LIBRARIES)
    page = chromium.new_page(viewport={"width": 360, "height": 740})
    faults = []
    page.route(
        lambda url: not url.startswith(("http://127.0.0.1:", "file:")),
        lambda route: faults.append(route.request.url) or route.abort(),
    )
    page.on("pageerror", faults.append)
    yield page
    page.close()
    assert faults == []
