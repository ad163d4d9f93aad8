"""The installed packages and the hardware, for reports and for advice on what to install."""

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
    """Return the version of `package`, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def requirements() -> list[Requirement]:
    """Return the requirements in pyproject.toml, extras included. There are none if the project is not installed."""
    if not installed_version(PROJECT):
        return []
    return [Requirement(line) for line in metadata.requires(PROJECT) or []]


def pip_command(package: str) -> str:
    """Return the command that installs `package` within the project's version bounds.

    It names the running Python, because the user may not have activated its environment.
    """
    wanted = package
    for requirement in requirements():
        if requirement.name == package:
            wanted = str(requirement).partition(";")[0]  # without the marker that names its extra
            break
    return f'{quoted(sys.executable)} -m pip install "{wanted}"'


def quoted(path: str | os.PathLike[str]) -> str:
    """Return `path` quoted for this system's shell, for a command that the user will paste."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(os.fspath(path))


def versions() -> dict[str, str | None]:
    """Return the versions of Python and of the packages that can change a result."""
    packages = {package: installed_version(package) for package in _RECORDED}
    return {"python": platform.python_version(), **packages}


def processor() -> str:
    """Return the CPU's model name on Linux, and its architecture elsewhere."""
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (match := re.search(r"model name\s*: (.*)", cpuinfo.read_text("utf-8"))):
        return match[1]
    return platform.machine()


def hardware() -> str:
    """Return one line that describes the CPU, and the CUDA GPU if one is in use."""
    # Imported here, so that `doctor` loads without PyTorch.
    import torch

    from shrinker.core.devices import default_device, half_precision

    device = default_device()
    cpu = f"{processor()}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}; {cpu}"
    return f"{cpu} with bfloat16" if half_precision(device) else cpu
