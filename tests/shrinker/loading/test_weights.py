import pytest
import torch
from safetensors.torch import save_file

from course_utils import CourseError
from course_utils.models import plain_cnn
from shrinker.loading.classifiers.weights import load_weights, read_weights
from tests.helpers import same_weights


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def without_batch_counts(state):
    return {name: tensor for name, tensor in state.items() if "tracked" not in name}


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        save_file,
        lambda state, path: torch.save(prefixed(state, "module."), path, _use_new_zipfile_serialization=False),
        lambda state, path: torch.save({"epoch": 3, "state_dict": prefixed(state, "_orig_mod.module.")}, path),
        lambda state, path: torch.save(without_batch_counts(state), path),
    ],
)
def test_the_usual_ways_to_save_all_load(save, tmp_path):
    trained = plain_cnn(seed=1)
    fresh = plain_cnn(seed=2)
    save(trained.state_dict(), tmp_path / "weights")
    assert load_weights(fresh, read_weights(tmp_path / "weights")) and same_weights(fresh, trained)


def test_another_number_of_classes_keeps_only_the_last_layer_new():
    trained = plain_cnn(classes=1000, seed=1)
    fresh = plain_cnn(classes=3, seed=2)
    assert not load_weights(fresh, trained.state_dict())
    assert same_weights(fresh[:-1], trained[:-1]) and same_weights(fresh[-1], plain_cnn(classes=3, seed=2)[-1])


def test_weights_that_do_not_fit_are_explained(tmp_path):
    with pytest.raises(CourseError, match=r"another shape for 1\.weight"):
        load_weights(plain_cnn(), plain_cnn((8, 32, 64, 64)).state_dict())
    with pytest.raises(CourseError, match=r"lack .* no place for net\."):
        load_weights(plain_cnn(), prefixed(plain_cnn().state_dict(), "net."))
    torch.save(plain_cnn(), tmp_path / "whole")
    torch.save([torch.ones(1)], tmp_path / "list")
    torch.save({"weight": torch.tensor(torch.nan)}, tmp_path / "nan")
    (tmp_path / "page").write_text("<html>")
    (tmp_path / "empty").touch()
    causes = {"whole": "pickled model", "list": "not a state dict", "nan": "NaN", "page": "damaged", "empty": "damaged"}
    for name, cause in (causes | {"nowhere": "no file of weights"}).items():
        with pytest.raises(CourseError, match=cause):
            read_weights(tmp_path / name)


def test_weights_without_their_head_are_refused():
    state = plain_cnn().state_dict()
    head = list(state)[-1].rpartition(".")[0]
    with pytest.raises(CourseError, match="lack the classification head"):
        load_weights(plain_cnn(), {name: tensor for name, tensor in state.items() if not name.startswith(f"{head}.")})


def test_an_exported_file_is_not_called_damaged(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch")
    with pytest.raises(CourseError, match="is an ONNX file"):
        read_weights(tmp_path / "model.onnx")


def test_exhausted_memory_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    def no_memory(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 99 bytes")

    torch.save(plain_cnn().state_dict(), tmp_path / "weights")
    monkeypatch.setattr(torch, "load", no_memory)
    with pytest.raises(CourseError, match="ran out of memory"):
        read_weights(tmp_path / "weights")


def test_a_failed_download_is_explained(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(CourseError, match="not in the cache"):
        read_weights("hf:nobody/nothing")
