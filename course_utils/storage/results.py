"""Study results: one JSON object a line, one line a run."""

import json
from pathlib import Path
from typing import Any

from course_utils._system.settings import BUNDLED
from shrinker.core import CourseError, user_path

FORMAT = 1
RESULTS_FOLDER = BUNDLED / "data" / "results"


def load_results(study: str | Path) -> list[dict[str, Any]]:
    """Return the rows of a shipped study, by name, or of a file."""
    shipped = {path.stem: path for path in sorted(RESULTS_FOLDER.glob("*.jsonl"))}
    path = shipped.get(str(study), user_path(study))
    if not path.is_file():
        raise CourseError(f"{study} is neither a results file nor a shipped study.\nName one of: {', '.join(shipped)}.")
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            rows.append(json.loads(line))
            is_newer = rows[-1]["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise CourseError(f"Line {number} of {path} is not a result row.\nFix or remove that line.") from error
        if is_newer:
            raise CourseError(f"Line {number} of {path} is in a newer format than {FORMAT}.\nUpgrade the course.")
    return rows
