import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import onnxruntime
import pytest
from filelock import FileLock

from course_kit.cli import main
from course_utils import load_checkpoint, save_checkpoint
from course_utils.compression import batchnorm
from course_utils.data import load_data
from course_utils.profiles import PROFILES
from course_utils.run import techniques
from course_utils.run.losses import heavy_loss
from tests.helpers import same_weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tracing_once")]

STAGES = ("baseline", "pruned", "fine_tuned", "distilled", "int8")
RUN = ["run", "--profile", "smoke", "--data", "shapes", "--seed", "3"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert main([*RUN, "--out", str(folder)]) == 0
    return folder


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(techniques, "train", lambda *_, **__: pytest.fail("training started"))


def test_the_report_describes_the_files(finished):
    report = json.loads((finished / "report.json").read_text())
    assert (report["format"], report["dataset"], report["profile"], report["seed"]) == (1, "shapes", "smoke", 3)
    assert report["versions"]["torchprofile"] == "0.0.4"
    baseline, pruned, fine_tuned, _, int8 = report["stages"]
    assert [stage["name"] for stage in report["stages"]] == ["baseline", "pruned", "fine_tuned", "distilled", "int8"]
    assert (baseline["parameters"], baseline["flops"]) == (269_722, 81_102_080)
    assert pruned["flops"] == fine_tuned["flops"] == int8["flops"] <= 0.74 * baseline["flops"]
    assert all(stage[key] > 0 for stage in report["stages"] for key in ("nonzero_weights", "latency_ms", "seconds"))
    assert (
        int8["bytes"] == (finished / "model.onnx").stat().st_size < 0.3 * fine_tuned["bytes"] < 0.3 * baseline["bytes"]
    )

    test = load_data("shapes", images=PROFILES["smoke"].images).test
    (logits,) = onnxruntime.InferenceSession(finished / "model.onnx").run(None, {"images": (test.images / 255).numpy()})
    assert 100 * (logits.argmax(1) == test.labels.numpy()).mean() == pytest.approx(int8["test_accuracy"])
    assert set(contents(finished)) == {
        *(f"{stage}.safetensors" for stage in STAGES),
        "pruned.modelopt.pth",
        "model.onnx",
        "report.json",
        "report.html",
        "baseline.onnx",
        "try.html",
        "run.json",
        "written.json",
    }


@pytest.mark.parametrize(("accuracy", "warnings"), [(88.0, 0), (87.99, 1)])
def test_a_loss_of_more_than_two_points_is_warned_of(accuracy, warnings):
    board = SimpleNamespace(scores=[SimpleNamespace(test_accuracy=value) for value in (90.0, 10.0, accuracy)])
    assert [("lost 2.01 points" in line, "shrink" in line) for line in heavy_loss(board)] == [(True, True)] * warnings


def test_the_report_names_the_model_and_its_normalisation(finished):
    report = json.loads((finished / "report.json").read_text())
    assert report["model"] == "resnet20" and "is normalised with" in report["normalization"]


def test_the_page_is_self_contained(finished):
    page = (finished / "report.html").read_text()
    assert 'src="data:image/png' in page and "<script" not in page and "://" not in page and 'href="try.html"' in page


@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
def test_after_ctrl_c_and_a_kill_the_same_command_reaches_the_same_result(finished, tmp_path):
    command = [*RUN, "--out", str(tmp_path / "run")]

    def stop_when(file, how):
        with subprocess.Popen(
            [sys.executable, "-m", "course_utils", *command],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
        ) as process:
            while process.poll() is None and not (tmp_path / "run" / file).exists():
                time.sleep(0.005)
            process.send_signal(how)
            return process.communicate()[1], process.returncode

    assert stop_when("baseline.state", signal.SIGINT) == (
        "\nInterrupted. The same command goes on from what was saved.\n",
        130,
    )
    assert stop_when("baseline.safetensors", signal.SIGKILL)[1] == -signal.SIGKILL
    assert main(command) == 0
    for stage in STAGES:
        resumed, unbroken = (load_checkpoint(at / f"{stage}.safetensors") for at in (tmp_path / "run", finished))
        assert same_weights(resumed.model, unbroken.model)
        assert resumed.record.get("history") == unbroken.record.get("history")


@pytest.mark.filterwarnings("ignore:modelopt data queue not filled")
def test_a_given_model_skips_the_baselines_training(tmp_path, monkeypatch):
    monkeypatch.setattr(batchnorm, "CALIBRATION_BATCHES", 2)  # the search would repeat all 50 for every subnet
    assert main([*RUN, "--model", "baseline", "--flops", "50%"]) == 0
    (folder,) = (tmp_path / "home" / "runs").iterdir()
    report = json.loads((folder / "report.json").read_text())
    assert same_weights(
        load_checkpoint(folder / "baseline.safetensors").model, load_checkpoint("baseline", "shapes").model
    )
    assert report["stages"][0]["images_seen"] == 0 and report["stages"][0]["test_accuracy"] > 80
    assert report["channel_divisor"] == 8 and report["stages"][2]["flops"] <= 81_102_080 / 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--flops", "0"], "not a FLOPs budget"),
        (["--flops", "lots"], "not a FLOPs budget"),
        (["--flops", "40e6", "--divisor", "16"], "out of reach"),
        (["--flops", "100%"], "nothing to prune"),
        (["--divisor", "0"], "divisor 0"),
        (["--profile", "fast"], "smoke, quick, tutorial, full"),
        (["--seed", "-1"], "seed -1"),
        (["--data", "nowhere"], "no file or folder"),
        (["--data", "cifar10"], "could not be downloaded"),
        (["--model", "nowhere"], "neither a checkpoint file"),
        (["--model", "file"], "damaged"),
        (["--model", "compact"], "in int8 already"),
        (["--model", "other.safetensors"], "trained on cifar10"),
        (["--out", "file/below"], "Cannot write to the folder"),
        (["--out", "."], "would overwrite its report.json"),
    ],
)
@pytest.mark.usefixtures("no_training")
def test_bad_input_is_refused_before_training(options, cause, shapes, small_resnet, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("file", "report.json"):
        (tmp_path / name).write_text("mine")
    save_checkpoint(small_resnet, "other.safetensors", replace(shapes, name="cifar10"))
    assert main([*RUN, "--out", "run", *options]) == 1
    message = capsys.readouterr().err
    assert cause in message and len(message.splitlines()) == 2
    assert not (tmp_path / "run" / "run.json").exists() and (tmp_path / "report.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--seed", "4"], "seed was 3 and is now 4"),
        (["--flops", "55e6"], "flops was"),
        (["--model", "baseline"], "model was"),
    ],
)
@pytest.mark.usefixtures("no_training")
def test_a_folder_from_other_settings_is_refused_and_kept(finished, options, cause, capsys):
    before = contents(finished)
    assert main([*RUN, "--out", str(finished), *options]) == 1
    assert cause in capsys.readouterr().err and contents(finished) == before


@pytest.mark.parametrize("file", ["run.json", "baseline.safetensors", "fine_tuned.safetensors"])
@pytest.mark.usefixtures("no_training")
def test_a_damaged_run_folder_is_named_and_kept(finished, tmp_path, file, capsys):
    folder = shutil.copytree(finished, tmp_path / "run")
    (folder / file).write_text("{")
    before = contents(folder)
    assert main([*RUN, "--out", str(folder)]) == 1
    assert f"{file} is damaged" in capsys.readouterr().err and contents(folder) == before


@pytest.mark.usefixtures("no_training")
def test_a_deleted_stage_does_not_leave_later_ones_stale(finished, tmp_path, capsys):
    folder = shutil.copytree(finished, tmp_path / "run")
    (folder / "baseline.safetensors").unlink()
    assert main([*RUN, "--out", str(folder)]) == 1
    assert "lacks baseline.safetensors" in capsys.readouterr().err


@pytest.mark.usefixtures("no_training")
def test_two_runs_cannot_share_a_folder(tmp_path, capsys):
    with FileLock(tmp_path / ".lock"):
        assert main([*RUN, "--out", str(tmp_path)]) == 1
    assert "Another run is using" in capsys.readouterr().err
