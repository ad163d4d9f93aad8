import json
import os
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import save_file
from torchvision.models import resnet18

from course_kit.browser import libraries
from course_kit.cli import main
from course_utils.lesson import example_job


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """With drawn photos and untrained weights, and a pip that writes one wheel for each line of its constraints."""

    def pip(command, **_):
        wheels, pins = (Path(command[command.index(flag) + 1]) for flag in ("--wheel-dir", "--constraint"))
        wheels.mkdir()
        for pin in ("compression_course==0", *pins.read_text().split()):
            (wheels / f"{pin.replace('==', '-')}.whl").touch()
        return 0

    save_file(resnet18().state_dict(), tmp_path / "weights")
    monkeypatch.setattr(example_job, "hub_file", lambda *_: tmp_path / "weights")
    monkeypatch.setenv("COURSE_PHOTOS", str(example_job.example_job(tmp_path, None, True, 25).folder))
    monkeypatch.setattr(libraries, "LIBRARIES", ())
    monkeypatch.setattr(subprocess, "call", pip)
    return lambda: main(["prepare", str(tmp_path / "room"), "--offline", "--language-model", "none"])


def test_the_folder_can_move_and_then_supplies_all_that_a_learner_needs(prepare, tmp_path, monkeypatch):
    assert prepare() == 0
    room = (tmp_path / "room").rename(tmp_path / "salle d'été")
    for name in ("COURSE_DATA", "COURSE_PHOTOS"):
        monkeypatch.delenv(name)
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "learner")
    start, commands = runpy.run_path(str(room / "start.py")), []
    monkeypatch.setattr(subprocess, "call", lambda command, **_: commands.append(command) or 0)
    start["VENV"].mkdir(parents=True)
    start["install"]()
    assert start["VENV"].is_relative_to(tmp_path / "learner") and "--no-index" in commands[-1]
    assert list(room.glob("wheels/torch-2.*.whl")) and (room / "notebooks" / "00_start_here.ipynb").exists()
    assert (room / "notebooks" / "labs" / "a_channel_pruning.ipynb").exists()

    settings = start["environment"]()
    assert (settings["COURSE_DATA"], settings["COURSE_PREPARED"]) == ("shapes", str(room))
    monkeypatch.setenv("COURSE_PREPARED", str(room))
    (tmp_path / "weights").unlink()
    job = example_job.example_job(tmp_path / "cache", None, False, 25)
    assert (job.folder, job.side) == (room / "flowers", 128)


def test_wheels_for_another_python_are_refused_before_anything_is_installed(prepare, tmp_path):
    assert prepare() == 0
    (tmp_path / "room" / "offline.json").write_text(json.dumps({"python": "Python 3.0 on VAX"}))
    start = runpy.run_path(str(tmp_path / "room" / "start.py"))
    start["install"].__globals__["PYTHON"] = tmp_path / "nothing"
    with pytest.raises(SystemExit, match=r"prepared for Python 3\.0 on VAX"):
        start["install"]()


def test_a_failure_of_pip_keeps_the_earlier_wheels(prepare, tmp_path, monkeypatch, capsys):
    assert prepare() == 0
    before = set((tmp_path / "room").rglob("*"))
    monkeypatch.setattr(subprocess, "call", lambda *_, **__: 1)
    assert prepare() == 1 and "could not collect" in capsys.readouterr().err
    assert set((tmp_path / "room").rglob("*")) == before


@pytest.mark.usefixtures("prepare")
def test_the_command_for_learners_can_be_pasted(tmp_path, capsys):
    room = tmp_path / "salle d'été $HOME"
    assert main(["prepare", str(room), "--offline", "--language-model", "none"]) == 0
    words = shlex.split(capsys.readouterr().out.splitlines()[-1], posix=os.name != "nt")
    assert [word.strip('"') for word in words] == ["python", str(room / "start.py")]


@pytest.mark.parametrize("name", ["wheels/mine.whl", "start.py"])
def test_a_folder_with_the_users_own_wheels_or_program_is_refused(prepare, tmp_path, name, capsys):
    mine = tmp_path / "room" / name
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert prepare() == 1 and "has its own" in capsys.readouterr().err
    assert mine.read_text() == "mine"


def test_a_kit_is_made_again_unless_the_teacher_added_to_it(prepare, tmp_path, capsys):
    assert prepare() == 0 and prepare() == 0 and not (tmp_path / "room" / "earlier").exists()
    for name in ("flowers/mine.png", "wheels/mine.whl"):
        (tmp_path / "room" / name).write_text("mine")
        assert prepare() == 1 and f"{Path(name).parent} was changed" in capsys.readouterr().err
        assert (tmp_path / "room" / name).read_text() == "mine"
