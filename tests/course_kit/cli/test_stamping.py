import nbformat
import pytest

from course_kit.cli import main
from course_kit.cli.lessons import NOTEBOOKS, QUICKSTART, notebooks_in


@pytest.fixture
def lessons(tmp_path):
    assert main(["init", "--student", str(tmp_path)]) == 0
    return tmp_path


def texts(folder):
    cells = {path.relative_to(folder).as_posix(): nbformat.read(path, 4).cells for path in notebooks_in(folder)}
    return {name: "\n".join(cell.source for cell in cells[name]) for name in cells}


def test_a_students_copy_has_every_cell_and_no_output(lessons):
    assert texts(lessons) == texts(NOTEBOOKS) and "labs/a_channel_pruning.ipynb" in texts(lessons)
    for path in lessons.rglob("*.ipynb"):
        nbformat.validate(notebook := nbformat.read(path, 4))
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_a_new_stamp_replaces_the_old_one_in_every_lesson(lessons):
    assert main(["stamp", "file:///course", str(lessons)]) == 0
    plain = texts(lessons)
    assert main(["stamp", "https://github.com/first/course", str(lessons)]) == 0
    assert main(["stamp", "https://github.com/fork/my.course.git/", str(lessons), "--branch", "autumn"]) == 0
    for name, text in texts(lessons).items():
        installs_the_course = 'REPOSITORY = "https://github.com/fork/my.course.git@autumn"' in text
        assert installs_the_course == (name != QUICKSTART) and "first/course" not in text
        assert text.count("Open in Colab") == 1 and f"/github/fork/my.course/blob/autumn/notebooks/{name})" in text
    assert main(["stamp", "file:///course", str(lessons)]) == 0
    assert texts(lessons) == plain and not any("Open in Colab" in text for text in plain.values())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["owner/name"], "not a git address"),
        (['https://example.org/a"b'], "not a git address"),
        (["https://github.com/owner/name/tree/main"], "not a git address"),
        (["https://secret@example.org/course"], "every learner would see"),
        (["--branch", "a b", "https://example.org/course"], "branch or a tag"),
    ],
)
def test_a_bad_address_changes_nothing(lessons, capsys, options, cause):
    assert main(["stamp", *options, str(lessons)]) == 1
    assert cause in capsys.readouterr().err and texts(lessons) == texts(NOTEBOOKS)


def test_a_new_stamp_keeps_what_the_teacher_wrote_beside_the_badge(lessons):
    assert main(["stamp", "https://github.com/first/course", str(lessons)]) == 0
    path = lessons / "00_start_here.ipynb"
    path.write_text(path.read_text("utf-8").replace("here.ipynb)", "here.ipynb) Due on Monday.", 1), "utf-8")
    assert main(["stamp", "https://github.com/second/course", str(lessons)]) == 0
    assert "Due on Monday." in texts(lessons)[path.name] and "first/course" not in texts(lessons)[path.name]
