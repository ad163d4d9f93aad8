"""A user's text file, or a folder of them, as one string."""

import json
import re
from pathlib import Path
from typing import Any

from shrinker.core import CourseError, user_path
from shrinker.loading.language import transcripts

LARGEST_FILE = 20 * 2**20
_PLAIN_SUFFIXES = (".txt", ".md", ".rst")


def read_text(source: str | Path, tokenizer: Any = None) -> str:
    """Read UTF-8 or UTF-16, with or without a byte-order mark. Every line ends in a plain newline.

    Chats in JSON or JSON Lines are written out with the tokenizer's chat template.
    """
    path = user_path(source)
    text = _read_folder(path, tokenizer) if path.is_dir() else _as_text(_read_file(path), path, tokenizer)
    if not text.strip():
        raise CourseError(f"{path} is empty.\nName a file with some pages of text, or None for the default text.")
    return text


def _as_text(content: str, path: Path, tokenizer: Any) -> str:
    if path.suffix.lower() in transcripts.SUFFIXES or transcripts.holds_records(content, path):
        return transcripts.records_as_text(content, path, tokenizer)
    return content


def _read_folder(folder: Path, tokenizer: Any) -> str:
    """Join the text files in the order of their names, from subfolders too."""
    files = [
        path
        for path in sorted(folder.rglob("*"), key=lambda path: path.as_posix().casefold())
        if path.is_file()
        and not any(part.startswith((".", "~$")) for part in path.relative_to(folder).parts)
        and _is_text_file(path)
    ]
    if not files:
        raise CourseError(
            f"{folder} holds no text file.\n"
            f"Name a file, or a folder with some {', '.join(_PLAIN_SUFFIXES)} files, or with chats in .jsonl or .json."
        )
    if sum(path.stat().st_size for path in files) > LARGEST_FILE:
        raise CourseError(f"{folder} holds more than {LARGEST_FILE >> 20} MiB of text.\nUse a part: 1 MiB is plenty.")
    texts = (_as_text(_read_file(path), path, tokenizer).strip() for path in files)
    # A copy of a file would put the same text into calibration and test.
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def _is_text_file(path: Path) -> bool:
    """Of JSON files only those with records count, since folders also hold settings and logs in JSON."""
    if path.suffix.lower() not in transcripts.SUFFIXES:
        return path.suffix.lower() in _PLAIN_SUFFIXES
    raw = _read_bytes(path)
    return transcripts.holds_records(raw.decode(json.detect_encoding(raw), "replace").replace("\ufeff", ""), path)


def _read_file(path: Path) -> str:
    raw = _read_bytes(path)
    if len(raw) > LARGEST_FILE:
        raise CourseError(f"{path} is larger than {LARGEST_FILE >> 20} MiB.\nUse a part of it: 1 MiB is plenty.")
    not_text = CourseError(f"{path} is not text in UTF-8 or UTF-16.\nOpen it in an editor, and save it as UTF-8 text.")
    try:
        text = raw.decode(json.detect_encoding(raw))  # it knows each form of Unicode, and guesses nothing else
    except UnicodeDecodeError as error:
        raise not_text from error
    if "\0" in text:
        raise not_text
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", ""))


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise CourseError(f"Cannot read {path}: {error.strerror}.\nGive the path of a text file.") from error
