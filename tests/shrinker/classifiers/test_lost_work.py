"""`shrink` overwrites nothing of the user's, and never blames the model for the machine."""

import errno
import json
import os

import pytest
import torch

from course_utils import CourseError, load_checkpoint, shrink
from shrinker.passes.channels import ChannelPruning
from shrinker.search.pruning.teacher import Teacher
from tests import networks
from tests.fakes import FakeRuntime

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="Windows allows no < in a folder's name")]
NETWORK = f"{networks.__file__}:plain"


def shrunk(place, out, **options):
    weights = place / "weights.pth"
    return shrink(NETWORK, place / "photos", weights=weights, normalize="half", max_drop=5, out=out, **options)


def test_files_that_the_user_changed_stay(place, tmp_path):
    shrunk(place, tmp_path, minutes=0.001)
    (tmp_path / "model.safetensors").write_bytes(b"trained further")
    for _ in range(2):
        result = shrunk(place, tmp_path, minutes=0.001)
        assert (tmp_path / "model.safetensors").read_bytes() == b"trained further"
        assert result.report["checkpoint"] == "model-2.safetensors" and "model-2.safetensors" in repr(result)
    assert load_checkpoint(tmp_path / "model-2.safetensors", factory=NETWORK).dataset == "photos"
    for name in ("model.onnx", "report.html"):
        (tmp_path / name).write_bytes(b"edited")
        with pytest.raises(CourseError, match=f"{name} was changed"):
            shrunk(place, tmp_path, minutes=0.001)
        assert (tmp_path / name).rename(tmp_path / f"my {name}").read_bytes() == b"edited"


@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (FakeRuntime, "build", OSError(errno.ENOSPC, "No space left on device"), "disk is full"),
        (FakeRuntime, "build", RuntimeError("[ONNXRuntimeError] : 1 : std::bad_alloc"), "out of memory"),
        (ChannelPruning, "sites", torch.OutOfMemoryError("CUDA out of memory."), "GPU ran out of memory"),
        (ChannelPruning, "apply", RuntimeError("DefaultCPUAllocator: can't allocate memory"), "out of memory"),
        (Teacher, "distill", torch.OutOfMemoryError("CUDA out of memory."), "GPU ran out of memory"),
    ],
)
def test_a_failure_of_the_machine_is_named_and_not_stored(owner, name, error, message, place, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise error

    with monkeypatch.context() as patch, pytest.raises(CourseError, match=message):
        patch.setattr(owner, name, fail)
        shrunk(place, tmp_path)
    if (tmp_path / "search.json").exists():
        assert json.loads((tmp_path / "search.json").read_bytes())["skipped"] == {}
    if name == "build":
        assert shrunk(place, tmp_path, minutes=0.001).report["chosen"]["steps"][0]["technique"] == "int8"


def test_an_out_folder_inside_the_data_is_refused_and_leaves_nothing(place):
    before = sorted((place / "photos").rglob("*"))
    with pytest.raises(CourseError, match="inside the data"):
        shrunk(place, place / "photos" / "results" / "first")
    assert sorted((place / "photos").rglob("*")) == before
