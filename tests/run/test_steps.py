"""A list of steps other than `run`'s is kept, resumed and reported by the same runner."""

import json

import pytest

from course_utils import CourseError, OnnxModel, Recipe, load_checkpoint, measure, save_checkpoint
from course_utils.compression import low_rank
from course_utils.profiles import PROFILES
from course_utils.run.report import write_report
from course_utils.run.steps import Step, StepResult, StepRunner
from course_utils.run.techniques import distill_from_stage, keep_unchanged, quantize_to_int8
from tests.helpers import same_weights

RECIPE = Recipe(epochs=1, learning_rate=0.01, batch_size=50, mixed_precision=False)


def factored(context, ranks):
    return StepResult(low_rank.factor(context.model, ranks))


def interrupted(_context):
    raise KeyboardInterrupt


STEPS = [
    Step("original", keep_unchanged),
    Step("factored", factored, {"ranks": {"layer3.0.conv2": (2, 2)}}),
    Step("taught", distill_from_stage, {"teacher": "original", "recipe": RECIPE}),
    Step("integers", quantize_to_int8, {"recipe": PROFILES["smoke"].int8_tuning}),
]


@pytest.mark.usefixtures("tracing_once")
def test_another_list_resumes_and_gets_its_report(shapes, small_resnet, tmp_path, capsys):
    runner, unbroken = (
        StepRunner(tmp_path / name, shapes, PROFILES["smoke"], seed=1) for name in ("resumed", "unbroken")
    )
    with pytest.raises(KeyboardInterrupt):
        runner.run([*STEPS[:2], Step("taught", interrupted)], small_resnet)
    capsys.readouterr()
    stages = runner.run(STEPS, small_resnet)
    assert [line for line in capsys.readouterr().out.splitlines() if "starting" in line] == [
        "taught: starting",
        "integers: starting",
    ]
    assert same_weights(stages["integers"].model, unbroken.run(STEPS, small_resnet)["integers"].model)

    board = write_report(runner, stages, {"rank": 2}, ["a note"], model_name="it", normalization="").board
    report = json.loads((runner.folder / "report.json").read_bytes())
    assert [(stage["name"], stage["images_seen"]) for stage in report["stages"]] == [
        ("original", 0),
        ("factored", 0),
        ("taught", 100),
        ("integers", 32),
    ]
    assert (report["rank"], report["notes"]) == (2, ["a note"]) and board["integers"].flops < board["original"].flops
    assert measure.accuracy(OnnxModel(runner.folder / "model.onnx"), shapes.test) == board["integers"].test_accuracy


COPIES = [Step(name, keep_unchanged) for name in ("first", "second", "third")]


@pytest.mark.parametrize("keeps_record", [False, True])
@pytest.mark.parametrize("has_hashes", [False, True], ids=["release 2", "today"])
def test_a_retrained_stage_is_not_mixed_with_later_ones(has_hashes, keeps_record, shapes, tmp_path):
    runner, model = StepRunner(tmp_path, shapes, PROFILES["smoke"], seed=1), load_checkpoint("baseline", "shapes").model
    stages = runner.run(COPIES, model)
    for name, stage in {} if has_hashes else stages.items():
        del stage.record["sha256"], stage.record["made_from"]
        save_checkpoint(stage.model, tmp_path / f"{name}.safetensors", shapes, record=stage.record)
    assert not any("notes" in stage.record for stage in runner.run(COPIES, model).values())

    mine = stages["second"].model
    mine.linear.weight.data.neg_()
    record = stages["second"].record if keeps_record else None
    save_checkpoint(mine, tmp_path / "second.safetensors", shapes, record=record)
    with pytest.raises(CourseError, match=r"third\.safetensors was made from another second\.safetensors"):
        runner.run(COPIES, model)

    (tmp_path / "third.safetensors").unlink()
    for _ in range(2):
        _, second, third = runner.run(COPIES, model).values()
        assert same_weights(third.model, mine) and "second.safetensors was changed" in second.record["notes"][0]
        assert second.record["validation_accuracy"] == measure.accuracy(mine, shapes.validation)
