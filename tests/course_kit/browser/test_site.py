import re
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from course_utils._system.settings import BUNDLED

LESSON = "notebooks/04_quantization"


@pytest.fixture(scope="module")
def built(chromium, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    pages = ["-D", f"include_patterns=index.md,docs/glossary.md,{LESSON}.ipynb"]
    command = [sys.executable, "-m", "sphinx", "-Q", "-c", "docs", *pages, ".", folder / "site" / "html"]
    subprocess.run(command, cwd=BUNDLED, check=True)
    return folder


@pytest.fixture
def site(built, serving):
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=built))) as address:
        yield f"{address}site/html"


@pytest.mark.slow
def test_the_front_page_classifies_without_a_network_and_follows_the_theme(page, site, tmp_path):
    Image.new("RGB", (64, 48), "skyblue").save(tmp_path / "sky.png")
    page.goto(f"{site}/index.html")
    frame = page.frame_locator("iframe")
    frame.locator("input").set_input_files(tmp_path / "sky.png")
    frame.get_by_text(re.compile("Both say|They differ")).wait_for()
    assert frame.locator("h2").all_inner_texts() == ["baseline", "compact"]
    background = "body => getComputedStyle(body).backgroundColor"
    for system, theme in [("light", "dark"), ("dark", "light"), ("dark", "auto")]:
        page.emulate_media(color_scheme=system)
        page.evaluate("theme => { document.body.dataset.theme = theme; }", theme)
        assert frame.locator("body").evaluate(background) == page.locator("body").evaluate(background)


@pytest.mark.slow
def test_a_lesson_fits_every_width_and_a_phone_can_enlarge_its_figures(page, site):
    page.goto(f"{site}/{LESSON}.html")
    page.locator("mjx-container svg").first.wait_for()
    figure = page.locator("article img").first
    figure.click()
    assert page.locator("dialog img").bounding_box()["width"] > 2 * figure.bounding_box()["width"]
    page.get_by_role("button", name="Close").click()
    too_wide = "[...document.querySelectorAll('html, .content')].some(box => box.scrollWidth > box.clientWidth)"
    for width in (320, 770, 1010, 1075, 1320, 1366, 1440, 1560, 1920):
        page.set_viewport_size({"width": width, "height": 800})
        assert not page.evaluate(too_wide), width


@pytest.mark.slow
@pytest.mark.parametrize("query", ["2:4", "int8", "W4A16", "Q4_K_M", "zero point", "exponent mantissa", "clamp"])
def test_search_finds_the_terms_of_the_field_and_shows_no_latex(page, site, query):
    page.goto(f"{site}/search.html?q={query}")
    page.get_by_text("Search finished").wait_for()
    page.wait_for_load_state("networkidle")
    quoted = " ".join(page.locator("p.context").all_inner_texts())
    assert query.split()[0].lower() in quoted.lower() and "\\" not in quoted


def test_every_lesson_in_the_glossary_is_a_link():
    rows = (BUNDLED / "docs" / "glossary.md").read_text(encoding="utf-8").splitlines()[4:]
    for lesson in (lesson for row in rows for lesson in row.split("|")[-2].strip().split(", ")):
        name, path = re.fullmatch(r"\[(?:Lab )?(\w+)\]\(\.\./(.*)\)", lesson).groups()
        assert (BUNDLED / path).is_file() and (BUNDLED / path).name.startswith(name.lower())
