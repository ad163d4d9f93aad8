"""The quickstart stands alone, agrees with the course, and says what its stored run shows. nbval runs it."""

import ast
import hashlib
import io
import math
import os
import re
import subprocess
import sys
import tarfile
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
from packaging.requirements import Requirement
from PIL import Image
from pyarrow import parquet

from course_utils._system.settings import BUNDLED
from course_utils.measure import count_flops
from course_utils.models import ResNet
from course_utils.plots import COLORS
from course_utils.profiles import PROFILES
from tests.helpers import with_random_statistics
from tests.quickstart import PATH, cells, write_small_copy

CELLS = cells()
CODE = {name: cell.source for name, cell in CELLS.items() if cell.cell_type == "code"}
PROSE = "\n".join(cell.source for cell in CELLS.values() if cell.cell_type == "markdown")
LOADING = ("imports", "settings", "read", "data")


def run(*names, **replaced):
    """Run these cells, some with another source, and return what they define."""
    defined = {}
    for name in names:
        exec((CODE | replaced)[name], defined)
    return defined


def printed(name):
    return "".join(output.get("text", "") for output in CELLS[name].outputs)


@pytest.fixture(autouse=True)
def cudnn_is_put_back(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)


@pytest.fixture(scope="module")
def small_copy(tmp_path_factory):
    return write_small_copy(tmp_path_factory.mktemp("data"))


def test_it_is_short_and_imports_nothing_of_ours():
    assert len(CODE) <= 20
    nodes = list(ast.walk(ast.parse("\n".join(CODE.values()))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert [name for name in modules if (BUNDLED / name.partition(".")[0]).exists()] == []


def test_every_step_links_to_a_lesson():
    steps = [section for section in PROSE.split("\n## ") if section[0].isdigit()]
    assert steps and all(re.search(r"\]\(\d\d_\w+\.ipynb\)", step) for step in steps)
    assert all((PATH.parent / link).is_file() for link in re.findall(r"\]\((?!http)(.*?)\)", PROSE))


@pytest.fixture
def install(monkeypatch):
    """Runs the first cell as if these versions were installed, and returns the arguments of `pip install`."""

    def arguments_for(versions, status=0):
        commands, real_version = [], metadata.version

        def version(name):
            return versions[name] or real_version("no such package") if name in versions else real_version(name)

        def pip(command, **_):
            commands.append(command)
            return subprocess.CompletedProcess(command, status, stderr="No matching distribution")

        monkeypatch.setattr(metadata, "version", version)
        monkeypatch.setattr(subprocess, "run", pip)
        run("install")
        assert all(command[:4] == [sys.executable, "-m", "pip", "install"] for command in commands)
        return [Requirement(argument) for command in commands for argument in command[4:]]

    return arguments_for


def test_nothing_is_installed_twice(install):
    assert install({}) == []


@pytest.mark.parametrize(
    "versions",
    [{"nvidia-modelopt": None, "torchprofile": None}, {"torchprofile": "0.1.0"}, {"nvidia-modelopt": "0.1.0"}],
)
def test_it_installs_the_courses_versions_without_moving_torch_or_numpy(install, versions):
    project = tomllib.loads((BUNDLED / "pyproject.toml").read_text("utf-8"))["project"]
    ours = {requirement.name: requirement for requirement in map(Requirement, project["dependencies"])}
    pins = [Requirement(f"{name}=={metadata.version(name)}") for name in ("torch", "torchvision", "numpy")]
    assert install(versions) == [*(ours[name] for name in versions), *pins]


def test_a_failed_install_shows_what_pip_said(install):
    with pytest.raises(SystemExit, match="No matching distribution"):
        install({"torchprofile": None}, status=1)


def test_its_network_is_the_courses():
    defined = run("imports", "resnet", "own")
    theirs, ours = defined["make_network"]().eval(), with_random_statistics(ResNet(seed=0)).eval()
    assert list(theirs.state_dict()) == list(ours.state_dict())
    assert all(map(torch.equal, theirs.normalize.buffers(), ours.normalize.buffers()))
    theirs.load_state_dict(ours.state_dict())
    images = torch.rand(4, 3, 32, 32)
    assert torch.equal(theirs(images), ours(images))
    assert f"Whole network: {count_flops(ours) / 1e6:.1f}M FLOPs" in printed("budget")


def test_its_settings_and_its_stored_run_are_the_colab_recipes(monkeypatch):
    monkeypatch.delenv("COURSE_PROFILE")
    given, recipe = run("imports", "settings", "own"), PROFILES["tutorial"]
    assert (given["TRAIN_IMAGES"], given["VALIDATION_IMAGES"], given["TEST_IMAGES"]) == recipe.images
    assert (given["SEED"], given["FLOPS_BUDGET"]) == (recipe.seed, float(recipe.flops))
    assert (given["EPOCHS"], given["FINE_TUNING_EPOCHS"]) == (recipe.baseline.epochs, recipe.fine_tuning.epochs)
    assert (given["BATCH_SIZE"], given["LEARNING_RATE"]) == (recipe.baseline.batch_size, recipe.baseline.learning_rate)
    assert "Seed 123, 20 + 12 epochs, batches of 256" in printed("settings")
    assert printed("data") == "12,000 training, 2,000 validation and 4,000 test images\n"


def test_its_plot_has_the_courses_colours():
    assert re.findall(r"#\w{6}", CODE["plot"]) == [
        COLORS[name] for name in ("baseline", "control", "pruning", "fine-tuning")
    ]


def test_its_conclusions_and_the_readme_state_the_stored_numbers():
    rows = [re.split(r" {3,}", line)[1:] for line in printed("table").splitlines()[1:]]
    accuracy, flops, parameters, _, latency, seconds = ([float(text.replace(",", "")) for text in row] for row in rows)
    baseline, stale, pruned, final = accuracy
    margin = 196 * math.sqrt(final / 100 * (1 - final / 100) / 4000)
    claims = [
        f"from {baseline:.2f}% to {stale:.2f}%",
        f"back to {pruned:.2f}%",
        f"reaches {final:.2f}%",
        f"{1 - flops[3] / flops[0]:.0%} fewer FLOPs",
        f"{1 - parameters[3] / parameters[0]:.0%} fewer parameters",
        f"{1 - latency[3] / latency[0]:.0%} less time",
        f"{latency[3]} ms instead of {latency[0]} ms",
        f"| {baseline:.2f} | {stale:.2f} | {pruned:.2f} | {final:.2f} | {flops[3]}M |",
        f"±{margin:.1f} points",
        f"about {(seconds[0] + seconds[2] + seconds[3]) / 60:.0f} minutes",
    ]
    assert [claim for claim in claims if claim not in PROSE] == []
    opening = (BUNDLED / "README.md").read_text("utf-8").partition("\n## ")[0]
    assert re.findall(r"[\d.]+%", opening) == [f"{value:.2f}%" for value in accuracy]


def parquet_files(copy):
    """The same images as Hugging Face stores them, and in another order."""
    files = {}
    for part, pattern in (("train", "data_batch_*"), ("test", "test_batch*")):
        rows = []
        for record in np.concatenate([np.fromfile(file, np.uint8) for file in copy.glob(pattern)]).reshape(-1, 3073):
            Image.fromarray(record[1:].reshape(3, 32, 32).transpose(1, 2, 0)).save(png := io.BytesIO(), "png")
            rows.append({"img": {"bytes": png.getvalue(), "path": None}, "label": int(record[0])})
        parquet.write_table(pyarrow.Table.from_pylist(rows[::-1]), file := io.BytesIO())
        files[f"{part}-00000-of-00001.parquet"] = file.getvalue()
    return files


def loaded_from(path, monkeypatch):
    monkeypatch.setenv("COURSE_DATA", str(path))
    defined = run(*LOADING)
    return [defined[f"{split}_{kind}"] for split in ("train", "validation", "test") for kind in ("images", "labels")]


def test_every_kind_of_copy_gives_the_same_images(small_copy, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(small_copy, small_copy.name)
    for name, content in parquet_files(small_copy).items():
        (tmp_path / name).write_bytes(content)
    expected = loaded_from(small_copy, monkeypatch)
    assert expected[0].shape == (400, 3, 32, 32) and 0.9 < expected[0].max() <= 1
    for path in (small_copy.parent, tmp_path / "cifar-10-binary.tar.gz", tmp_path):
        assert all(map(torch.equal, loaded_from(path, monkeypatch), expected)), path


@pytest.mark.parametrize("name", ["nowhere", "page.tar.gz", "."])
def test_a_bad_copy_is_refused_with_the_fix(name, tmp_path, monkeypatch):
    (tmp_path / "page.tar.gz").write_text("<html>Try again later</html>")
    with pytest.raises(SystemExit, match=r"(?s)Could not load CIFAR-10.*set DATA to its path"):
        loaded_from(tmp_path / name, monkeypatch)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.files.get(self.path.removeprefix("/datasets/uoft-cs/cifar10/resolve/main/plain_text/"))
        self.send_response(403 if content is None else 200)
        self.send_header("Content-Length", str(len(content or b"")))
        self.send_header("ETag", f'"{hashlib.sha256(content or b"").hexdigest()}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content or b"")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("is_served", [True, False])
def test_the_download_arrives_or_says_what_to_do(is_served, small_copy, serving, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = parquet_files(small_copy) if is_served else {}
    (tmp_path / "loading.py").write_text("\n".join(CODE[name] for name in LOADING), "utf-8")
    # A process of its own, because the hub's library reads its address once.
    with serving(server) as address:
        settings = {"HF_ENDPOINT": address.rstrip("/"), "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        environment = os.environ | settings | {"COURSE_DATA": "auto"}
        done = subprocess.run(
            [sys.executable, tmp_path / "loading.py"], env=environment, capture_output=True, text=True
        )
    assert ("400 training, 100 validation" in done.stdout) == is_served
    assert ("set DATA to its path" in done.stderr) != is_served and "Traceback" not in done.stderr


def own_network_cell():
    """The example that the notebook gives its reader."""
    return re.search(r"(?s)```python\n(.*?)```", PROSE)[1]


@pytest.mark.parametrize("budget", ["60e6", "1e6"])
def test_a_budget_that_does_not_fit_the_network_is_refused_before_training(budget):
    own = re.sub(r"FLOPS_BUDGET = \S+", f"FLOPS_BUDGET = {budget}", own_network_cell())
    with pytest.raises(SystemExit, match=r"Set FLOPS_BUDGET above 3\.2e6 and below 15\.9e6"):
        run("imports", "resnet", "own", "budget", own=own)
    assert list(CODE).index("budget") < list(CODE).index("baseline")


@pytest.mark.slow
def test_one_cell_is_all_that_another_network_needs(small_copy, monkeypatch):
    monkeypatch.setenv("COURSE_DATA", str(small_copy))
    defined = run(*CODE, own=own_network_cell())
    dense, *pruned = defined["results"]["FLOPs (millions)"]
    assert max(pruned) <= defined["FLOPS_BUDGET"] / 1e6 < dense < 20
    saved = {file.name for file in Path(os.environ["COURSE_HOME"]).rglob("*.*")}
    assert saved == {"baseline.pth", "search.pth", "pruned.pth", "final.pth"}
