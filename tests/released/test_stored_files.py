"""What a release wrote opens whole. `make_v1.py` wrote these files, with that release's code."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from course_utils import OnnxModel, language, load_checkpoint, load_results, save_checkpoint
from course_utils.comparisons import per_seed
from course_utils.compression import fastnas
from course_utils.run.steps import StepRunner
from tests.helpers import same_weights
from tests.released.cases import DATA, FACTORY, IMAGES, RECIPE, STORED, TOKENS, TRAININGS, losses, run, run_undercounted

pytestmark = pytest.mark.usefixtures("tracing_once")

EXPECTED = load_file(STORED / "expected.safetensors")
CHECKPOINTS = sorted(path.stem for path in (STORED / "checkpoints").glob("*.safetensors"))


def assert_logits(model, name, inputs=IMAGES):
    # Another processor can tip a tie where activations are rounded.
    share = 0.05 if "int8" in name or "low_bit" in name else 1e-3
    with torch.no_grad():
        torch.testing.assert_close(model.cpu()(inputs), EXPECTED[name], rtol=0, atol=share * EXPECTED[name].abs().max())


def stages(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_opens_and_can_be_saved_again(name, tmp_path):
    checkpoint = load_checkpoint(STORED / "checkpoints" / f"{name}.safetensors", factory=FACTORY)
    assert_logits(checkpoint.model, name)
    assert (checkpoint.dataset, checkpoint.classes, checkpoint.image_shape) == (DATA.name, DATA.classes, (3, 32, 32))
    assert (checkpoint.recipe, checkpoint.record) == (RECIPE, {"name": name})
    save_checkpoint(checkpoint.model, tmp_path / "again", DATA)
    again = load_checkpoint(tmp_path / "again", factory=FACTORY).model
    assert_logits(again, name)
    assert same_weights(again, checkpoint.model)


def test_a_packed_language_model_opens():
    assert_logits(language.load_packed(STORED / "language.safetensors"), "language", TOKENS)


@pytest.mark.parametrize("name", TRAININGS)
def test_an_interrupted_training_ends_where_it_would_have(name, tmp_path, monkeypatch):
    if torch.cuda.is_available():  # it draws other random numbers than the CPU on which the training began
        monkeypatch.setenv("COURSE_DEVICE", "cpu")
    state = shutil.copy(STORED / "states" / f"{name}.state", tmp_path)
    torch.testing.assert_close(losses(TRAININGS[name](state)), EXPECTED[f"losses of {name}"], rtol=1e-3, atol=0)


def test_a_finished_run_is_found_and_nothing_is_made_again(tmp_path, capsys):
    (folder,) = (shutil.copytree(STORED / "finished", tmp_path / "stored") / "runs").iterdir()
    before, report = stages(folder), json.loads((folder / "report.json").read_bytes())
    exported = OnnxModel(folder / "model.onnx")(IMAGES)
    assert run(tmp_path / "stored").folder == folder and stages(folder) == before
    assert "starting" not in capsys.readouterr().out

    again = json.loads((folder / "report.json").read_bytes())
    for version in (report, again):
        del version["hardware"], version["versions"]
        for stage in version["stages"]:
            del stage["latency_ms"], stage["bytes"]  # they follow the machine and the exporter's version
    assert {key: again[key] for key in report} == report
    torch.testing.assert_close(OnnxModel(folder / "model.onnx")(IMAGES), exported, atol=0.02, rtol=0)


def test_an_interrupted_run_goes_on_from_its_state_file(tmp_path, capsys):
    (folder,) = (shutil.copytree(STORED / "interrupted", tmp_path / "stored") / "runs").iterdir()
    before = stages(folder)
    assert run(tmp_path / "stored").folder == folder and before.items() < stages(folder).items()
    assert "distilled: resuming" in capsys.readouterr().out
    resumed, unbroken = (
        load_checkpoint(run / "distilled.safetensors", factory=FACTORY)
        for run in (folder, STORED / "finished" / "runs" / folder.name)
    )
    assert resumed.record["images_seen"] == unbroken.record["images_seen"]
    assert same_weights(resumed.model, unbroken.model)


def test_a_run_is_found_although_its_flops_are_now_counted_in_full(tmp_path):
    (folder,) = (shutil.copytree(STORED / "undercounted", tmp_path / "stored") / "runs").iterdir()
    with patch.object(StepRunner, "run", side_effect=KeyboardInterrupt) as started, pytest.raises(KeyboardInterrupt):
        run_undercounted(tmp_path / "stored")
    assert started.called and list(folder.parent.iterdir()) == [folder]


def test_model_optimizers_file_restores_the_subnet():
    fastnas.require_model_optimizer()
    import modelopt.torch.opt as mto

    (folder,) = (STORED / "finished" / "runs").iterdir()
    dense, pruned = (
        load_checkpoint(folder / f"{n}.safetensors", factory=FACTORY).model for n in ("baseline", "pruned")
    )
    assert same_weights(mto.restore(dense, folder / "pruned.modelopt.pth"), pruned)


def test_result_rows_open():
    lines = (STORED / "rows.jsonl").read_text().splitlines()
    rows = load_results(STORED / "rows.jsonl")
    assert rows == [json.loads(line) for line in lines] and len(rows) == 2
    assert per_seed(rows, **rows[0]["settings"]) == [rows[0]["test_accuracy"]]
