import hashlib
import io
import subprocess
import tarfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from course_kit.browser import libraries
from course_utils import CourseError

SCRIPT = b"answer = 42"
LIBRARY = libraries.Library("tool", "1.0", {"dist/tool.js": hashlib.sha256(SCRIPT).hexdigest()})


@pytest.fixture
def published(tmp_path, monkeypatch, serving):
    (file := tmp_path / "cdn" / "tool@1.0" / "dist" / "tool.js").parent.mkdir(parents=True)
    file.write_bytes(SCRIPT)
    monkeypatch.setattr(libraries.shutil, "which", lambda _: None)
    monkeypatch.setattr(libraries, "SOURCES", {"npm": libraries.npm_downloader, "CDN": libraries.cdn_downloader})
    with serving(HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))) as address:
        monkeypatch.setattr(libraries, "CDN", f"{address}cdn")
        yield file


def test_a_library_is_fetched_once_and_again_if_it_is_damaged(published):
    (cached := libraries.fetched(LIBRARY) / "dist/tool.js").write_bytes(b"cut sh")
    assert libraries.fetched(LIBRARY) and cached.read_bytes() == SCRIPT
    published.unlink()
    assert libraries.fetched(LIBRARY) == cached.parents[1]


def test_a_changed_script_is_never_kept(published, tmp_path):
    published.write_bytes(b"answer = 43")
    with pytest.raises(CourseError, match=r"(?s)npm: it is not installed.*CDN: .*damaged.*prepare --offline"):
        libraries.fetched(LIBRARY)
    assert [path for path in (tmp_path / "home").rglob("*") if path.is_file()] == []


def test_a_missing_script_gets_a_cause_and_a_fix(published):
    published.unlink()
    with pytest.raises(CourseError, match="CDN: a file did not arrive") as raised:
        libraries.fetched(LIBRARY)
    assert len(str(raised.value).splitlines()) == 2


def test_npm_is_used_where_it_is_installed(published, monkeypatch):
    def pack(command, cwd, **_):
        with tarfile.open(cwd / "tool-1.0.tgz", "w:gz") as archive:
            (member := tarfile.TarInfo("package/dist/tool.js")).size = len(SCRIPT)
            archive.addfile(member, io.BytesIO(SCRIPT))
        return subprocess.CompletedProcess(command, int(command[-1] != "tool@1.0"))

    published.unlink()
    monkeypatch.setattr(libraries.shutil, "which", str)
    monkeypatch.setattr(subprocess, "run", pack)
    assert (libraries.fetched(LIBRARY) / "dist/tool.js").read_bytes() == SCRIPT


def test_a_prepared_folder_needs_no_source(published, tmp_path, monkeypatch):
    libraries.copy_into(tmp_path / "room" / "web", LIBRARY)
    published.unlink()
    monkeypatch.setenv("COURSE_PREPARED", str(tmp_path / "room"))
    monkeypatch.setenv("COURSE_HOME", str(tmp_path / "learner"))
    assert libraries.fetched(LIBRARY) == tmp_path / "room" / "web" / "tool"
