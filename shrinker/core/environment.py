"""What a result was measured on."""

import os
import platform
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = "compression-course"
_RECORDED = (PROJECT, "torch", "torchvision", "nvidia-modelopt", "torchprofile", "onnxruntime", "numpy", "transformers")


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def requirements() -> list[Requirement]:
    """Those of pyproject.toml, extras included."""
    return [Requirement(line) for line in (installed_version(PROJECT) and metadata.requires(PROJECT)) or []]


def pip_command(package: str) -> str:
    """With the course's bounds on `package`. It names this very Python, whose environment nobody has activated."""
    wanted = next((str(each).partition(";")[0] for each in requirements() if each.name == package), package)
    return f'{quoted(sys.executable)} -m pip install "{wanted}"'


def quoted(path: str | os.PathLike[str]) -> str:
    """As one word of a command that the user will paste."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(os.fspath(path))


def versions() -> dict[str, str | None]:
    return {"python": platform.python_version(), **{package: installed_version(package) for package in _RECORDED}}


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text("utf-8"))
    return model[1] if model else platform.machine()


def hardware() -> str:
    import torch

    from shrinker.core.devices import default_device, half_precision

    device = default_device()
    cpu = f"{processor()}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}; {cpu}"
    return f"{cpu} with bfloat16" if half_precision(device) else cpu
