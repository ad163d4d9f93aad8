import json

import pytest

from course_utils import CourseError
from shrinker.core.targets import checked_targets
from shrinker.search.trials import Calibration, Trial, TrialStore

TARGETS = checked_targets(1, 2, None, None, 1, 1, 20)


@pytest.fixture
def store(tmp_path):
    """A saved store in which no field has its default."""
    store = TrialStore.open(tmp_path, ".onnx")
    store.add(Trial(number=0, bytes=100, precision="float"))
    store.add(
        Trial(
            number=1,
            bytes=10,
            precision="int8",
            formats={"head": "float"},
            steps=[{"technique": "int8", "detail": "crème <b>"}],
            is_plain=False,
            goal=TARGETS.key,
            network=1,
            examples_seen=64,
            training_seconds=[1.5, 2.5],
            seconds=0.25,
            depends_on_batch=True,
            measurements={"validation": {"losses": [0.1, 0.2]}},
        )
    )
    store.latencies["1 x 1, a machine"] = {0: 2.0, 1: 0.5}
    store.progress_for(TARGETS).rounds = 3
    store.scoring_sizes["validation"] = 90
    store.skipped["low rank"] = "There was no time for it."
    store.mark_used("int8")
    store.calibration = Calibration(minutes=20, windows=8, costs={"head": {"Q4_0": 0.01}})
    store.save()
    return store


def test_a_store_opens_as_it_was_saved(store):
    assert TrialStore.open(store.folder, ".onnx") == store


def test_progress_is_kept_apart_for_each_request(store):
    opened = TrialStore.open(store.folder, ".onnx")
    assert opened.progress_for(TARGETS).rounds == 3
    assert opened.progress_for(checked_targets(1, 2, None, None, 1, 1, 40)).rounds == 0


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"{}", b"\xff\xfe\xfd", b'{"format": "2"}', b'{"format": 1}'])
def test_a_file_that_is_no_store_is_refused(content, tmp_path):
    (tmp_path / "search.json").write_bytes(content)
    with pytest.raises(CourseError, match=r"search\.json is damaged\.\nDelete it"):
        TrialStore.open(tmp_path, ".onnx")


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: stored["trials"][1].pop("precision"),
        lambda stored: stored["trials"][1].update(bytes="many"),
        lambda stored: stored["trials"].pop(0),
        lambda stored: stored.update(latencies=[2.0]),
    ],
    ids=["a missing field", "a wrong type", "a missing trial", "a wrong structure"],
)
def test_a_store_with_damaged_content_is_refused(damage, store):
    path = store.folder / "search.json"
    stored = json.loads(path.read_bytes())
    damage(stored)
    path.write_text(json.dumps(stored))
    with pytest.raises(CourseError, match="is damaged"):
        TrialStore.open(store.folder, ".onnx")


def test_a_newer_format_is_not_called_damaged(tmp_path):
    (tmp_path / "search.json").write_text('{"format": 99, "trials": "elsewhere"}')
    with pytest.raises(CourseError, match=r"newer release\.\nChoose another"):
        TrialStore.open(tmp_path, ".onnx")


def test_a_missing_file_or_network_is_named(store):
    store.work_folder.mkdir()
    for path in (store.file(store.original), store.file(store.trials[1]), store.network_file(1)):
        with pytest.raises(CourseError, match=f"{path.name} is missing"):
            store.require_files()
        path.touch()
    store.require_files()


def test_a_new_trial_does_not_inherit_the_scores_of_an_interrupted_one(store):
    store.work_folder.mkdir()
    for name in ("1.validation0.logits", "2.validation0.logits", "2.onnx", "21.validation0.logits"):
        (store.work_folder / name).touch()
    store.add(Trial(number=2, precision="int8"))
    left = {path.name for path in store.work_folder.iterdir()}
    assert left == {"1.validation0.logits", "2.onnx", "21.validation0.logits"}
