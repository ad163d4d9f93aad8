"""IPython as a notebook meets it, except that it shows nothing, asks nothing and installs nothing."""

import re
import subprocess
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.text import SList
from traitlets.config import Config

_INSTALLERS = r"pip[\d.]*|pipx|uv|conda|mamba|micromamba|poetry|apt|apt-get|brew"
_INSTALLS = re.compile(rf"(\b|-m)({_INSTALLERS})\b.*\b(install|uninstall|add|remove|update|upgrade|sync)\b")
_IGNORED_MAGICS = re.compile(rf"{_INSTALLERS}|debug|pdb|edit|gui|tensorboard")


class GradingShell(InteractiveShell):
    """An IPython shell that skips installers, debuggers and windows."""

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        if _IGNORED_MAGICS.fullmatch(magic_name):
            return None
        return super().run_line_magic(magic_name, line, _stack_depth + 1)

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        if magic_name in ("bash", "sh", "script", "cmd") and _INSTALLS.search(cell):
            return None
        return super().run_cell_magic(magic_name, line, cell)

    def system(self, cmd: str) -> None:
        command = self.var_expand(cmd, depth=1)
        if not _INSTALLS.search(command):
            self.user_ns["_exit_code"] = subprocess.call(command, shell=True)

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        if _INSTALLS.search(self.var_expand(cmd, depth=depth + 1)):
            return SList()
        return super().getoutput(cmd, split, depth + 1)

    def enable_gui(self, gui: str | None = None) -> None:
        """Do nothing, because there is no event loop."""

    def enable_matplotlib(self, gui: str | None = None) -> tuple[None, str]:
        return None, "agg"

    def ask_exit(self) -> None:
        """Raise SystemExit. IPython's `exit()` and `quit()` call this."""
        raise SystemExit

    def showtraceback(self, *arguments: Any, **options: Any) -> None:
        """Show nothing. Nobody reads a traceback here, and that of an endless recursion takes long to format."""

    def _tee(self, channel: str) -> AbstractContextManager[None]:
        """Capture no output. IPython 9 would keep in memory all that a notebook prints."""
        return nullcontext()


def start_shell(code: str) -> GradingShell:
    """Return the shell for a notebook whose cells hold `code`. This changes the whole process."""
    config = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"cache_size": 0, "display_page": True}})
    shell: GradingShell = GradingShell.instance(config=config)
    sys.path.append("")  # last, so that a learner's file cannot hide a library
    sys.addaudithook(_refuse_installing)
    if re.search(r"matplotlib|pylab|PIL|torchvision", code):
        _keep_windows_closed()
    return shell


def _refuse_installing(event: str, arguments: tuple[Any, ...]) -> None:
    """Raise if a new process would run an installer. This is an audit hook."""
    if event in ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.system"):
        command = arguments[0 if event == "os.system" else 1]
        line = " ".join(map(str, command)) if isinstance(command, list | tuple) else str(command)
        if _INSTALLS.search(line):
            raise PermissionError("grading installs and removes no packages")


def _keep_windows_closed() -> None:
    """Disable the calls by which Matplotlib and Pillow open windows."""
    import matplotlib
    from PIL import ImageShow

    vars(matplotlib)["use"] = lambda *_, **__: None
    vars(ImageShow)["show"] = lambda *_, **__: None
