"""Notebooks for `grade`, in the folder `in` of the working folder."""

import csv
import json
from pathlib import Path

from course_kit.cli import main


def notebook_text(*cells):
    return json.dumps({"cells": [{"cell_type": "code", "source": source} for source in cells]})


def hand_in(name, *cells):
    path = Path("in", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(notebook_text(*cells))


def read_rows(path="grades.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return {row["notebook"]: row for row in csv.DictReader(file)}


def grades(*options, folder="in"):
    assert main(["grade", folder, *options]) == 0
    return read_rows()
