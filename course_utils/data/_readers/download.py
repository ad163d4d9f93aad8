"""A download that shows progress, resumes and gives up in good time."""

import time
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from course_utils._system.errors import CourseError
from course_utils._system.progress import progress_bar

SILENCE_SECONDS = 20.0
DEADLINE_SECONDS = 15 * 60.0


def download(url: str, path: Path) -> None:
    """Fetch `url` to `path`, going on from any earlier attempt. The caller verifies the content."""
    if path.exists():
        return
    partial = path.with_name(f"{path.name}.part")
    deadline = time.monotonic() + DEADLINE_SECONDS
    while True:
        had = _size(partial)
        try:
            _fetch_rest(url, partial, deadline)
            partial.replace(path)
            return
        except (OSError, HTTPException) as error:
            # A broken connection is worth another try only while each try gets further.
            if _size(partial) <= had or time.monotonic() > deadline:
                raise CourseError(f"{path.name} did not arrive ({getattr(error, 'reason', error)}).") from error


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch_rest(url: str, partial: Path, deadline: float) -> None:
    start = _size(partial)
    headers = {"User-Agent": "compression-course"} | ({"Range": f"bytes={start}-"} if start else {})
    try:
        response = urlopen(Request(url, headers=headers), timeout=SILENCE_SECONDS)
    except HTTPError as error:
        if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # every byte is here already
        raise
    with response:
        # Checked first, so that a sign-in page cannot overwrite what has arrived so far.
        if response.headers.get_content_type() == "text/html":
            raise OSError("the server sent an error page")
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            start = 0
        total = None if response.length is None else start + response.length
        bar = progress_bar(partial.stem, total, initial=start, unit="B", unit_scale=True)
        with bar, partial.open("ab" if start else "wb") as file:
            while chunk := response.read1(1 << 16):
                bar.update(file.write(chunk))
                if time.monotonic() > deadline:
                    raise TimeoutError("the server is too slow")
    if total is not None and _size(partial) < total:
        raise ConnectionError("the connection broke")
