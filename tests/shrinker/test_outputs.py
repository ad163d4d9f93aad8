from pathlib import Path

import pytest

from shrinker.folders.outputs import Outputs


def save_checkpoint_folder(folder, weights):
    outputs = Outputs(folder)
    with outputs.trainable("checkpoint") as draft:
        draft.mkdir()
        (draft / "weights").write_text(weights)
    return outputs.name_of("checkpoint")


def test_our_own_folder_is_replaced_and_one_that_the_user_added_to_stays(tmp_path):
    assert save_checkpoint_folder(tmp_path, "first") == save_checkpoint_folder(tmp_path, "second") == "checkpoint"
    (tmp_path / "checkpoint" / "adapter").write_text("trained")
    assert save_checkpoint_folder(tmp_path, "third") == save_checkpoint_folder(tmp_path, "fourth") == "checkpoint-2"
    files = {path.relative_to(tmp_path).as_posix(): path.read_text() for path in tmp_path.glob("*/*")}
    assert files == {"checkpoint/weights": "second", "checkpoint/adapter": "trained", "checkpoint-2/weights": "fourth"}


def test_an_interruption_is_not_taken_for_a_change(tmp_path, monkeypatch):
    def interrupted(draft, path):
        replace(draft, path)
        if path.name == "model.onnx":
            raise KeyboardInterrupt

    replace = Path.replace
    Outputs(tmp_path).write("model.onnx", b"first")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        Outputs(tmp_path).write("model.onnx", b"second")
    Outputs(tmp_path).write("model.onnx", b"third")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "written.json"]
    assert (tmp_path / "model.onnx").read_bytes() == b"third"


def test_a_file_without_a_hash_is_kept(tmp_path):
    (tmp_path / "report.html").write_bytes(b"with my notes")
    Outputs(tmp_path).write("report.html", b"new")
    assert (tmp_path / "earlier" / "report.html").read_bytes() == b"with my notes"
