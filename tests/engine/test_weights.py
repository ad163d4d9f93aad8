import pytest
import torch
from safetensors.torch import save_file

from course_utils import CourseError
from course_utils.engine.weights import load_weights, read_weights
from course_utils.models import plain_cnn
from tests.helpers import same_weights


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        save_file,
        lambda state, path: torch.save(prefixed(state, "module."), path, _use_new_zipfile_serialization=False),
        lambda state, path: torch.save({"epoch": 3, "state_dict": prefixed(state, "_orig_mod.module.")}, path),
        lambda state, path: torch.save({k: v for k, v in state.items() if "tracked" not in k}, path),
    ],
)
def test_the_usual_ways_to_save_all_load(save, tmp_path):
    trained, fresh = plain_cnn(seed=1), plain_cnn(seed=2)
    save(trained.state_dict(), tmp_path / "weights")
    assert load_weights(fresh, read_weights(tmp_path / "weights")) and same_weights(fresh, trained)


def test_another_number_of_classes_keeps_only_the_last_layer_new():
    trained, fresh = plain_cnn(classes=1000, seed=1), plain_cnn(classes=3, seed=2)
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


def test_a_failed_download_is_explained(monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(CourseError, match="could not be downloaded"):
        read_weights("hf:timm/resnet18.a1_in1k")
