import shutil

import pytest
import torch
from PIL import Image

from course_utils import Recipe, train
from course_utils.data import load_data
from shrinker.layers.own import OwnNetwork
from tests import networks
from tests.fakes import use_fake_runtime

CLASSES = ["$dark$ & <b>", "crème", "light"]


@pytest.fixture(scope="module")
def place(tmp_path_factory, tracing_once):
    """Three classes that differ in brightness, and a network that knows them."""
    folder = tmp_path_factory.mktemp("shrink")
    torch.manual_seed(0)
    for label, name in enumerate(CLASSES):
        for split, count in {"train": 20, "val": 30, "test": 10}.items():
            (folder / "photos" / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = torch.randint(60, (32, 32, 3), dtype=torch.uint8) + 90 * label
                Image.fromarray(pixels.numpy()).save(folder / "photos" / split / name / f"{index}.png")
    (folder / "loose").mkdir()
    for number, file in enumerate((folder / "photos").rglob("*.png")):
        shutil.copy(file, folder / "loose" / f"{number}.PNG")
    (folder / "loose" / ".DS_Store").touch()
    model = OwnNetwork(networks.plain(3), "plain", 3, (0.5,) * 3, (0.5,) * 3)
    recipe = Recipe(epochs=15, learning_rate=3e-3, adamw=True, batch_size=20, shift=0, check_every=99)
    torch.save(train(model, load_data(folder / "photos"), recipe).model.network.state_dict(), folder / "weights.pth")
    with pytest.MonkeyPatch.context() as patch:
        use_fake_runtime(patch)
        yield folder
