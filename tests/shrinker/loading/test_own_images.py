import os
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from course_utils import CourseError, start_lesson
from course_utils.data import Split, from_loaders, load_data
from shrinker.loading.images import folder_layout, image_files, own_images, splitting
from shrinker.loading.images.image_files import read_pixels


def fill(folder, classes=("cat", "dog"), count=10, size=(24, 20), start=0):
    """Red tells the class, and green the image."""
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for index in range(start, start + count):
            Image.new("RGB", size, (100 * label, index, 0)).save(folder / name / f"{index}.png")
    return folder


def numbers(split):
    return set(split.images[:, 1, 0, 0].tolist())


def exif_turned():
    """Stored with its top on the left, which orientation 6 undoes."""
    image = Image.new("RGB", (16, 16), "blue")
    image.paste("red", (0, 0, 8, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    return image, {"exif": exif}


@pytest.mark.parametrize(
    ("name", "make", "top_right"),
    [
        ("grey.PNG", lambda: (Image.new("L", (40, 30), 90), {}), (90, 90, 90)),
        ("bits.bmp", lambda: (Image.new("1", (9, 30), 1), {}), (255, 255, 255)),
        ("palette.gif", lambda: (Image.new("RGB", (20, 20), (0, 102, 204)).convert("P"), {}), (0, 102, 204)),
        ("hole.png", lambda: (Image.new("P", (20, 20), 0), {"transparency": 0}), (255, 255, 255)),
        ("alpha.png", lambda: (Image.new("RGBA", (20, 20), (255, 0, 0, 128)), {}), (255, 127, 127)),
        ("grey alpha.png", lambda: (Image.new("LA", (20, 20), (0, 0)), {}), (255, 255, 255)),
        ("print.JPEG", lambda: (Image.new("CMYK", (200, 300), (255, 0, 0, 0)), {}), (0, 255, 255)),
        ("deep.png", lambda: (Image.fromarray(np.full((20, 20), 257 * 70, np.uint16)), {}), (70, 70, 70)),
        ("deep.tif", lambda: (Image.fromarray(np.full((20, 20), 257 * 70, ">u2")), {}), (70, 70, 70)),
        ("float.tiff", lambda: (Image.new("F", (20, 20), 0.2), {}), (51, 51, 51)),
        ("web.webp", lambda: (Image.new("RGB", (20, 20), (9, 8, 7)), {"lossless": True}), (9, 8, 7)),
        ("phone.jpg", exif_turned, (255, 0, 0)),
    ],
)
def test_every_kind_of_image_gives_the_colour_that_a_viewer_shows(tmp_path, name, make, top_right):
    image, options = make()
    image.save(tmp_path / name, **options)
    pixels = read_pixels(tmp_path / name, 16)
    assert pixels.shape == (3, 16, 16) and pixels[:, 0, -1].tolist() == pytest.approx(top_right, abs=3)


def test_a_plain_folder_is_split_by_content_with_every_class_everywhere(tmp_path):
    data = load_data(fill(tmp_path / "my pets", count=20))
    assert (data.name, data.classes, data.image_shape) == ("my pets", ("cat", "dog"), (3, 20, 20))
    assert [len(split) for split in (data.train, data.validation, data.test)] == [32, 4, 4]
    for split in (data.train, data.validation, data.test):
        assert torch.equal(split.images[:, 0, 0, 0], 100 * split.labels) and split.labels[:2].tolist() == [0, 1]
    for path in list(tmp_path.rglob("*.png")):
        path.rename(path.with_name(f"{99 - int(path.stem)} é.PNG"))
    assert torch.equal(load_data(tmp_path / "my pets").test.images, data.test.images)


def test_copies_of_an_image_never_straddle_two_splits(tmp_path):
    folder = fill(tmp_path / "pets", count=4)
    for path in list(folder.rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    data = load_data(folder)
    cats = []
    for split in (data.train, data.validation, data.test):
        cats += numbers(Split(split.images[split.labels == 0], None))
    assert sorted(cats) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("folders", "sources"),
    [
        (("Train", "valid", "test"), (0, 1, 2)),
        (("train", "val"), (0, 1, 1)),
        (("training", "test"), (0, 0, 1)),
        (("training_set", "test_set"), (0, 0, 1)),
        (("train/train", "test/test"), (0, 0, 1)),
        (("seg_train/seg_train", "ValData", "testset2"), (0, 1, 2)),
        (("treino", "teste"), (0, 0, 1)),
        (("Entrenamiento", "validación", "prueba"), (0, 1, 2)),
        ((unicodedata.normalize("NFD", "entraînement"), "test"), (0, 0, 1)),
        (("Trainingsdaten", "Validierung"), (0, 1, 1)),
        (("训练集", "验证集", "测试集"), (0, 1, 2)),
        (("Обучающая выборка", "тест"), (0, 0, 1)),
        (("학습", unicodedata.normalize("NFD", "검증")), (0, 1, 1)),
        (("train", "dev", "test"), (0, 1, 2)),
    ],
)
def test_given_splits_are_kept_and_missing_ones_are_made(tmp_path, folders, sources):
    for place, name in enumerate(folders):
        fill(tmp_path / "pets" / "unzipped" / name, start=10 * place)
    data = load_data(tmp_path / "pets")
    splits = (data.train, data.validation, data.test)
    assert [{number // 10 for number in numbers(split)} for split in splits] == [{place} for place in sources]
    assert sum(map(len, splits)) == 20 * len(folders)


def test_litter_is_ignored_and_unreadable_files_are_listed(tmp_path, capsys):
    folder = fill(tmp_path / "vehicles", classes=("car", "train"))
    for litter in (".DS_Store", "car/._1.png", "car/Thumbs.db", "car/desktop.ini", "__MACOSX/car/._1.png", "notes.txt"):
        (folder / litter).parent.mkdir(parents=True, exist_ok=True)
        (folder / litter).write_text("litter")
    shutil.copytree(folder / "car", folder / ".ipynb_checkpoints")
    shutil.copytree(folder / "car", folder / "train" / ".ipynb_checkpoints")
    (folder / "car" / "page.jpg").write_text("<html>")
    (folder / "car" / "empty.png").touch()
    Image.effect_noise((64, 64), 50).save(folder / "car" / "cut.png")
    (folder / "car" / "cut.png").write_bytes((folder / "car" / "cut.png").read_bytes()[:500])
    data = load_data(folder)
    assert data.classes == ("car", "train") and len(data.train) + len(data.validation) + len(data.test) == 20
    (line,) = capsys.readouterr().err.splitlines()
    assert all(text in line for text in ("Skipped 3", "cut.png", "empty.png", "page.jpg"))


def test_many_files_of_another_kind_take_one_short_line(tmp_path, capsys):
    folder = fill(tmp_path / "pets")
    for number in range(90):
        (folder / "cat" / f"{number}.xml").write_text("<annotation/>")
    (folder / "dog" / "cut.jpg").touch()
    load_data(folder)
    (line,) = capsys.readouterr().err.splitlines()
    assert "90 like" in line and "cut.jpg" in line and len(line) < 250


@pytest.mark.parametrize("name", ["IMG_{}.HEIC", "IMG_{}.jpg"])
def test_a_phone_s_photos_are_not_passed_over(tmp_path, name):
    folder = fill(tmp_path / "pets")
    for number in range(3):
        (folder / "cat" / f"{number}.CR2").write_bytes(b"the raw twin of a picture that can be read")
    for number in range(15):
        (folder / "cat" / name.format(number)).write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
        if number == 0:
            assert len(load_data(folder).train) == 16
    with pytest.raises(CourseError, match=r"(?s)15 of the 35 pictures .* HEIC.*as JPEG"):
        load_data(folder)


def fill_deep(folder, kind, suffix, values):
    for name in ("cat", "dog"):
        (folder / name).mkdir(parents=True)
        for index, value in enumerate(values):
            Image.fromarray(np.full((16, 16), value, kind)).save(folder / name / f"{index}{suffix}")
    return folder


@pytest.mark.parametrize(
    ("kind", "suffix", "white", "says_so"),
    [
        (np.uint16, ".png", 4095, True),
        (np.uint16, ".tif", 65535, False),
        ("f4", ".tif", 255, True),
        ("f4", ".tif", 1, False),
    ],
)
def test_deep_images_all_get_the_least_range_that_holds_them_all(tmp_path, capsys, kind, suffix, white, says_so):
    data = load_data(fill_deep(tmp_path / "scans", kind, suffix, [white * fraction for fraction in (0, 0.2, 0.8)]))
    assert numbers(data.train) | numbers(data.validation) | numbers(data.test) == {0, 51, 204}
    assert (f"to {white:,} (white)" in capsys.readouterr().err) == says_so


def test_a_range_that_is_unclear_is_named(tmp_path, capsys):
    with pytest.raises(CourseError, match="from -1000 to -1000"):
        load_data(fill_deep(tmp_path / "scans", "f4", ".tif", [-1000, 0, 300]))
    load_data(fill_deep(tmp_path / "dark", np.uint8, ".png", [0, 7, 15]))
    assert "reach only 15 of 255" in capsys.readouterr().err


def test_copies_in_two_splits_or_classes_are_counted(tmp_path, capsys):
    fill(tmp_path / "train")
    fill(tmp_path / "test", start=7)
    shutil.copy(tmp_path / "train" / "cat" / "0.png", tmp_path / "train" / "dog" / "cat.png")
    load_data(tmp_path)
    said = capsys.readouterr().err
    assert "two splits: 6. They inflate" in said and "two classes: 1." in said


def test_loose_images_and_splits_inside_the_classes_are_mentioned(tmp_path, capsys):
    for name in ("cat", "dog"):
        fill(tmp_path / name, classes=("train", "test"), start=50 * (name == "dog"))
    Image.new("RGB", (16, 16)).save(tmp_path / "stray.JPG")
    assert load_data(tmp_path).classes == ("cat", "dog")
    pooled, loose = capsys.readouterr().err.splitlines()
    assert "test, train in each class are pooled" in pooled and "left out: 1, such as stray.JPG" in loose


def test_folders_that_hold_the_same_folders_are_classes_only_on_the_user_s_word(tmp_path):
    fill(tmp_path / "monday")
    fill(tmp_path / "friday", start=10)
    with pytest.raises(CourseError, match=r"2 hold the same folders \(cat, dog\)"):
        load_data(tmp_path)
    assert load_data(tmp_path, classes=["monday", "friday"]).classes == ("monday", "friday")


@pytest.mark.parametrize("classes", [("freight_train", "toy_train"), ("beaker", "test_tube"), ("bus", "train")])
def test_a_class_may_sound_like_a_split(tmp_path, classes):
    assert load_data(fill(tmp_path, classes)).classes == classes


def test_a_class_with_folders_in_it_may_be_a_split_s_name_in_another_language(tmp_path):
    fill(tmp_path / "teste", ["2024"])
    fill(tmp_path / "mani", ["2025"], start=20)
    assert load_data(tmp_path).classes == ("mani", "teste")


def test_loose_images_in_splits_are_not_two_classes(tmp_path):
    fill(tmp_path, classes=("train", "test"))
    with pytest.raises(CourseError, match="lie loose in test, train"):
        load_data(tmp_path)
    assert not folder_layout.has_classes(tmp_path)
    (tmp_path / "Labels.CSV").write_text("id,breed")
    for read in (load_data, folder_layout.has_classes):
        with pytest.raises(CourseError, match=r"seem to be in Labels\.CSV"):
            read(tmp_path)


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_an_archive_of_photos_is_to_be_unpacked(tmp_path, form):
    with pytest.raises(CourseError, match="Unpack it"):
        load_data(shutil.make_archive(tmp_path / "packed", form, fill(tmp_path / "pets")))


@pytest.mark.skipif(os.name == "nt", reason="needs links")
def test_nested_folders_count_and_a_link_back_up_does_not_loop(tmp_path):
    folder = fill(tmp_path / "pets")
    fill(folder / "cat", classes=["2024"], start=50)
    (folder / "cat" / "2024" / "up").symlink_to(folder / "cat")
    assert len(load_data(folder).train) == 16 + 8


def test_accents_match_however_they_are_stored_and_the_order_can_be_given(tmp_path):
    fill(tmp_path / "food" / "train", classes=("crème brûlée", "pie"))
    fill(tmp_path / "food" / "test", classes=(unicodedata.normalize("NFD", "crème brûlée"), "pie"))
    data = load_data(tmp_path / "food", classes=["pie", "crème brûlée"], image_size=32)
    assert data.classes == ("pie", "crème brûlée") and data.image_shape == (3, 32, 32)
    assert torch.equal(data.test.images[:, 0, 0, 0] == 100, data.test.labels == 0)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({".": {"classes": ["cat"]}}, "only one class, 'cat'"),
        ({".": {"count": 2}}, "'cat' has only 2 different images in train, and needs at least 3"),
        ({"train": {}, "val": {"classes": ["cat", "Dog"]}}, "validation lacks 'dog' and adds 'Dog'"),
        ({"train": {}, "test": {"count": 0}}, "'cat' has no readable images in test"),
        ({"val": {}, "test": {}}, "neither classes nor one set of splits: none of them is for training"),
        ({"treino": {}, "teste": {}, "prova": {}}, "prova, teste all mean test"),
        ({"treino": {}, "teste": {}, "a": {"classes": "x"}, "b": {"classes": "y"}}, "known by the name a"),
    ],
)
def test_a_folder_that_cannot_work_is_explained(tmp_path, layout, cause):
    for name, options in layout.items():
        fill(tmp_path / "pets" / name, **options)
    with pytest.raises(CourseError, match=cause):
        load_data(tmp_path / "pets")


def test_bad_options_are_explained(tmp_path):
    folder = fill(tmp_path / "shapes")
    assert load_data(folder).name == "own shapes"
    for options, cause in [({"image_size": 4000}, "16 to 512"), ({"classes": ["cat", "cat"]}, "each of those once")]:
        with pytest.raises(CourseError, match=cause):
            load_data(folder, **options)
    with pytest.raises(CourseError, match="are fixed"):
        load_data("shapes", image_size=64)
    with pytest.raises(CourseError, match="lesson 08"):
        start_lesson(data=folder)


@pytest.mark.parametrize(
    ("module", "limit", "cause"),
    [
        (folder_layout, "MAX_FILES", "more than 19 files"),
        (splitting, "MAX_BYTES", "--image-size"),
        (image_files, "MAX_PIXELS", "Shrink"),
    ],
)
def test_limits_are_refused_before_any_decoding(tmp_path, monkeypatch, module, limit, cause):
    monkeypatch.setattr(module, limit, 19)
    monkeypatch.delattr(own_images, "read_pixels")
    with pytest.raises(CourseError, match=cause):
        load_data(fill(tmp_path / "pets"))


def test_loaders_give_back_the_very_pixels_and_their_normalisation(shapes):
    def loader(split, shuffle):
        return DataLoader(TensorDataset((split.images / 255 - 0.5) / 0.25, split.labels), 16, shuffle)

    splits = (shapes.train, shapes.validation, shapes.test)
    data = from_loaders(*[loader(split, False) for split in splits], mean=[0.5] * 3, std=[0.25] * 3)
    again = from_loaders(*[loader(split, True) for split in splits], mean=[0.5] * 3, std=[0.25] * 3)
    assert torch.equal(data.train.images.unique(dim=0), shapes.train.images.unique(dim=0))
    assert torch.equal(data.train.images, again.train.images)
    assert data.normalization == ((0.5,) * 3, (0.25,) * 3) and data.classes == tuple("0123456789")
    with pytest.raises(CourseError, match="Pass the mean and std"):
        from_loaders(loader(shapes.train, False))


@pytest.mark.parametrize(
    ("loader", "cause"),
    [
        ([], "is empty"),
        ([{"image": torch.rand(2, 3, 16, 16)}], "pairs of tensors"),
        (
            [(torch.rand(2, 3, 16, 16), torch.tensor([0, 1])), (torch.rand(2, 3, 20, 20), torch.tensor([0, 1]))],
            "one size",
        ),
        ([(torch.rand(2, 3, 16, 16), torch.tensor([-1, 1]))], "labels run from -1"),
    ],
)
def test_loaders_that_cannot_work_are_explained(loader, cause):
    with pytest.raises(CourseError, match=cause):
        from_loaders(loader)
