"""Writing the course's git address into the lessons, so that each can install the course by itself."""

import re
from pathlib import Path
from urllib.parse import quote, urlsplit

from course_kit.cli.lessons import NOTEBOOKS, QUICKSTART, notebooks_in, read_notebook, write_notebook
from course_utils._system.settings import IN_CHECKOUT
from shrinker.core import CourseError

_COLAB = "https://colab.research.google.com"
_BADGE = re.compile(r"\[!\[Open in Colab\]\(\S*?\)\]\(\S*?\) *\n*")
_SETTING = re.compile(r'^REPOSITORY = ".*?"', re.MULTILINE)


def stamp(address: str, folder: Path | None, branch: str | None) -> None:
    """Replaces any earlier stamp. Only an address on GitHub gets badges, because Colab opens no other."""
    address = _checked(address, branch)
    if folder is None and not IN_CHECKOUT:
        raise CourseError("The installed lessons cannot be changed.\nRun `init FOLDER`, then name that folder here.")
    folder = folder or NOTEBOOKS
    notebooks = {path: read_notebook(path) for path in notebooks_in(folder)}
    lessons = {
        path: notebook
        for path, notebook in notebooks.items()
        if path.name == QUICKSTART or any(_SETTING.search(cell["source"]) for cell in notebook["cells"])
    }
    if not lessons:
        raise CourseError(f"{folder} holds no lesson.\nName the folder that has the notebooks.")
    source = f"{address}@{branch}" if branch else address
    on_github = re.fullmatch(r"https://(?:www\.)?github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?", address)
    for path, notebook in lessons.items():
        for cell in notebook["cells"]:
            cell["source"] = _SETTING.sub(f'REPOSITORY = "{source}"', cell["source"])
        if (first := notebook["cells"][0])["cell_type"] == "markdown":
            title, _, rest = _BADGE.sub("", first["source"]).partition("\n\n")
            place = quote(path.relative_to(folder).as_posix())
            link = on_github and f"{_COLAB}/github/{on_github[1]}/blob/{branch or 'HEAD'}/notebooks/{place}"
            badge = f"[![Open in Colab]({_COLAB}/assets/colab-badge.svg)]({link})" if link else ""
            first["source"] = "\n\n".join(filter(None, (title, badge, rest)))
        write_notebook(path, notebook)
    badges = "with Colab badges" if on_github else "without badges, since Colab opens notebooks only from GitHub"
    print(f"Stamped {len(lessons)} notebooks in {folder}, {badges}.")


def _checked(address: str, branch: str | None) -> str:
    address = re.sub(r"^git@([\w.-]+):", r"ssh://git@\1/", address.strip().removeprefix("git+")).rstrip("/")
    if not re.fullmatch(r"(https?|ssh|file)://[\w.~%+@:/-]+", address) or re.search("/(tree|blob)/", address):
        raise CourseError(
            f"{address!r} is not a git address.\nGive the one that you would clone, such as https://github.com/OWNER/NAME."
        )
    if address.startswith("http") and urlsplit(address).username:
        raise CourseError("The address holds a user name or a token, which every learner would see.\nLeave that out.")
    if branch is not None and not re.fullmatch(r"\w[\w./-]*", branch):
        raise CourseError(f"{branch!r} is not the name of a branch or a tag.\nGive one such as main.")
    return address
