import json

import onnxruntime
import pytest
import torch
from torch import nn

from course_utils import CourseError, OnnxModel, export_onnx


def test_the_file_stands_alone_and_takes_any_batch(small_resnet, tmp_path):
    path = export_onnx(small_resnet.train(), tmp_path / "out" / "model.onnx", classes=["<b>", "café"])
    assert list(path.parent.iterdir()) == [path] and small_resnet.training
    assert b"resnet.py" not in path.read_bytes()

    session = onnxruntime.InferenceSession(path)
    assert [(each.name, each.shape, each.type) for each in session.get_inputs()] == [
        ("images", ["N", 3, 32, 32], "tensor(float)")
    ]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["<b>", "café"]
    for images in (torch.rand(1, 3, 32, 32), torch.rand(7, 3, 32, 32)):
        (logits,) = session.run(["logits"], {"images": images.numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), small_resnet.eval()(images), atol=1e-4, rtol=1e-4)


class Noisy(nn.Module):
    def forward(self, images):
        return images.mean((2, 3)) + torch.rand_like(images[:, :, 0, 0])


def test_a_file_that_disagrees_with_its_model_is_not_written(tmp_path):
    with pytest.raises(CourseError, match="differ from PyTorch"):
        export_onnx(Noisy(), tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


def test_another_kind_of_file_is_not_overwritten(small_resnet, tmp_path):
    with pytest.raises(CourseError, match=r"does not end in \.onnx"):
        export_onnx(small_resnet, tmp_path / "baseline.safetensors")


class Exotic(nn.Module):
    def forward(self, images):
        return torch.linalg.eigvalsh(images[:, 0])


def test_an_operator_that_cannot_be_exported_is_named(tmp_path):
    with pytest.raises(CourseError, match=r"cannot be exported: .*eigh"):
        export_onnx(Exotic(), tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


class FixedBatch(nn.Module):
    def forward(self, images):
        return images.reshape(len(images), -1)[:, :10]


def test_a_model_that_fixes_the_batch_size_is_explained(tmp_path):
    with pytest.raises(CourseError, match="fixes the batch size"):
        export_onnx(FixedBatch(), tmp_path / "model.onnx")


def test_a_missing_or_damaged_file_is_explained(tmp_path):
    (tmp_path / "page.onnx").write_text("<html>")
    for name in ("missing.onnx", "page.onnx"):
        with pytest.raises(CourseError, match=f"cannot open .*{name}"):
            OnnxModel(tmp_path / name)
