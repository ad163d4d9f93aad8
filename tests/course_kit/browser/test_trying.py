import io
import re
import threading
import urllib.error
import urllib.request

import numpy as np
import pytest
from PIL import Image

from course_kit.browser import trying
from course_kit.cli import main
from course_utils import OnnxModel, export_onnx, load_checkpoint
from shrinker.loading.images.image_files import CENTRAL_SQUARE, Framing
from shrinker.tasks.classification.try_page import try_page_html

FILES = {"baseline": "baseline.onnx", "compact": "model.onnx"}
CLASSES = [f"</script><b>{number} $script" for number in range(10)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for name, file in FILES.items():
        export_onnx(load_checkpoint(name, "shapes").model, folder / file)
    (folder / "run.json").touch()
    return folder


def write_page(folder, framing=CENTRAL_SQUARE):
    (folder / "try.html").write_text(try_page_html(FILES, CLASSES, (3, 32, 32), framing), encoding="utf-8")


@pytest.fixture
def opened(folder, page, serving):
    write_page(folder)
    with serving(trying.create_server(folder, 0)) as address:
        page.goto(address)
        page.get_by_text("Ready for a photo").wait_for()
        yield page


def choose(page, photo, path):
    photo.save(path, exif=photo.getexif())
    page.set_input_files("input", path)
    page.get_by_text(re.compile("Both say|They differ")).wait_for()


def test_the_browser_gives_the_answers_of_the_native_runtime(opened, folder, shapes, tmp_path):
    image = shapes.test.images[3]
    choose(opened, Image.fromarray(image.permute(1, 2, 0).numpy()), tmp_path / "photo.png")
    for card, file in zip(opened.locator("article").all(), FILES.values(), strict=True):
        share, label = OnnxModel(folder / file)(image[None] / 255)[0].softmax(0).max(0)
        name, percent = card.locator("li span").all_inner_texts()[:2]
        assert name == CLASSES[label] and float(percent[:-1]) == pytest.approx(100 * share, abs=1)
        assert re.search(r"\d ms", card.inner_text())
    assert opened.locator("b").count() == 1
    assert opened.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("framing", [CENTRAL_SQUARE, Framing(0.75), Framing(0.75, squeezed=True)])
def test_a_photo_is_turned_and_cropped_as_the_course_does_it(opened, folder, framing, tmp_path):
    write_page(folder, framing)
    opened.reload()
    down, across = np.mgrid[:200, :400]
    upright = Image.fromarray(np.uint8(np.dstack([down * 255 / 200, across * 255 / 400, 0 * down])))
    (lying := upright.rotate(90, expand=True)).getexif()[0x0112] = 6
    choose(opened, lying, tmp_path / "photo.jpg")
    shown = opened.evaluate("[...document.querySelector('canvas').getContext('2d').getImageData(0, 0, 32, 32).data]")
    assert np.abs(np.reshape(shown, (32, 32, 4))[..., :3] - np.asarray(framing.square(upright, 32))).mean() < 2


def test_a_dropped_file_that_is_no_image_is_named_and_the_page_goes_on(opened, tmp_path):
    choose(opened, Image.new("RGBA", (1, 900)), tmp_path / "thin.png")
    dropped = opened.evaluate_handle(
        "() => { const data = new DataTransfer(); data.items.add(new File(['text'], 'notes.jpg')); return data; }"
    )
    opened.dispatch_event("label", "drop", {"dataTransfer": dropped})
    opened.get_by_text("notes.jpg is not an image").wait_for()
    assert opened.locator("li").count() == 0
    choose(opened, Image.new("L", (50, 40)), tmp_path / "grey.png")
    assert opened.locator("li").count() == 6


def test_each_failed_download_is_named_and_can_be_tried_again(folder, page, serving, tmp_path):
    write_page(folder)
    failures = {
        "**/*.wasm": lambda route: route.abort(),
        "**/*.mjs*": lambda route: route.fulfill(status=503),
        "**/model.onnx": lambda route: route.fulfill(content_type="text/html", body="Log in to this network"),
    }
    for address, failure in failures.items():
        page.route(address, failure, times=1)
    with serving(trying.create_server(folder, 0)) as address:
        page.goto(address)
        for name in ("the runtime", "the runtime", "model.onnx"):
            page.get_by_role("button", name="Try again").wait_for()
            assert page.inner_text("#status").startswith(f"The download of {name} failed.")
            page.get_by_role("button", name="Try again").click()
        choose(page, Image.new("L", (50, 40)), tmp_path / "grey.png")
    assert page.locator("article").count() == 2 and page.locator("progress").is_hidden()


def test_the_page_shows_how_much_has_been_downloaded(folder, page, serving, monkeypatch):
    seen, answer = threading.Event(), trying.RequestHandler.do_GET

    def answer_with_a_pause(handler):
        if handler.path.endswith(".wasm"):
            write = handler.wfile.write
            handler.wfile.write = lambda data: (
                write(data) if len(data) < 2e6 else (write(data[:2_000_000]), seen.wait(60), write(data[2_000_000:]))
            )
        answer(handler)

    monkeypatch.setattr(trying.RequestHandler, "do_GET", answer_with_a_pause)
    write_page(folder)
    with serving(trying.create_server(folder, 0)) as address:
        page.goto(address)
        page.get_by_text(re.compile(r"Downloading the runtime: 2\.0 MB of \d+\.\d MB")).wait_for()
        assert (
            page.locator("progress").is_visible() and 0 < page.evaluate("document.querySelector('progress').value") < 1
        )
        seen.set()
        page.get_by_text("Ready for a photo").wait_for()


def test_the_page_follows_dark_mode(folder, page):
    write_page(folder)
    page.emulate_media(color_scheme="dark")
    page.goto((folder / "try.html").as_uri())
    assert np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("L")).mean() < 50


def test_opened_from_the_disk_it_names_the_command(opened, folder):
    opened.goto((folder / "try.html").as_uri())
    assert "start.py try FOLDER" in opened.locator("#status.problem").inner_text()


@pytest.mark.parametrize(
    ("path", "host"), [("run.json", "localhost"), ("../run.json", "localhost"), ("model.onnx", "example.invalid")]
)
def test_nothing_else_is_served_and_to_nobody_else(folder, serving, monkeypatch, path, host):
    monkeypatch.setattr(trying, "fetched", lambda _: folder)
    write_page(folder)
    with serving(trying.create_server(folder, 0)) as address:
        assert urllib.request.urlopen(f"{address}model.onnx").read() == (folder / "model.onnx").read_bytes()
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.urlopen(urllib.request.Request(address + path, headers={"Host": host}))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "no folder of `run`"),
        (["run.json"], "Repeat the command"),
        (["run.json", "try.html"], "Port 70000"),
        (["run.json", "model.gguf"], "llama-completion -m"),
        (["run.json", "original.gguf"], "no model.gguf yet"),
    ],
)
def test_what_cannot_be_served_is_explained(tmp_path, monkeypatch, capsys, files, cause):
    monkeypatch.setattr(trying, "fetched", lambda _: tmp_path)
    for name in files:
        (tmp_path / name).touch()
    assert main(["try", str(tmp_path), "--port", "70000"]) == 1 and cause in capsys.readouterr().err
