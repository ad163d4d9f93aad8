import pytest

from course_utils import CourseError, load_results
from studies.common import append_result


def test_rows_come_back_even_after_an_editor_has_touched_the_file(tmp_path):
    path = tmp_path / "study.jsonl"
    append_result(path, {"seed": 0})
    append_result(path, {"seed": 1})
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert load_results(path) == [{"format": 1, "seed": 0}, {"format": 1, "seed": 1}]


@pytest.mark.parametrize(("line", "cause"), [("{", "Line 1 .* not a result row"), ('{"format": 99}', "Upgrade")])
def test_an_unreadable_file_is_explained_and_not_appended_to(tmp_path, line, cause):
    path = tmp_path / "study.jsonl"
    path.write_text(line)
    with pytest.raises(CourseError, match=cause):
        append_result(path, {"seed": 0})
    assert path.read_text() == line


def test_the_shipped_quick_runs_meet_their_targets():
    rows = [row for row in load_results("profile_runs") if row["settings"]["profile"] == "quick"]
    assert rows
    for row in rows:
        assert sum(stage["images_seen"] for stage in row["stages"]) <= 260_000
        assert row["stages"][-1]["test_accuracy"] >= 86
