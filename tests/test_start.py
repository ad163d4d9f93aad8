import os
import venv
from contextlib import nullcontext

import pytest

import start

OBSTACLE = start.obstacle


@pytest.fixture
def commands(monkeypatch, tmp_path):
    """start.py in a folder of its own, where every command succeeds and is noted."""
    for name in ("requirements.txt", "pyproject.toml", "python"):
        (tmp_path / name).write_text(name)
    places = {"ROOT": tmp_path, "VENV": tmp_path, "PYTHON": tmp_path / "python", "STAMP": tmp_path / "stamp"}
    for name, value in (places | {"obstacle": lambda: None}).items():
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


@pytest.mark.parametrize(
    ("has_gpu", "present", "asks"), [(0, "", 1), (0, "2.0+cpu", 1), (0, "2.0+rocm", 0), (1, "", 0)]
)
def test_linux_without_a_gpu_asks_for_cpu_wheels_and_goes_on_if_they_fail(
    commands, monkeypatch, has_gpu, present, asks
):
    def succeeds(*command, **_):
        commands.append(command)
        return has_gpu if "nvidia-smi" in command else start.CPU_INDEX not in command

    (start.ROOT / "requirements.txt").write_text("-e .\ntorch==2.1\ntorchvision==0.2\ntorch-pruning==1\n")
    (start.VENV / "lib/python3/site-packages" / (present and f"torch-{present}.dist-info")).mkdir(parents=True)
    monkeypatch.setattr(start, "succeeds", succeeds)
    monkeypatch.setattr(start.platform, "system", lambda: "Linux")
    start.install()
    light = [command[-2:] for command in commands if start.CPU_INDEX in command]
    assert light == [("torch==2.1+cpu", "torchvision==0.2+cpu")] * asks
    assert commands[-1][-3:] == ("--no-cache-dir", "-r", "requirements.txt") and start.STAMP.exists()


@pytest.mark.parametrize(
    ("system", "machine", "release", "cause"),
    [
        ("Darwin", "arm64", "23.1.0", None),
        ("Darwin", "arm64", "22.6.0", "macOS before 14"),
        ("Darwin", "x86_64", "24.0.0", "Intel"),
        ("Windows", "win-amd64", "11", None),
        ("Windows", "win-arm64", "11", "ARM64"),
        ("Windows", "win32", "10", "32-bit"),
        ("Linux", "aarch64", "2.28", None),
        ("Linux", "x86_64", "2.17", "glibc 2.28"),
        ("Linux", "x86_64", "", "glibc 2.28"),
        ("Linux", "armv7l", "2.36", "armv7l"),
    ],
)
def test_a_machine_without_wheels_is_told_at_once(commands, monkeypatch, system, machine, release, cause):
    facts = {"system": system, "machine": machine, "release": release, "libc_ver": (release and "glibc", release)}
    for name, value in facts.items():
        monkeypatch.setattr(start.platform, name, lambda value=value: value)
    monkeypatch.setattr(start.sysconfig, "get_platform", lambda: machine)
    monkeypatch.setattr(start, "obstacle", OBSTACLE)
    with pytest.raises(SystemExit, match=f"(?s){cause}.*Colab") if cause else nullcontext():
        start.install()
    assert bool(commands) != bool(cause)


def test_the_environments_programs_come_first_on_the_path():
    assert start.environment()["PATH"].split(os.pathsep)[0] == str(start.PYTHON.parent)


@pytest.fixture
def own_environment(monkeypatch, tmp_path):
    """A .venv without pip, as uv makes them, with a file of the user's. Only pip itself is left out."""
    folder = tmp_path / ".venv"
    venv.create(folder, symlinks=os.name != "nt")
    (folder / "mine.py").write_text("mine")
    python = folder / start.PYTHON.relative_to(start.VENV)
    for name, value in {"VENV": folder, "PYTHON": python, "STAMP": folder / "stamp", "obstacle": lambda: None}.items():
        monkeypatch.setattr(start, name, value)
    succeeds = start.succeeds

    def without_pip(*command, **options):
        if "install" in command or "ensurepip" in command:
            return True
        return succeeds(*command, *["--without-pip"] * ("venv" in command), **options)

    monkeypatch.setattr(start, "succeeds", without_pip)
    return folder


def test_an_environment_without_pip_keeps_what_is_in_it(own_environment):
    start.install()
    assert (own_environment / "mine.py").read_text() == "mine" and start.STAMP.exists()


def test_an_environment_whose_python_is_gone_is_moved_aside(own_environment, capfd):
    start.PYTHON.unlink()
    start.install()
    assert own_environment.with_name(".venv.old1").joinpath("mine.py").exists() and start.PYTHON.exists()
    assert ".venv.old1" in capfd.readouterr().err
