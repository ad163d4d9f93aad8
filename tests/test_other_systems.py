"""What can be known on Linux about Windows and macOS."""

import ast
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from course_utils._system.settings import BUNDLED

LIKE_WINDOWS = Path(__file__).with_name("like_windows.py")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the imitation reads /proc")


def like_windows(folder, *arguments, program=(LIKE_WINDOWS,)):
    command = [sys.executable, "-X", "warn_default_encoding", *program, *arguments]
    environment = os.environ | {"COURSE_HOME": str(folder / "mon travail"), "PYTHONPATH": str(BUNDLED)}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, encoding="cp1252", errors="replace"
    )


@on_linux
def test_the_imitation_refuses_to_replace_an_open_file(tmp_path):
    plant = "from tests.like_windows import *; sys.addaudithook(refuse); held = open('a', 'wb'); os.replace('a', 'b')"
    assert "The file is being used" in like_windows(tmp_path, program=("-c", plant)).stderr


@on_linux
@pytest.mark.slow
def test_the_commands_work_with_cp1252_accents_spaces_and_files_that_are_in_use(tmp_path, shapes):
    (folder := tmp_path / "Zoë Ångström").mkdir()
    for number, (image, label) in enumerate(zip(shapes.train.images, shapes.train.labels, strict=True)):
        (place := folder / "花 photos" / ("łąka", "çà et là")[label % 2]).mkdir(parents=True, exist_ok=True)
        image = image // 8 + 220 * (label % 2).byte()  # easy to learn, since `shrink` refuses a model near chance
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(place / f"nº {number}.png")
    network = f"{Path(__file__).with_name('networks.py')}:plain"
    for arguments in (
        ["run", "--model", network, "--data", "花 photos", "--out", "résultat 一"],
        ["shrink", "--model", "résultat 一/baseline.safetensors", "--factory", network, "--data", "花 photos"],
        ["init", "leçons 二"],
        ["stamp", "https://example.org/course", "leçons 二"],
        ["doctor"],
    ):
        done = like_windows(folder, *arguments)
        assert done.returncode == 0, done.stderr
    assert json.loads((folder / "résultat 一" / "report.json").read_bytes())["classes"] == ["çà et là", "łąka"]


def test_nothing_imports_a_module_that_windows_lacks():
    trees = [ast.parse(path.read_bytes()) for path in (BUNDLED / "start.py", *BUNDLED.glob("course_utils/**/*.py"))]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert "torch" in imported and not imported & {"fcntl", "resource", "pwd", "grp", "termios", "tty", "pty"}


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("uv") is None, reason="needs the extra `checks`")
@pytest.mark.parametrize("python", ["3.11", "3.14"])
@pytest.mark.parametrize(
    "platform", ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "x86_64-pc-windows-msvc", "aarch64-apple-darwin"]
)
def test_every_requirement_has_a_wheel_on_each_platform_that_the_docs_name(platform, python):
    target = ["--python-platform", platform, "--python-version", python, "--no-python-downloads"]
    wheels = ["--only-binary", ":all:", "--no-binary", "compression-course"]
    command = [sys.executable, "-m", "uv", "pip", "compile", "requirements.txt", *target, *wheels]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    done = subprocess.run(command, cwd=BUNDLED, env=environment, capture_output=True, text=True)
    assert "\ntorch==" in done.stdout, done.stderr
