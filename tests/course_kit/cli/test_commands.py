import json
import os
import shutil
import signal
import subprocess
from collections import namedtuple

import onnxruntime
import pytest
import torch

from course_kit.browser import libraries
from course_kit.cli import doctor, main


@pytest.mark.parametrize(("data", "first_class"), [("shapes", "disc"), ("cifar10", "airplane")])
def test_export_takes_a_name_and_needs_no_data(data, first_class, tmp_path):
    assert main(["export", "pruned", "--data", data, "--out", str(tmp_path / "model.onnx")]) == 0
    classes = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map["classes"]
    assert json.loads(classes)[0] == first_class


def test_export_lists_the_names(tmp_path, capsys):
    assert main(["export", "best", "--out", str(tmp_path / "model.onnx")]) == 1
    assert "baseline, compact, distilled, pruned, subnet" in capsys.readouterr().err


def test_doctor_passes_a_sound_installation_without_downloading(capsys):
    assert main(["doctor", "--data", "auto"]) == 0
    assert "not cached yet" in capsys.readouterr().out


def test_doctor_names_the_fix_for_every_problem(monkeypatch, capsys):
    real = doctor.installed_version
    monkeypatch.setattr(
        doctor, "installed_version", lambda name: {"torchprofile": "0.1.0", "onnx": None}.get(name, real(name))
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(2**20))
    monkeypatch.setenv("COURSE_PROFILE", "fast")
    assert main(["doctor", "--data", "nowhere"]) == 1
    message = capsys.readouterr().err
    for part in (
        'pip install "torchprofile==0.0.4"',
        "onnx is missing",
        "no profile 'fast'",
        "Check the path",
        "1 MiB free",
    ):
        assert part in message


@pytest.mark.parametrize(("cuda", "advice"), [(None, "has no CUDA"), ("13.0", "update the driver")])
def test_doctor_says_why_a_gpu_is_passed_over(monkeypatch, cuda, advice):
    monkeypatch.setattr(shutil, "which", str)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert advice in doctor._device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # hides a GPU on purpose, but explains no missing CUDA
    assert (advice in doctor._device()) == (cuda is None)


def test_lab_opens_a_copy_and_hands_on_its_options(tmp_path, monkeypatch, capsys):
    commands = []
    monkeypatch.setattr(os, "execv", lambda *_: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(subprocess, "call", commands.append)
    monkeypatch.chdir(tmp_path)
    assert main(["lab", "mine"]) == 1 and "`init`" in capsys.readouterr().err
    assert main(["init", "mine"]) == main(["lab", "mine", "--port", "9000"]) == main(["lab", "--port", "9000"]) == 0
    assert commands[0][3:-1] == [str(tmp_path / "mine" / "00_start_here.ipynb"), "--port", "9000"]
    assert commands[1][3].endswith("00_start_here.ipynb") and commands[1][4:-1] == ["--port", "9000"]


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "01_baseline.ipynb").write_text("mine")
    assert main(["init", str(tmp_path)]) == 0
    assert (tmp_path / "01_baseline.ipynb").read_text() == "mine"
    assert json.loads((tmp_path / "00_start_here.ipynb").read_bytes())["nbformat"] == 4


def test_the_test_command_uses_shapes_by_default_and_spares_the_home(monkeypatch):
    calls = []
    monkeypatch.setattr(libraries, "LIBRARIES", ())
    monkeypatch.delenv("COURSE_DATA")
    monkeypatch.setattr(subprocess, "call", lambda command, **options: calls.append((command, options["env"])) or 7)
    assert main(["test", "-k", "export"]) == 7
    ((command, environment),) = calls
    assert command[-2:] == ["-k", "export"] and "--nbval-lax" in command
    assert environment["COURSE_DATA"] == "shapes" and environment["COURSE_HOME"] != os.environ["COURSE_HOME"]

    monkeypatch.setenv("COURSE_DATA", "nowhere")
    assert main(["test"]) == 1 and len(calls) == 1
