"""A list of steps other than `run`'s is kept, resumed and reported by the same engine."""

import json

import pytest

from course_utils import CourseError, OnnxModel, Recipe, load_checkpoint, measure, save_checkpoint
from course_utils.compression import low_rank
from course_utils.profiles import PROFILES
from course_utils.run.report import write_report
from course_utils.run.steps import Engine, Made, Step
from course_utils.run.techniques import distilled, quantized, unchanged
from tests.helpers import same_weights

RECIPE = Recipe(epochs=1, learning_rate=0.01, batch_size=50, mixed_precision=False)


def factored(job, ranks):
    return Made(low_rank.factor(job.model, ranks))


def interrupted(_job):
    raise KeyboardInterrupt


STEPS = [
    Step("original", unchanged),
    Step("factored", factored, {"ranks": {"layer3.0.conv2": (2, 2)}}),
    Step("taught", distilled, {"teacher": "original", "recipe": RECIPE}),
    Step("integers", quantized, {"recipe": PROFILES["smoke"].int8_tuning}),
]


@pytest.mark.usefixtures("tracing_once")
def test_another_list_resumes_and_gets_its_report(shapes, small_resnet, tmp_path, capsys):
    engine, unbroken = (Engine(tmp_path / name, shapes, PROFILES["smoke"], seed=1) for name in ("resumed", "unbroken"))
    with pytest.raises(KeyboardInterrupt):
        engine.run([*STEPS[:2], Step("taught", interrupted)], small_resnet)
    capsys.readouterr()
    stages = engine.run(STEPS, small_resnet)
    assert [line for line in capsys.readouterr().out.splitlines() if "starting" in line] == [
        "taught: starting",
        "integers: starting",
    ]
    assert same_weights(stages["integers"].model, unbroken.run(STEPS, small_resnet)["integers"].model)

    board = write_report(engine, stages, {"rank": 2}, ["a note"], model_name="it", normalization="").board
    report = json.loads((engine.folder / "report.json").read_bytes())
    assert [(stage["name"], stage["images_seen"]) for stage in report["stages"]] == [
        ("original", 0),
        ("factored", 0),
        ("taught", 100),
        ("integers", 32),
    ]
    assert (report["rank"], report["notes"]) == (2, ["a note"]) and board["integers"].flops < board["original"].flops
    assert measure.accuracy(OnnxModel(engine.folder / "model.onnx"), shapes.test) == board["integers"].test_accuracy


COPIES = [Step(name, unchanged) for name in ("first", "second", "third")]


@pytest.mark.parametrize("keeps_record", [False, True])
@pytest.mark.parametrize("has_hashes", [False, True], ids=["release 2", "today"])
def test_a_retrained_stage_is_not_mixed_with_later_ones(has_hashes, keeps_record, shapes, tmp_path):
    engine, model = Engine(tmp_path, shapes, PROFILES["smoke"], seed=1), load_checkpoint("baseline", "shapes").model
    stages = engine.run(COPIES, model)
    for name, stage in {} if has_hashes else stages.items():
        del stage.record["sha256"], stage.record["made_from"]
        save_checkpoint(stage.model, tmp_path / f"{name}.safetensors", shapes, record=stage.record)
    assert not any("notes" in stage.record for stage in engine.run(COPIES, model).values())

    mine = stages["second"].model
    mine.linear.weight.data.neg_()
    record = stages["second"].record if keeps_record else None
    save_checkpoint(mine, tmp_path / "second.safetensors", shapes, record=record)
    with pytest.raises(CourseError, match=r"third\.safetensors was made from another second\.safetensors"):
        engine.run(COPIES, model)

    (tmp_path / "third.safetensors").unlink()
    for _ in range(2):
        _, second, third = engine.run(COPIES, model).values()
        assert same_weights(third.model, mine) and "second.safetensors was changed" in second.record["notes"][0]
        assert second.record["validation_accuracy"] == measure.accuracy(mine, shapes.validation)
