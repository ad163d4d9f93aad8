"""Finding the splits, classes and files in a folder of the user's own images."""

import os
import sys
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from shrinker.core import CourseError
from shrinker.loading.images.image_files import SUFFIXES
from shrinker.loading.images.split_names import USUAL_NAMES, split_named

MAX_FILES = 200_000
LAYOUT_ADVICE = "Give each class a folder of its own, with or without train, val and test folders above them."
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl")
_SYSTEM_NAMES = {
    *("__macosx", "icon\r"),  # macOS
    *("thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),  # Windows
    "__pycache__",
}
_MOST_LISTED_NAMES = 10

Layout = dict[str, dict[str, list[Path]]]
"""The files by split, and then by class."""


def clean_name(name: str) -> str:
    """Return a file name as valid Unicode in one normal form.

    macOS stores an accent apart from its letter, and an old archive may leave bytes that are not text.
    """
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def scan(root: Path, given_classes: Collection[str] = ()) -> Layout:
    """Return the files of each class in each split. Without split folders, everything is in "train"."""
    top_folders = _unwrapped(root)
    class_folders = _class_folders_by_split(top_folders, given_classes)
    layout: Layout = {split: {} for split in class_folders}
    files_left = MAX_FILES
    for split, folders in class_folders.items():
        for folder in folders:
            files = files_in(folder, root, files_left)
            files_left -= len(files)
            layout[split].setdefault(clean_name(folder.name), []).extend(files)
    _require_same_classes(root, layout)
    parents = {folder.parent for folder in chain(top_folders, *class_folders.values())}
    _warn_of_loose_images(root, parents | {root})
    return layout


def has_classes(root: Path) -> bool:
    """Return whether the images are in class folders.

    They are not if they lie in `root` itself, in a single folder, or directly in folders that are named as splits.
    """
    folders = _unwrapped(root)
    if any(map(_subfolders, folders)) or (len(folders) > 1 and not _are_splits(folders)):
        return True
    _refuse_labels_in_a_table(folders[0].parent if folders else root)
    return False


def files_in(folder: Path, root: Path, limit: int) -> list[Path]:
    """Return the files at any depth below `folder`. With more than `limit`, the data set at `root` is refused."""
    files = list(islice(_walk(folder), limit + 1))
    if len(files) > limit:
        raise CourseError(f"{root} holds more than {MAX_FILES:,} files.\nName a folder with a sample of them.")
    return files


def _class_folders_by_split(top_folders: list[Path], given_classes: Collection[str]) -> dict[str, list[Path]]:
    """Decide whether the top folders are splits or classes, and return the class folders of each split."""
    if {clean_name(folder.name) for folder in top_folders} == set(given_classes):
        return {"train": top_folders}
    if splits := _split_folders(top_folders):
        return {split: _unwrapped(folder) for split, folder in splits.items()}
    _require_classes(top_folders)
    return {"train": top_folders}


def _unwrapped(folder: Path) -> list[Path]:
    """Return the subfolders, below any levels that have only one folder. Unpacking an archive often adds such."""
    folders = _subfolders(folder)
    while len(folders) == 1 and _subfolders(folders[0]):
        folders = _subfolders(folders[0])
    return folders


def _are_splits(folders: Sequence[Path]) -> bool:
    """Return whether each folder is named as a different split. `freight_train` and `toy_train` are not."""
    splits = {split_named(folder.name) for folder in folders} - {None}
    return len(splits) == len(folders)


def _split_folders(folders: Sequence[Path]) -> dict[str, Path]:
    """Return the folder of each split, or nothing if the folders are not splits."""
    named = folders if _are_splits(folders) else _certain_splits(folders)
    if not any(map(_subfolders, named)):  # a class may be called "train", but it then has no folders in it
        return {}
    splits = {str(split_named(folder.name)): folder for folder in named}
    if "train" in splits and len(splits) == len(folders):
        return splits
    raise CourseError(
        f"{folders[0].parent} holds {_listed(folders)}, which are neither classes nor one set of splits: "
        f"{_why_not_splits(folders)}.\nKeep only a train folder there, and at most one val and one test folder."
    )


def _certain_splits(folders: Sequence[Path]) -> list[Path]:
    """Return the folders that are splits although others beside them are not.

    A word for a split may be a class in another language, so such folders count only if they hold the same classes.
    """
    named = [folder for folder in folders if split_named(folder.name)]
    contents = {folder: _listed(_unwrapped(folder)) for folder in named}
    for folder in named:
        alike = [other for other in named if contents[other] == contents[folder]]
        splits = {split_named(other.name) for other in alike}
        if contents[folder] and len(splits) > 1:
            return alike
    return [folder for folder in folders if folder.name.lower() in USUAL_NAMES]


def _why_not_splits(folders: Sequence[Path]) -> str:
    if unknown := [folder for folder in folders if not split_named(folder.name)]:
        return f"no split is known by the name {clean_name(unknown[0].name)}"
    split, count = Counter(split_named(folder.name) for folder in folders).most_common(1)[0]
    if count > 1:
        synonyms = [folder for folder in folders if split_named(folder.name) == split]
        return f"{_listed(synonyms)} all mean {split}"
    return "none of them is for training"


def _require_classes(folders: Sequence[Path]) -> None:
    """Refuse folders that would be read as classes, but that look like something else."""
    if len(folders) < 2:  # refused later, with a better message
        return
    if _are_splits(folders):
        _refuse_labels_in_a_table(folders[0].parent)
        raise CourseError(f"The images lie loose in {_listed(folders)}, so they have no labels.\n{LAYOUT_ADVICE}")

    contents = [_unwrapped(folder) for folder in folders]
    if all(len(inner) > 1 and _are_splits(inner) for inner in contents):
        pooled = f"The folders {_listed(contents[0])} in each class are pooled and split anew."
        print(f"{pooled} To keep them, put them above the classes.", file=sys.stderr)
        return

    # If most folders hold the same subfolders, those may be the real classes.
    listings = Counter(_listed(inner) for inner in contents if len(inner) > 1 and not _are_splits(inner))
    for names, count in listings.items():
        if count > len(folders) / 2:
            raise CourseError(
                f"Of {_listed(folders)} in {folders[0].parent}, {count} hold the same folders ({names}), so it is "
                "unclear which are the classes.\nIf the outer ones are splits, keep only those, and rename them train, "
                "val and test. If they are the classes, name them with --classes."
            )


def _refuse_labels_in_a_table(folder: Path) -> None:
    if tables := [entry for entry in _entries(folder) if entry.suffix.lower() in _TABLE_SUFFIXES]:
        raise CourseError(
            f"The labels of the images in {folder} seem to be in {_listed(tables)}, and only folder names are read "
            f"as labels.\n{LAYOUT_ADVICE} To shrink without labels, name a folder that has images alone."
        )


def _require_same_classes(root: Path, layout: Layout) -> None:
    """Refuse fewer than two classes, and splits whose classes differ."""
    train_classes = set(layout["train"])
    if len(train_classes) < 2:
        found = f"only one class, {min(train_classes)!r}" if train_classes else "no folders of images"
        raise CourseError(f"{root} holds {found}, and a classifier needs at least two.\n{LAYOUT_ADVICE}")
    for split, classes in layout.items():
        causes = []
        if missing := sorted(train_classes - set(classes)):
            causes.append(f"lacks {', '.join(map(repr, missing))}")
        if extra := sorted(set(classes) - train_classes):
            causes.append(f"adds {', '.join(map(repr, extra))}")
        if causes:
            raise CourseError(
                f"The classes in {root} differ between the splits: beside train, {split} {' and '.join(causes)}.\n"
                f"Give every split the same class folders, or move the {split} folder away."
            )


def _warn_of_loose_images(root: Path, folders: Collection[Path]) -> None:
    """Tell the user of images that lie directly in `folders`, which are above the classes."""
    loose = []
    for folder in sorted(folders):
        loose += [entry for entry in _entries(folder) if entry.suffix.lower() in SUFFIXES]
    if loose:
        example = clean_name(str(loose[0].relative_to(root)))
        print(f"Images in no class folder are left out: {len(loose):,}, such as {example}.", file=sys.stderr)


def _listed(paths: Sequence[Path]) -> str:
    """Return the first few names, with commas."""
    names = ", ".join(clean_name(path.name) for path in paths[:_MOST_LISTED_NAMES])
    return f"{names}…" if len(paths) > _MOST_LISTED_NAMES else names


def _entries(folder: Path) -> list[Path]:
    """Return a folder's entries by name, without hidden ones and those that an operating system left."""
    try:
        names = sorted(entry.name for entry in folder.iterdir())
    except OSError as error:
        raise CourseError(f"Cannot read {folder}: {error.strerror}.\nCheck its permissions.") from error
    return [folder / name for name in names if not _is_ignored(name)]


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES or name.endswith("Zone.Identifier")


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files at any depth below `folder`. Links are followed."""
    if folder.resolve() in ancestors:  # a link that leads back up
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry, (*ancestors, folder.resolve()))
        elif entry.is_file() or not entry.exists():  # a broken link is reported later, and reading a pipe would hang
            yield entry
