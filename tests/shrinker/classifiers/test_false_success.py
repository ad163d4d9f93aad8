"""`shrink` never calls a wrong result a success, and what it hands over works as the report says."""

import copy
import html
import os
import shutil

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import datasets, transforms

from course_utils import CourseError, OnnxModel, load_checkpoint, save_checkpoint, shrink
from course_utils.data import from_loaders, load_data
from shrinker.layers.normalize import Normalize
from shrinker.layers.own import OwnNetwork
from shrinker.loading.classifiers.drop_in import in_place_of
from shrinker.passes.base import Cut
from shrinker.passes.resolution import LowerResolution
from shrinker.tasks.classification.usage import usage_lines
from tests import networks

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows allows no < in a folder's name")


@pytest.fixture
def trained(place):
    network = networks.plain(3)
    network.load_state_dict(torch.load(place / "weights.pth"))
    return network.eval()


class Then(nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network = network
        self.function = function

    def forward(self, images):
        return self.function(self.network(images))


@pytest.mark.parametrize("order", [[1, 2, 0], [0, 2, 1]])
@pytest.mark.parametrize("normalize", ["half", None])
def test_another_class_order_is_refused_with_the_order_that_fits(order, normalize, place, trained, tmp_path):
    model = Then(trained, lambda logits: logits[:, order])
    classes = load_data(place / "photos").classes
    with pytest.raises(CourseError, match="another class order") as refusal:
        shrink(model, place / "photos", normalize=normalize, out=tmp_path / "out")
    assert sorted(classes, key=str(refusal.value).index) == [classes[label] for label in order]
    assert not (tmp_path / "out").exists()


def test_an_original_near_chance_is_refused(shapes):
    with pytest.raises(CourseError, match=r"near chance \(10%\)"):
        shrink(networks.plain(10), shapes, normalize="half")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda logits: logits[:, :2] + torch.tensor([0, -100]), "as in regression"),
        (lambda logits: logits.repeat(1, 20).relu() + 2, "look like an embedding"),
        (lambda logits: logits.repeat(1, 20) / 100, "without its classifier head"),
        (lambda logits: nn.functional.normalize(logits), "are an embedding"),
        (lambda logits: (logits / 5).sigmoid(), "multi-label"),
        (lambda logits: logits[:, :1], "single logit"),
        (lambda logits: logits[:, 0], "single logit"),
        (lambda logits: logits[:, :, None, None].expand(-1, -1, 8, 8), "segmentation"),
    ],
)
def test_outputs_that_are_not_classes_are_refused_with_the_true_reason(change, cause, place, trained):
    with pytest.raises(CourseError, match=f"{cause}(?s:.*)exactly one class"):
        shrink(Then(trained, change), place / "loose", normalize="half")


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        (torch.linspace(0, 2.9, 40), "real numbers, as in regression"),
        (torch.arange(40) + 18, "quantities, such as ages"),
        (torch.ones(40, 3), "multi-label"),
        (torch.ones(40, 16, 16, dtype=torch.long), "segmentation"),
    ],
)
def test_targets_that_are_not_classes_are_refused_with_the_true_reason(targets, cause):
    with pytest.raises(CourseError, match=cause):
        shrink(networks.plain(3), [(torch.rand(40, 3, 16, 16), targets)])


def test_values_that_eight_bits_cannot_hold_are_refused():
    with pytest.raises(CourseError, match="8 bits cannot hold"):
        from_loaders([(torch.rand(40, 3, 16, 16) / 100, torch.arange(40) % 2)])


def test_the_normalisation_is_measured_and_named(place, trained, tmp_path, capsys):
    shifted = nn.Sequential(Normalize([0.5] * 3, [0.5] * 3), trained)  # it wants pixels from 0 to 1
    result = shrink(shifted, place / "photos", minutes=0.001, out=tmp_path)
    assert result.report["original"]["test_accuracy"] == 100
    assert load_checkpoint(tmp_path / "model.safetensors", factory=lambda: shifted).model.normalize.mean.eq(0).all()
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all("The files use 'none'" in text for text in (capsys.readouterr().out, html.unescape(page)))


@pytest.mark.slow
def test_an_edited_stride_is_another_job(place, tmp_path):
    def shrunk(**options):
        weights = place / "weights.pth"
        return shrink(f"{file}:build", place / "photos", weights=weights, normalize="half", minutes=0.001, **options)

    file = tmp_path / "nets.py"
    code = "from tests import networks\ndef build():\n    net = networks.plain(3)\n    EDIT\n    return net\n"
    file.write_text(code.replace("EDIT", ""))
    first = shrunk().folder
    file.write_text(code.replace("EDIT", "# only a comment"))
    assert shrunk().folder == first
    file.write_text(code.replace("EDIT", "net[0][0].stride = (3, 3)"))
    with pytest.raises(CourseError, match="code computes something else"):
        shrunk(out=first)
    second = shrunk().folder
    images = torch.rand(2, 3, 32, 32)
    assert not torch.allclose(*(OnnxModel(folder / "original.onnx")(images) for folder in (first, second)))


@pytest.mark.parametrize("size", [None, (16, 16)])
def test_the_result_takes_and_gives_what_the_module_did(size, shapes, tmp_path):
    def build():
        return Then(networks.plain(3), lambda logits: {"logits": logits, "extra": 1})

    given = build().eval()
    own = OwnNetwork(copy.deepcopy(given), "given", 3, (0.5,) * 3, (0.25,) * 3).eval()
    if size:
        own = LowerResolution().apply(own, [Cut(LowerResolution.name, "input", size, calls={})], context=None)
    images = shapes.test.images[:4] / 255
    expected = own(images)
    result = in_place_of(given, own)
    save_checkpoint(result, tmp_path / "saved", shapes)
    for model in (result, copy.deepcopy(result), load_checkpoint(tmp_path / "saved", factory=build).model.cpu()):
        assert type(model) is Then and model(images=images)["extra"] == 1
        torch.testing.assert_close(model((images - 0.5) / 0.25)["logits"], expected)


class Photos(Dataset):
    """As many users write it, with no transform."""

    def __init__(self, folder):
        self.files = sorted(folder.rglob("*.png"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        photo = Image.open(self.files[index]).resize((32, 24), Image.Resampling.BICUBIC)
        return transforms.functional.to_tensor(photo), int(self.files[index].parent.name)


def pixels_by_usage_lines(data, photo):
    shutil.copy(photo, "photo.jpg")
    names = {}
    exec(usage_lines(data.image_shape, data.framing).partition("model = ")[0], names)
    return torch.tensor(names["pixels"].copy())


@pytest.mark.parametrize(
    "steps",
    [
        [transforms.Resize((32, 32))],
        [transforms.Resize((48, 32), transforms.InterpolationMode.NEAREST)],
        [transforms.Resize(37), transforms.CenterCrop(32)],
        [transforms.Resize((36, 36), transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(32)],
        None,
    ],
)
def test_the_usage_lines_give_the_loaders_pixels(steps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, size in enumerate([(60, 60), (90, 50), (51, 77)] * 2):
        (tmp_path / "photos" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        patches = Image.fromarray(torch.randint(256, (6, 6, 3), dtype=torch.uint8).numpy())
        patches.resize(size).save(tmp_path / "photos" / str(number % 2) / f"{number}.png")
    if steps:
        dataset = datasets.ImageFolder("photos", transforms.Compose([*steps, transforms.ToTensor()]))
    else:
        dataset = Photos(tmp_path / "photos")
    data = from_loaders(DataLoader(dataset, 2))
    for index, photo in enumerate(Photos(tmp_path / "photos").files):
        assert torch.equal(pixels_by_usage_lines(data, photo), (255 * dataset[index][0]).round().byte())


def test_usage_lines_do_not_guess_how_tensors_were_resized(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = from_loaders(DataLoader(TensorDataset(torch.rand(8, 3, 16, 16), torch.arange(8) % 2), 4))
    Image.new("RGB", (16, 16), "red").save("fitting.png")
    Image.new("RGB", (30, 16)).save("wide.png")
    assert pixels_by_usage_lines(data, "fitting.png")[:, 0, 0].tolist() == [255, 0, 0]
    with pytest.raises(AssertionError, match="as your loader does"):
        pixels_by_usage_lines(data, "wide.png")
