"""What `grade` finds, what it writes, and what it leaves when it is interrupted."""

import io
import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from course_kit import grading
from course_kit.cli import main
from course_kit.grading import submissions
from course_kit.grading.submissions import find_submissions
from tests.course_kit.grading.handing_in import grades, hand_in, notebook_text, read_rows

OWN_CHECKS = ("--checks", "checks.py")
needs_posix = pytest.mark.skipif(os.name == "nt", reason="Windows lacks these signals, and restricts links")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("checks.py").write_text("def check_one(notebook):\n    assert notebook.x == 1\n")


@pytest.fixture
def graded(monkeypatch):
    """The cells that were sent to be graded. Starting a worker for each would only slow these tests down."""
    sent = []

    def answer(task):
        sent.extend(task.cells)
        return {"status": "graded", "verdicts": {"check_one": "correct"}, "notes": task.cells}

    monkeypatch.setattr(grading, "run_supervised", answer)
    return sent


def zipped(files, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def test_every_file_is_graded_or_has_a_row_that_says_why_not(graded, capsys):
    text = notebook_text("x = 1")
    old = {"nbformat": 3, "worksheets": [{"cells": [{"cell_type": "code", "input": ["x ", "= 1"]}]}]}
    notebooks = {
        **dict.fromkeys(("a.ipynb.json", "b.ipynb.txt", "C.IPYNB", ".hidden.ipynb", "007", "=SUM(1)"), text.encode()),
        "marked.ipynb": text.encode("utf-8-sig"),
        "notepad.ipynb": text.encode("utf-16"),
        "old.ipynb": json.dumps(old).encode(),
    }
    others = {
        "cut.ipynb": (text[:20].encode(), "cut short"),
        "empty.ipynb": (b"", "empty"),
        "page.ipynb": (b"<!DOCTYPE html>", "web page"),
        "data.json": (b'{"cells": 3}', "JSON file"),
        "export.py": (b"x = 1", "ask for the .ipynb"),
        "export.pdf": (b"%PDF-1.7", "ask for the .ipynb"),
        "work.tar.gz": (b"\x1f\x8b", "unpack it"),
        "cut.zip": (zipped({"a.ipynb": text})[:40], "cannot be read"),
        "empty.zip": (zipped({}), "empty"),
    }
    inner = {"../../up.ipynb": text, "ann.zip": zipped({"lab.ipynb": text}), "__MACOSX/._up.ipynb": "junk"}
    files = notebooks | {name: content for name, (content, _) in others.items()} | {"class.zip": zipped(inner)}
    for name, content in files.items():
        Path("in", name).write_bytes(content)
    rows = grades()
    for name, (_, reason) in others.items():
        row = rows.pop(name)
        assert row["status"] == "not a notebook" and reason in row["notes"]
    as_text = {f"'{name}" if name in ("007", "=SUM(1)") else name for name in notebooks}
    assert rows.keys() == as_text | {"class.zip/../../up.ipynb", "class.zip/ann.zip/lab.ipynb"}
    assert graded == ["x = 1"] * len(rows)
    assert "__MACOSX/._up.ipynb': skipped" in capsys.readouterr().out


def test_a_name_in_a_zip_file_from_macos_keeps_its_letters():
    Path("in/a.zip").write_bytes(zipped({"Zo__.ipynb": notebook_text()}).replace(b"Zo__", "Zoë".encode()))
    assert [submission.name for submission in find_submissions(Path("in"))] == ["a.zip/Zoë.ipynb"]


def test_zip_files_are_read_within_limits(monkeypatch):
    monkeypatch.setattr(submissions, "FILE_BYTES", 3000)
    monkeypatch.setattr(submissions, "ZIP_BYTES", 5000)
    monkeypatch.setattr(submissions, "ZIP_ENTRIES", 5)
    large, text = notebook_text("#" * 10**6), notebook_text("import mine")
    files = {
        "deep.zip": zipped({"2.zip": zipped({"3.zip": zipped({"4.zip": zipped({"a.ipynb": text})})})}),
        "large.zip": zipped({"1": large, "2": large, "3": large}),
        "many.zip": zipped(dict.fromkeys("abcdef", text)),
        "method.zip": zipped({"a.ipynb": text}, zipfile.ZIP_BZIP2),
        "whole.zip": zipped({"ann/a.ipynb": text, "ann/mine.py": "x = 1"}),
    }
    for name, content in files.items():
        Path("in", name).write_bytes(content)
    *refused, whole, _ = find_submissions(Path("in"))
    reasons = ["inside 3 others", "larger than", "larger than", "beyond", "more than 5", "unusual method"]
    assert all(reason in submission.problem for submission, reason in zip(refused, reasons, strict=True))
    assert (whole.cells, whole.modules) == (["import mine"], {"mine.py": "x = 1"})


@needs_posix
def test_linked_folders_are_followed_once(graded, tmp_path):
    hand_in("../elsewhere/a.ipynb", "a")
    hand_in("real/b.ipynb", "b")
    links = {"in/ann": "elsewhere", "in/bob": "elsewhere", "in/alias": "in/real", "in/up": ".", "in/gone": "nothing"}
    for link, target in (links | {"elsewhere/loop": "elsewhere", "in/self": "in/self"}).items():
        Path(link).symlink_to(tmp_path / target)
    os.mkfifo("in/pipe.ipynb")
    rows = grades()
    assert [name for name, row in rows.items() if row["status"] == "graded"] == ["ann/a.ipynb", "real/b.ipynb"]
    assert len(rows) == 9 and all(row["notes"] for row in rows.values())


def test_a_single_notebook_is_graded_and_the_results_are_not_taken_for_submissions(graded, monkeypatch):
    hand_in("a.ipynb", "a")
    hand_in("b.ipynb", "b")
    assert list(grades(folder="in/a.ipynb")) == ["a.ipynb"]
    monkeypatch.chdir("in")
    for cell in ("first", "second", "third"):
        Path("b.ipynb").write_text(notebook_text(cell))
        assert list(grades(folder=".")) == ["a.ipynb", "b.ipynb"]


def test_only_what_has_changed_is_graded_again_and_earlier_marks_are_kept(graded):
    def newly_graded(*options):
        graded.clear()
        grades(*OWN_CHECKS, *options)
        return graded

    hand_in("b.ipynb", "b")
    assert newly_graded() == ["b"]
    hand_in("a.ipynb", "a")
    assert newly_graded() == ["a"] and list(read_rows()) == ["a.ipynb", "b.ipynb"]
    assert newly_graded() == [] and not list(Path().glob("*earlier*"))
    hand_in("b.ipynb", "import mine")
    assert newly_graded() == ["import mine"] and read_rows("grades.earlier-1.csv")["b.ipynb"]["notes"] == "b"
    Path("in/mine.py").write_text("x = 1")
    assert newly_graded() == ["import mine"]
    Path("checks.py").write_text("def check_two(notebook): ...")
    assert newly_graded() == ["a", "import mine"]
    assert newly_graded("--seconds", "600") == ["a", "import mine"]
    Path("grades.csv").unlink()
    assert newly_graded("--seconds", "600") == ["a", "import mine"]


def test_marks_that_were_edited_or_are_for_another_job_stay(graded, monkeypatch, capsys):
    def is_refused(*arguments, cause):
        return main(["grade", *arguments]) == 1 and cause in capsys.readouterr().err

    hand_in("a.ipynb", "a")
    hand_in("../other/a.ipynb", "a")
    grades()
    written = Path("grades.csv").read_bytes()
    assert is_refused("other", cause="another folder") and is_refused("in", *OWN_CHECKS, cause="other checks")
    assert Path("grades.csv").read_bytes() == written

    def edit_meanwhile(task):
        Path("grades.csv").write_bytes(written + b"my own mark")
        return {"status": "graded", "verdicts": {}, "notes": []}

    hand_in("b.ipynb", "b")
    monkeypatch.setattr(grading, "run_supervised", edit_meanwhile)
    assert is_refused("in", cause="has been edited") and is_refused("in", cause="has been edited")
    assert Path("grades.csv").read_bytes() == written + b"my own mark"


def test_a_full_disk_is_not_held_against_a_notebook(graded, monkeypatch, capsys):
    hand_in("a.ipynb", "a")
    monkeypatch.setattr(grading.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert main(["grade", "in"]) == 1 and "is full" in capsys.readouterr().err
    assert not graded and not Path("grades.csv").exists()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@needs_posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_an_interruption_leaves_no_process_and_the_same_command_continues(name, tmp_path):
    started, runs, scratch = (tmp_path / name for name in ("started", "runs", "scratch"))
    scratch.mkdir()
    hand_in("a.ipynb", f"x = 1\nprint('a', file=open({str(runs)!r}, 'a'), flush=True)")
    hand_in(
        "b.ipynb",
        f"import os, subprocess\nx = 1\nis_first = not os.path.exists({str(started)!r})",
        "subprocess.Popen(['sh', '-c', 'sleep 600 & wait'], start_new_session=True)",
        # Python's threads and signal handlers all wait for this power.
        f"if is_first:\n    open({str(started)!r}, 'w').close()\n    10 ** 10 ** 9",
    )
    # A shell makes its background jobs ignore SIGINT, and nohup makes them ignore SIGHUP.
    program = (
        "import signal, sys; from course_kit.cli import main; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
        "signal.signal(signal.SIGINT, signal.default_int_handler); sys.exit(main())"
    )
    command = [sys.executable, "-c", program, "grade", "in", *OWN_CHECKS]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, start_new_session=True) as process:
        try:
            wait_until(lambda: started.exists() and len(psutil.Process(process.pid).children(recursive=True)) >= 4)
            descendants = psutil.Process(process.pid).children(recursive=True)
        finally:
            os.killpg(process.pid, getattr(signal, name))
    wait_until(lambda: not any(map(is_alive, descendants)))
    assert list(read_rows()) == ["a.ipynb"] and not list(scratch.iterdir())
    assert [row["correct"] for row in grades(*OWN_CHECKS).values()] == ["1", "1"]
    assert runs.read_text() == "a\n"
