import errno
import functools
import tarfile
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from safetensors.torch import save_file
from torchvision.models import resnet18

from course_utils import CourseError
from course_utils.data import load_data
from course_utils.lesson import example_job as jobs


@pytest.fixture
def archive(tmp_path, monkeypatch, serving):
    """Where a server on loopback looks for the photos. The weights are a local file."""
    save_file(resnet18().state_dict(), tmp_path / "weights")
    monkeypatch.setattr(jobs, "hub_file", lambda *_: tmp_path / "weights")
    server = HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path))
    with serving(server) as address:
        monkeypatch.setattr(jobs, "FLOWERS", f"{address}photos.tgz")
        yield tmp_path / "photos.tgz"


def test_the_photos_are_downloaded_once(archive, tmp_path):
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(jobs.example_job(tmp_path, None, True, 25).folder, "flower_photos")
    first = jobs.example_job(tmp_path / "cache", None, False, 25)
    archive.unlink()
    assert jobs.example_job(tmp_path / "cache", None, False, 25).folder == first.folder
    assert (first.side, len(load_data(first.folder).classes)) == (128, 5)
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["flowers"]


@pytest.mark.parametrize(("content", "cause"), [(None, "did not arrive"), (b"an error page", "arrived damaged")])
def test_a_failed_download_gives_the_stand_in_and_says_why(archive, content, cause, tmp_path, capsys):
    if content:
        archive.write_bytes(content)
    job = jobs.example_job(tmp_path / "cache", None, False, 25)
    assert cause in capsys.readouterr().err and (job.side, job.folder.name) == (32, "25 drawn shapes")


def test_the_users_own_folder_is_used_and_must_exist(tmp_path, monkeypatch):
    monkeypatch.setenv("COURSE_PHOTOS", str(tmp_path))
    assert jobs.example_job(tmp_path / "cache", None, True, 25).folder == tmp_path
    with pytest.raises(CourseError, match="no folder at"):
        jobs.example_job(tmp_path / "cache", tmp_path / "typo", True, 25)


def test_a_full_disk_is_named_and_the_download_is_kept(archive, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    tarfile.open(archive, "w:gz").close()
    monkeypatch.setattr(tarfile.TarFile, "extractall", full_disk)
    with pytest.raises(CourseError, match="disk is full"):
        jobs.example_job(tmp_path / "cache", None, False, 25)
    assert (tmp_path / "cache" / archive.name).exists()
