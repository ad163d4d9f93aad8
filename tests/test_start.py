import pytest

import start


@pytest.fixture
def commands(monkeypatch, tmp_path):
    """start.py in a folder of its own, where every command succeeds and is noted."""
    for name in ("requirements.txt", "pyproject.toml", "python"):
        (tmp_path / name).write_text(name)
    for name, value in {"ROOT": tmp_path, "PYTHON": tmp_path / "python", "STAMP": tmp_path / "stamp"}.items():
        monkeypatch.setattr(start, name, value)
    noted = []
    monkeypatch.setattr(start, "succeeds", lambda *command, **_: noted.append(command) or True)
    return noted


def test_it_installs_once_and_again_when_the_requirements_change(commands):
    start.install()
    start.install()
    assert sum("install" in command for command in commands) == 1
    (start.ROOT / "requirements.txt").write_text("other")
    start.install()
    assert sum("install" in command for command in commands) == 2


@pytest.mark.usefixtures("commands")
def test_a_failed_installation_is_not_taken_for_done(monkeypatch):
    monkeypatch.setattr(start, "succeeds", lambda *command, **_: "install" not in command)
    with pytest.raises(SystemExit, match="pip could not install"):
        start.install()
    assert not start.STAMP.exists()


@pytest.mark.parametrize(("never_written", "option"), [(True, "--compile"), (False, "--no-compile")])
def test_pip_compiles_only_where_python_will_not(commands, monkeypatch, never_written, option):
    monkeypatch.setattr(start.sys, "dont_write_bytecode", never_written)
    start.install()
    assert option in commands[-1]
