import os
import signal
import subprocess

import pytest

from course_kit.cli import main


@pytest.mark.parametrize(
    ("options", "addresses"),
    [
        ([], ["/lab/tree/00_start_here.ipynb"]),
        (["--notebook-dir", "."], ["/lab/tree/my%20lessons/00_start_here.ipynb"]),
        (["--LabApp.default_url=/doc"], ["/doc"]),
    ],
)
def test_the_address_that_lab_prints_opens_the_first_lesson(tmp_path, monkeypatch, options, addresses):
    commands = []
    monkeypatch.setattr(os, "execv", lambda *_: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(subprocess, "call", commands.append)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my lessons").mkdir()
    (tmp_path / "my lessons" / "00_start_here.ipynb").touch()
    assert main(["lab", "my lessons", "--no-browser", *options]) == 0
    assert [word.partition("=")[2] for word in commands[0] if "default_url" in word] == addresses


@pytest.mark.skipif(os.name == "nt", reason="a link needs special rights on Windows")
def test_init_keeps_a_link_to_a_drive_that_is_not_there(tmp_path):
    (link := tmp_path / "01_baseline.ipynb").symlink_to(tmp_path / "usb" / "mine.ipynb")
    assert main(["init", str(tmp_path)]) == 0 and link.is_symlink()


def test_init_names_a_file_that_is_in_its_way(tmp_path, capsys):
    (tmp_path / "labs").write_text("mine")
    assert main(["init", str(tmp_path)]) == 1 and "is not a folder" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["labs"] and (tmp_path / "labs").read_text() == "mine"
