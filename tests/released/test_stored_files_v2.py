"""What release 2 wrote opens whole. `make_v2.py` wrote these files, with that release's code."""

import csv
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from course_kit.cli import main
from course_utils import language, load_checkpoint, save_checkpoint
from tests.fakes import FakeRuntime, use_fake_runtime
from tests.helpers import same_weights
from tests.released.cases_v2 import DATA, FACTORY, IMAGES, STORED, run_images, shrink_images, shrink_text

pytestmark = pytest.mark.usefixtures("tracing_once")

EXPECTED = load_file(STORED / "expected.safetensors")


@pytest.fixture(autouse=True)
def fake_runtime(monkeypatch):
    use_fake_runtime(monkeypatch)


@pytest.fixture
def stored(tmp_path):
    def copied(name):
        """Returns the home, and the one folder in it."""
        home = shutil.copytree(STORED / name, tmp_path / name)
        (folder,) = (home / "runs").iterdir()
        return home, folder

    return copied


def contents(folder, pattern):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.mark.parametrize("name", sorted(path.stem for path in (STORED / "checkpoints").iterdir()))
def test_a_checkpoint_opens_and_can_be_saved_again(name, tmp_path):
    checkpoint = load_checkpoint(STORED / "checkpoints" / f"{name}.safetensors", factory=FACTORY)
    save_checkpoint(checkpoint.model, tmp_path / "again", DATA)
    again = load_checkpoint(tmp_path / "again", factory=FACTORY).model
    tolerance = (0.05 if "int8" in name else 1e-3) * EXPECTED[name].abs().max()
    with torch.no_grad():
        torch.testing.assert_close(again.cpu()(IMAGES), EXPECTED[name], rtol=0, atol=tolerance)
    assert same_weights(again, checkpoint.model)
    assert (checkpoint.classes, checkpoint.record) == (DATA.classes, {"name": name})


def test_a_packed_language_model_opens():
    with torch.no_grad():
        logits = language.load_packed(STORED / "language.safetensors").cpu()(torch.arange(2).view(1, 2))
    torch.testing.assert_close(logits, EXPECTED["language"], rtol=0, atol=1e-3)


def test_a_finished_run_is_found_and_nothing_is_made_again(stored, capsys):
    home, folder = stored("run_finished")
    before = contents(folder, "*.safetensors")
    assert run_images(home).folder == folder and contents(folder, "*.safetensors") == before
    assert "starting" not in capsys.readouterr().out


def test_a_finished_image_search_gives_the_same_result_without_searching(stored, monkeypatch):
    home, folder = stored("images_finished")
    before = read_json(folder / "report.json")
    files = contents(folder, "model.onnx")
    monkeypatch.setattr(FakeRuntime, "build", lambda *_: pytest.fail("a file was built"))
    result = shrink_images(home)
    assert result.folder == folder and result.met and contents(folder, "model.onnx") == files
    assert before.keys() <= result.report.keys() and before["chosen"].keys() <= result.report["chosen"].keys()
    assert result.report["chosen"]["number"] == before["chosen"]["number"] > 1
    assert result.report["checkpoint"] == "model.safetensors"
    assert read_json(folder / "earlier" / "report.json") == before


def test_a_stored_checkpoint_that_the_user_trained_further_stays(stored):
    home, folder = stored("images_finished")
    checkpoint = load_checkpoint(folder / "model.safetensors", factory=FACTORY)
    checkpoint.model.network[-1].bias.data += 1
    save_checkpoint(checkpoint.model, folder / "model.safetensors", DATA, record=checkpoint.record)
    trained = (folder / "model.safetensors").read_bytes()
    assert shrink_images(home).report["checkpoint"] == "model-2.safetensors"
    assert (folder / "model.safetensors").read_bytes() == trained


def test_an_interrupted_image_search_goes_on(stored):
    home, folder = stored("images_interrupted")
    before = contents(folder / "candidates", "*.onnx")
    result = shrink_images(home)
    assert result.folder == folder and result.met and len(before) == 1
    assert before.items() < contents(folder / "candidates", "*.onnx").items()


@pytest.mark.parametrize(("name", "command"), [("images_finished", shrink_images), ("run_finished", run_images)])
def test_a_stored_folder_is_not_reused_after_the_models_code_has_changed(name, command, stored, tmp_path):
    home, folder = stored(name)
    before = contents(folder, "*.*")
    (tmp_path / "nets.py").write_text((STORED / "nets.py").read_text().replace("nn.ReLU()", "nn.LeakyReLU(0.1)"))
    assert command(home, f"{tmp_path / 'nets.py'}:small").folder != folder
    assert contents(folder, "*.*") == before


def test_a_full_disk_that_was_stored_as_the_models_fault_is_forgotten(stored):
    home, folder = stored("images_finished")
    search = read_json(folder / "search.json")
    del search["candidates"][1:]
    search["used"] = []
    search["skipped"]["int8"] = "ONNX Runtime cannot quantize this graph (OSError: [Errno 28] No space left on device)."
    (folder / "search.json").write_text(json.dumps(search))
    report = shrink_images(home).report
    assert "int8" not in report["skipped"] and report["candidates"][0]["steps"][0]["technique"] == "int8"


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_search_whose_best_trial_came_from_fastnas_goes_on_and_reports_it(is_finished, stored):
    """Release 2 stored such a trial without any training, and with a step that no pass makes now."""
    home, folder = stored("images_finished")
    search = read_json(folder / "search.json")
    step = {"technique": "FastNAS", "detail": "the first choice of channels", "lesson": "02_fastnas_pruning"}
    best = search["candidates"][2]
    best |= {"steps": [step, best["steps"][-1]], "images_seen": 0, "since_cut": []}
    search["used"].append("FastNAS")
    del search["skipped"]["FastNAS"]
    for effort in search["efforts"].values():
        effort |= {"rounds": 1, "is_finished": is_finished}
    (folder / "search.json").write_text(json.dumps(search))
    result = shrink_images(home)
    assert result.folder == folder and result.met and result.report["chosen"]["steps"][0] == step
    assert "02_fastnas_pruning" in (folder / "report.html").read_text(encoding="utf-8")
    (progress,) = read_json(folder / "search.json")["progress"].values()
    assert progress["is_finished"] and progress["rounds"] == (1 if is_finished else 2)


@pytest.mark.parametrize("name", ["text_finished", "text_interrupted"])
def test_a_language_models_search_keeps_its_candidates(name, stored):
    home, folder = stored(name)
    before = read_json(folder / "search.json")["candidates"]
    checkpoint = contents(folder, "checkpoint/*")
    result = shrink_text(home)
    after = read_json(folder / "search.json")["trials"]
    assert result.folder == folder and result.met and (folder / "model.gguf").stat().st_size <= 33_000
    assert [trial["formats"] for trial in after[: len(before)]] == [trial["formats"] for trial in before]
    assert (len(after) == len(before)) == (name == "text_finished")
    assert checkpoint.items() <= contents(folder, "checkpoint/*").items()


@pytest.mark.slow
def test_handed_in_notebooks_get_the_marks_that_they_got(tmp_path):
    def marks(path):
        rows = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
        return {row["notebook"]: {key: row[key] for key in row if key not in ("seconds", "notes")} for row in rows}

    assert main(["grade", str(STORED / "handed_in"), "--out", str(tmp_path / "grades.csv")]) == 0
    then = marks(STORED / "grades.csv")
    now = marks(tmp_path / "grades.csv")
    assert then.keys() == now.keys() and all(then[name].items() <= now[name].items() for name in then)
    assert float(now["a_channel_pruning.ipynb"]["points"]) == 70
