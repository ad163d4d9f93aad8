"""A path means the same wherever it is given."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from course_kit.cli import main
from course_utils import CourseError, Recipe, load_checkpoint, load_results, save_checkpoint, start_lesson, train
from course_utils._system import settings
from course_utils.profiles import read_settings
from studies.common import append_result


def test_a_tilde_is_the_home_folder(shapes, small_resnet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "me"))
    train(small_resnet, shapes, Recipe(epochs=0.1, learning_rate=0.1), resume_file="~/state")
    save_checkpoint(small_resnet, "~/model", shapes)
    append_result(tmp_path / "me" / "rows.jsonl", {"score": 1})
    assert load_checkpoint("~/model").dataset == "shapes" and load_results("~/rows.jsonl")[0]["score"] == 1
    assert (tmp_path / "me" / "state").exists() and not (tmp_path / "~").exists()


def test_drive_is_google_drive_for_lessons_and_commands_alike(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COURSE_HOME", "drive")
    monkeypatch.setattr(settings, "DRIVE", tmp_path / "mounted")
    monkeypatch.setitem(sys.modules, "google.colab.drive", None)
    assert main(["run"]) == 1 and "only on Colab" in capsys.readouterr().err and not Path("drive").exists()
    monkeypatch.setitem(sys.modules, "google.colab.drive", SimpleNamespace())
    with pytest.raises(CourseError, match="could not be mounted"):
        read_settings()
    (tmp_path / "mounted" / "MyDrive").mkdir(parents=True)
    assert (
        read_settings().home == start_lesson().folder.parents[1] == settings.DRIVE / "MyDrive/compression-course-work"
    )
    assert read_settings(home="./drive").home == Path("drive")
