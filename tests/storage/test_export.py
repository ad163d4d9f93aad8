import errno
import json

import onnxruntime
import pytest
import torch
from torch import nn

from course_utils import CourseError, OnnxModel, export_onnx
from course_utils.storage.export import onnx_bytes


def test_the_file_stands_alone_and_takes_any_batch(small_resnet, tmp_path):
    path = export_onnx(small_resnet.train(), tmp_path / "out" / "model.onnx", classes=["<b>", "café"])
    assert list(path.parent.iterdir()) == [path]
    assert small_resnet.training
    assert b"resnet.py" not in path.read_bytes()
    assert b"pkg.torch" not in path.read_bytes()  # the keys of the exporter's metadata

    session = onnxruntime.InferenceSession(path)
    assert [(value.name, value.shape, value.type) for value in session.get_inputs()] == [
        ("images", ["N", 3, 32, 32], "tensor(float)")
    ]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["<b>", "café"]
    for images in (torch.rand(1, 3, 32, 32), torch.rand(7, 3, 32, 32)):
        (logits,) = session.run(["logits"], {"images": images.numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), small_resnet.eval()(images), atol=1e-4, rtol=1e-4)


class Branching(nn.Module):
    def forward(self, images):
        colours = images.mean((2, 3))
        return torch.cond(colours.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (colours,))


def test_a_branch_reveals_no_path_either():
    content = onnx_bytes(Branching())
    assert b"then_branch" in content
    assert b"test_export.py" not in content


class Noisy(nn.Module):
    def forward(self, images):
        return images.mean((2, 3)) + torch.rand_like(images[:, :, 0, 0])


def test_a_file_that_disagrees_with_its_model_is_not_written(tmp_path):
    with pytest.raises(CourseError, match="differ from PyTorch"):
        export_onnx(Noisy(), tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


class OtherwiseWhenExported(nn.Module):
    def __init__(self, usual, exported):
        super().__init__()
        self.usual = usual
        self.exported = exported

    def forward(self, images):
        return (self.exported if torch.compiler.is_exporting() else self.usual)(images.mean((2, 3)))


@pytest.mark.parametrize(
    ("usual", "exported"),
    [
        (lambda colour: 1e-4 * colour, lambda colour: 1e-4 * colour.flip(1)),
        (lambda colour: 1000 + colour, lambda colour: 1000 + colour.flip(1)),
        (lambda colour: colour, lambda colour: colour.clamp(0.4, 0.6)),
    ],
    ids=["tiny logits", "a large offset", "the same on noise"],
)
def test_a_wrong_file_is_noticed_whatever_the_scale_of_the_logits(usual, exported):
    with pytest.raises(CourseError, match="differ from PyTorch"):
        onnx_bytes(OtherwiseWhenExported(usual, exported))
    assert onnx_bytes(OtherwiseWhenExported(usual, usual))


class AttentionWithABias(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.rand(1, 2, 96, 96))

    def forward(self, images):
        heads = images.view(-1, 96, 2, 16).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, self.bias)
        return mixed.transpose(1, 2).contiguous().view(-1, 96, 32).mean(1)


def test_attention_with_a_bias_is_exported():
    model = AttentionWithABias()
    images = torch.rand(3, 3, 32, 32)
    torch.testing.assert_close(OnnxModel(onnx_bytes(model))(images), model(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("failure", "cause"), [(MemoryError(), "ran out of memory"), (OSError(errno.ENOSPC, "full"), "disk is full")]
)
def test_a_failure_of_the_machine_is_not_blamed_on_the_model(failure, cause, monkeypatch):
    def export(*_, **__):
        raise torch.onnx.OnnxExporterError("step 1 failed") from failure

    monkeypatch.setattr(torch.onnx, "export", export)
    with pytest.raises(CourseError, match=cause):
        onnx_bytes(nn.Flatten())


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
