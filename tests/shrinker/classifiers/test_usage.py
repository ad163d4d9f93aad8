"""The report's lines are run, and must give the pixels and the answers that the search had."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import ExifTags, Image
from torch import nn

from course_utils import export_onnx
from course_utils.profiles import read_settings
from course_utils.run.inputs import image_source, starting_point
from shrinker.tasks.classification.usage import usage_lines
from tests.shrinker.loading.test_pretrained import small_resnet, small_timm

CLASSES = ("cat", "red fox")


def noise(width, height, channels=3, seed=0):
    values = np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8)
    return Image.fromarray(values.squeeze())


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed, name in enumerate(CLASSES):
        for split in ("train", "val", "test"):
            (folder / split / name).mkdir(parents=True)
            noise(90, 70, seed=seed).save(folder / split / name / f"{split}.png")
    cats = folder / "test" / "cat"
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    noise(60, 90, 4).save(cats / "transparent.png")
    noise(61, 90, 1).convert("P").save(cats / "palette.png", transparency=7)
    noise(90, 55, 1).save(cats / "grey.jpg")
    noise(1100, 800).save(cats / "large and turned.jpg", exif=turned)
    Image.fromarray(np.asarray(noise(50, 40, 1), np.uint16) * 16).save(cats / "twelve bits.png")
    return folder


def small_network(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, num_classes))


def levit(folder):
    small_resnet(folder, transformers.LevitImageProcessor(size={"shortest_edge": 96}, crop_size=96))
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    settings |= {"a=exit(), b": 1, "note": "); exit() #"}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    "save",
    [
        None,
        lambda folder: small_timm(folder, crop_pct=0.875),
        lambda folder: small_timm(folder, crop_pct=0.875, crop_mode="squash"),
        lambda folder: small_timm(folder, crop_mode="border", input_size=(3, 64, 32)),
        levit,
    ],
    ids=["plain", "cropped", "squeezed", "by timm", "by transformers"],
)
def test_the_lines_give_the_pixels_and_the_answers_of_the_search(save, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if save:
        save(tmp_path / "model")
    images = image_source(read_settings(data=photos), None, None, None, may_lack_labels=False)
    start = starting_point(images, tmp_path / "model" if save else small_network, None, None, None, seed=0)
    data = start.data
    export_onnx(start.model, "model.onnx", classes=data.classes, image_shape=data.image_shape)
    with torch.no_grad():
        answers = start.model(data.test.images / 255).argmax(dim=1)
    expected = {
        pixels.numpy().tobytes(): data.classes[answer] for pixels, answer in zip(data.test.images, answers, strict=True)
    }

    lines = usage_lines(data.image_shape, start.framing)
    found = {}
    for photo in (photos / "test").glob("*/*"):
        shutil.copy(photo, Path("photo.jpg"))
        names = {}
        exec(lines, names)
        found[names["pixels"].tobytes()] = capsys.readouterr().out.splitlines()[-1]
    assert len(found) == 7 and found == expected
    assert "exit" not in lines
