"""A second call on the same folder: what it keeps, and what it must not trust."""

import errno
import json
import shutil

import pytest
import transformers

from course_utils import CourseError, shrink
from course_utils.language import GgufModel
from shrinker.core.errors import OutOfResources
from shrinker.search.evaluator import Evaluator
from shrinker.tasks.language import inputs
from tests import tiny_llamas


def as_release_2_left_it(folder):
    marker = json.loads((folder / "run.json").read_bytes())
    marker["settings"] = {key: value for key, value in marker["settings"].items() if key not in inputs.ADDED_KEYS}
    (folder / "run.json").write_text(json.dumps(marker))
    (folder / "written.json").unlink()


def test_a_full_disk_says_so_and_nothing_of_the_users_is_overwritten(given, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OutOfResources, match="disk is full"):
        patch.setattr(transformers.PreTrainedModel, "save_pretrained", full)
        shrink(*given, size="150kB", out=tmp_path)
    assert shrink(*given, size="150kB", out=tmp_path).report["checkpoint"] == "checkpoint"

    theirs = [tmp_path / "checkpoint" / "model.safetensors", tmp_path / "candidates" / "mine.gguf"]
    for path in theirs:
        path.write_text("trained")
    (tmp_path / "search.json").unlink()
    report = shrink(*given, size="1MB", out=tmp_path).report
    assert [path.read_text() for path in theirs] == ["trained", "trained"]
    assert report["checkpoint"] == "checkpoint-2" and "checkpoint-2" in report["notes"][-1]
    assert (tmp_path / "checkpoint-2" / "config.json").exists()

    (tmp_path / "model.gguf").write_text("edited")
    with pytest.raises(CourseError, match=r"model\.gguf was changed"):
        shrink(*given, size="150kB", out=tmp_path)
    assert (tmp_path / "model.gguf").read_text() == "edited"


def test_an_older_folder_on_a_long_text_resumes_with_a_new_export(given, tmp_path, monkeypatch):
    model = shutil.copytree(given[0], tmp_path / "model")
    first = shrink(model, given[1], size="150kB", home=tmp_path)
    as_release_2_left_it(first.folder)
    (model / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    monkeypatch.setattr(inputs, "EXCERPT_LENGTH", 40)
    monkeypatch.setattr(Evaluator, "add", None)
    again = shrink(model, given[1], size="150kB", home=tmp_path)
    assert again.folder == first.folder and "earlier/" in " ".join(again.report["notes"])
    assert again.report["chosen"]["bytes"] == (again.folder / "model.gguf").stat().st_size
    for name in ("model.gguf", "original.gguf"):
        with GgufModel(again.folder / name) as file:
            assert file.stop_tokens() == {0, 2}


def test_a_search_on_an_export_without_its_head_starts_afresh(given, tmp_path):
    model = tiny_llamas.folder(tmp_path / "model", tie_word_embeddings=False)
    config = json.loads((model / "config.json").read_bytes()) | {"tie_word_embeddings": True}
    (model / "config.json").write_text(json.dumps(config))
    right = shrink(model, given[1], size="1MB", out=tmp_path / "out")
    as_release_2_left_it(right.folder)
    store = json.loads((right.folder / "search.json").read_bytes())
    del store["trials"][0]["formats"]["lm_head.weight"]
    store["trials"][0]["measurements"]["test"]["losses"] = [1.0, 1.0]
    (right.folder / "search.json").write_text(json.dumps(store))
    assert shrink(model, given[1], size="1MB", out=tmp_path / "out").report["original"] == right.report["original"]
