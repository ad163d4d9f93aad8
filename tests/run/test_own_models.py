"""`run` on networks and images that the user brings."""

import json
import os
from pathlib import Path

import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision import models

from course_kit.cli import main
from course_utils import CourseError, OnnxModel, compress, load_checkpoint, measure
from course_utils.compression import batchnorm
from course_utils.data import load_data
from course_utils.run import techniques
from shrinker.loading.classifiers.factories import build

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("tracing_once"),
    pytest.mark.skipif(os.name == "nt", reason="Windows allows no < in a folder's name"),
]

CLASSES = ["$dark$ & <b>", "crème", "light"]
NETWORKS = """
from torch import nn


def vgg(num_classes):
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 64), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*layers, *head, nn.Linear(64, num_classes))


class Choosy(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(3, 64, 5), nn.Linear(64, num_classes)

    def forward(self, x):
        if x.shape[-1] > 8:
            x = x[:, :, ::2, ::2]
        return self.linear(self.conv(x).relu().mean((2, 3)))


def ten_classes():
    return vgg(10)


def for_grey():
    return nn.Conv2d(1, 3, 1)


def forgetful():
    vgg(3)
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(NETWORKS)
    add_photos(tmp_path / "my photos", range(13))  # 33 to train on, which leaves one image for the last batch


def add_photos(place, numbers):
    for label, name in enumerate(CLASSES):
        folder = place / name
        folder.mkdir(parents=True, exist_ok=True)
        for index in numbers:
            noise = torch.randint(60, (40, 40, 3), dtype=torch.uint8)
            Image.fromarray((noise + 90 * label).numpy()).save(folder / f"{index}.png")


def run(*options):
    return main(["run", "--data", "my photos", "--out", "run", *options])


def test_a_plain_network_goes_from_a_file_and_a_folder_to_an_export_that_knows_its_classes(tmp_path, capsys):
    assert run("--model", "nets.py:vgg", "--classes", *reversed(CLASSES)) == 0
    report = json.loads((tmp_path / "run" / "report.json").read_text())
    first, *_, last = report["stages"]
    assert (report["dataset"], report["image_shape"], report["classes"]) == ("my photos", [3, 40, 40], CLASSES[::-1])
    assert last["flops"] <= 0.74 * first["flops"] and last["test_accuracy"] == 100
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert "$dark$ &amp; &lt;b&gt;" in page and "<b>" not in page

    assert main(["export", "run/int8.safetensors", "--out", "again.onnx"]) == 1
    assert "nets.py:vgg made" in capsys.readouterr().err
    assert main(["export", "run/int8.safetensors", "--factory", "nets.py:vgg", "--out", "again.onnx"]) == 0
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "run" / "model.onnx").read_bytes()
    assert (
        json.loads(onnxruntime.InferenceSession("again.onnx").get_modelmeta().custom_metadata_map["classes"])
        == CLASSES[::-1]
    )
    with pytest.raises(CourseError, match="other layers"):
        load_checkpoint("run/pruned.safetensors", factory="nets.py:Choosy")

    next((tmp_path / "my photos" / "light").iterdir()).unlink()
    assert run("--model", "nets.py:vgg", "--classes", *reversed(CLASSES)) == 1
    assert "other settings" in capsys.readouterr().err


def test_what_cannot_be_traced_is_named_and_the_other_stages_still_run(capsys, monkeypatch):
    monkeypatch.setattr("course_utils.run.pipeline.require_better_than_chance", lambda _: None)
    data, network = load_data("my photos"), build("nets.py:Choosy", 3)
    result = compress(network, data, normalize="half")
    assert "cannot trace network (Choosy)" in result.notes[0]
    assert "Before any compression, the model scores" in capsys.readouterr().out
    assert result.board["int8"].flops == result.board["baseline"].flops
    assert result.board["int8"].bytes < 0.5 * result.board["baseline"].bytes
    baseline = load_checkpoint(result.folder / "baseline.safetensors", factory="nets.py:Choosy").model.cpu()
    torch.testing.assert_close(baseline(data.test.images / 255), network(data.test.images / 127.5 - 1))


def mobilenet_v2(num_classes):
    """Every kind of its blocks, without the repeats that only lengthen the search."""
    return models.MobileNetV2(num_classes, inverted_residual_setting=[[1, 16, 1, 1], [6, 32, 2, 2], [6, 160, 1, 2]])


def efficientnet(num_classes):
    stages = [(1, 3, 1, 32, 16, 1), (6, 5, 2, 16, 40, 2), (6, 3, 2, 40, 192, 1)]
    return models.EfficientNet(
        [models.efficientnet.MBConvConfig(*stage) for stage in stages], 0.2, num_classes=num_classes
    )


@pytest.mark.filterwarnings("ignore:modelopt data queue not filled")
@pytest.mark.parametrize("name", ["resnet18", mobilenet_v2, efficientnet])
def test_torchvisions_networks_go_through_every_stage(name, monkeypatch):
    monkeypatch.setattr(batchnorm, "CALIBRATION_BATCHES", 2)  # the search would repeat all 50 some hundreds of times
    result = compress(name, "my photos", image_size=32, flops="80%", divisor=32, effort=0.05)
    first, last = result.board["baseline"], result.board["int8"]
    assert last.flops <= 0.8 * first.flops and last.bytes < 0.33 * first.bytes
    assert all(note.startswith("WARNING") for note in result.notes)
    restored = load_checkpoint(result.folder / "int8.safetensors", factory=name if callable(name) else None).model
    assert measure.count_flops(restored) == last.flops
    assert OnnxModel(result.folder / "model.onnx")(torch.rand(5, 3, 32, 32)).shape == (5, 3)


def test_the_normalisation_that_suits_the_weights_is_chosen_and_named(monkeypatch, capsys):
    add_photos(Path("my photos"), range(13, 100))  # three validation images would show no clear gain
    network = build("nets.py:vgg", 3)
    for parameter in network.parameters():
        parameter.data.fill_(1 / parameter[0].numel() if parameter.ndim > 1 else 0)
    network[-1].weight.data *= torch.tensor([[0.0], [1], [2]])
    network[-1].bias.data = torch.tensor([0, -0.25, -0.85])  # thresholds on the brightness, in [0, 1]
    torch.save(network.state_dict(), "weights.pth")
    monkeypatch.setattr("course_utils.run.steps.StepRunner.run", exit_early)
    assert run("--model", "nets.py:vgg", "--weights", "weights.pth") == 1
    console = capsys.readouterr().out
    assert "The files use 'none'" in console and "the model scores 100.00%" in console


def exit_early(*_):
    raise CourseError("enough")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--model", "resnet_18"], "such as resnet18"),
        (["--model", "nets.py"], "Write nets.py:FUNCTION"),
        (["--model", "nets.py:vg"], "no function or class 'vg'"),
        (["--model", "other.py:vgg"], "no file at other.py"),
        (["--model", "broken.py:vgg"], "raised SyntaxError"),
        (["--model", "nets.py:forgetful"], "returned a NoneType"),
        (["--model", "nets.py:ten_classes"], "my photos has 3 classes"),
        (["--model", "nets.py:for_grey"], "a map of the shape (3, 40, 40)"),
        (["--model", "nets.py:vgg", "--normalize", "0.5,0.5"], "three means"),
        (["--model", "baseline"], "The classes are given as ['airplane'"),
        (["--weights", "weights.pth"], "Name its architecture"),
        (["--effort", "0"], "effort 0"),
    ],
)
def test_bad_input_is_refused_before_training(options, cause, tmp_path, monkeypatch, capsys):
    (tmp_path / "broken.py").write_text("def vgg(:")
    monkeypatch.delattr(techniques, "train")
    assert run(*options) == 1
    message = capsys.readouterr().err
    assert cause in message and len(message.splitlines()) == 2 and not (tmp_path / "run" / "run.json").exists()
