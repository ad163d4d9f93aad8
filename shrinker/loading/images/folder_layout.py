"""Finding the splits, classes and files in a folder of the user's own images."""

import os
import sys
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path

from shrinker.core import CourseError
from shrinker.loading.images.image_files import SUFFIXES
from shrinker.loading.images.split_names import USUAL_NAMES, split_named

MAX_FILES = 200_000
LAYOUT = "Give each class a folder of its own, with or without train, val and test folders above them."
_TABLES = (".csv", ".tsv", ".xlsx", ".jsonl")
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "icon\r"}

Layout = dict[str, dict[str, list[Path]]]


def clean_name(name: str) -> str:
    """macOS stores an accent apart from its letter, and an old archive may leave bytes that are not text."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def scan(root: Path, given_classes: Collection[str] = ()) -> Layout:
    """The files of each class in each split. Without split folders, everything is "train"."""
    folders = _unwrapped(root)
    are_given_classes = {clean_name(folder.name) for folder in folders} == set(given_classes)
    if not are_given_classes and (splits := _split_folders(folders)):
        classes = {split: _unwrapped(folder) for split, folder in splits.items()}
    else:
        classes = {"train": folders}
        _require_classes(folders, are_given_classes)
    layout: Layout = {split: {} for split in classes}
    room = MAX_FILES
    for split, class_folders in classes.items():
        for folder in class_folders:
            files = files_in(folder, root, room)
            room -= len(files)
            layout[split].setdefault(clean_name(folder.name), []).extend(files)
    _require_same_classes(root, layout)
    places = {each.parent for class_folders in (folders, *classes.values()) for each in class_folders} | {root}
    if loose := [each for place in sorted(places) for each in _entries(place) if each.suffix.lower() in SUFFIXES]:
        example = clean_name(str(loose[0].relative_to(root)))
        print(f"Images in no class folder are left out: {len(loose):,}, such as {example}.", file=sys.stderr)
    return layout


def has_classes(root: Path) -> bool:
    """False if the images lie loose: in `root`, in a single folder, or in folders that are named as splits."""
    folders = _unwrapped(root)
    if any(map(_subfolders, folders)) or (len(folders) > 1 and not _are_splits(folders)):
        return True
    _refuse_labels_in_a_table(folders[0].parent if folders else root)
    return False


def _unwrapped(folder: Path) -> list[Path]:
    """The folders in it. Unpacking an archive often adds a level."""
    folders = _subfolders(folder)
    while len(folders) == 1 and _subfolders(folders[0]):
        folders = _subfolders(folders[0])
    return folders


def _are_splits(folders: Sequence[Path]) -> bool:
    """Each is named as another split, which `freight_train` and `toy_train` are not."""
    return len({split_named(folder.name) for folder in folders} - {None}) == len(folders)


def _split_folders(folders: Sequence[Path]) -> dict[str, Path]:
    """Empty if they are not splits. A class may well be called "train", but it then has no folders in it."""
    named = folders if _are_splits(folders) else _sure_splits(folders)
    splits = {str(split_named(folder.name)): folder for folder in named}
    if not any(map(_subfolders, named)):
        return {}
    if "train" in splits and len(splits) == len(folders):
        return splits
    raise CourseError(
        f"{folders[0].parent} holds {_listed(folders)}, which are neither classes nor one set of splits: "
        f"{_why_not_splits(folders)}.\nKeep only a train folder there, and at most one val and one test folder."
    )


def _sure_splits(folders: Sequence[Path]) -> list[Path]:
    """Return the folders that are splits although others beside them are not.

    A word for a split may be a class in another language, so such folders count only if they hold the same classes.
    """
    named = [folder for folder in folders if split_named(folder.name)]
    contents = {folder: _listed(_unwrapped(folder)) for folder in named}
    for folder in named:
        alike = [other for other in named if contents[other] == contents[folder]]
        if contents[folder] and len({split_named(other.name) for other in alike}) > 1:
            return alike
    return [folder for folder in folders if folder.name.lower() in USUAL_NAMES]


def _why_not_splits(folders: Sequence[Path]) -> str:
    if unknown := [folder for folder in folders if not split_named(folder.name)]:
        return f"no split is known by the name {_listed(unknown[:1])}"
    split, count = Counter(split_named(folder.name) for folder in folders).most_common(1)[0]
    if count > 1:
        return f"{_listed([folder for folder in folders if split_named(folder.name) == split])} all mean {split}"
    return "none of them is for training"


def _require_classes(folders: Sequence[Path], are_vouched_for: bool) -> None:
    if len(folders) < 2 or are_vouched_for:
        return
    if _are_splits(folders):
        _refuse_labels_in_a_table(folders[0].parent)
        raise CourseError(f"The images lie loose in {_listed(folders)}, so they have no labels.\n{LAYOUT}")
    inner = [_unwrapped(each) for each in folders]
    if all(len(each) > 1 and _are_splits(each) for each in inner):
        pooled = f"The folders {_listed(inner[0])} in each class are pooled and split anew."
        print(f"{pooled} To keep them, put them above the classes.", file=sys.stderr)
        return
    contents = Counter(_listed(each) for each in inner if len(each) > 1 and not _are_splits(each))
    for names, count in contents.most_common(1):
        if count > len(folders) / 2:
            raise CourseError(
                f"Of {_listed(folders)} in {folders[0].parent}, {count} hold the same folders ({names}), so it is "
                "unclear which are the classes.\nIf the outer ones are splits, keep only those, and rename them train, "
                "val and test. If they are the classes, name them with --classes."
            )


def _refuse_labels_in_a_table(folder: Path) -> None:
    if tables := [each for each in _entries(folder) if each.suffix.lower() in _TABLES]:
        raise CourseError(
            f"The labels of the images in {folder} seem to be in {_listed(tables)}, and only folder names are read "
            f"as labels.\n{LAYOUT} To shrink without labels, name a folder that has images alone."
        )


def _listed(paths: Sequence[Path]) -> str:
    return ", ".join(clean_name(each.name) for each in paths[:10]) + "…" * (len(paths) > 10)


def files_in(folder: Path, root: Path, room: int) -> list[Path]:
    files = list(islice(_files(folder), room + 1))
    if len(files) > room:
        raise CourseError(f"{root} holds more than {MAX_FILES:,} files.\nName a folder with a sample of them.")
    return files


def _require_same_classes(root: Path, layout: Layout) -> None:
    names = set(layout["train"])
    if len(names) < 2:
        found = f"only one class, {min(names)!r}" if names else "no folders of images"
        raise CourseError(f"{root} holds {found}, and a classifier needs at least two.\n{LAYOUT}")
    for split, classes in layout.items():
        lacks, extra = sorted(names - set(classes)), sorted(set(classes) - names)
        if lacks or extra:
            causes = [
                f"{verb} {', '.join(map(repr, each))}" for verb, each in (("lacks", lacks), ("adds", extra)) if each
            ]
            raise CourseError(
                f"The classes in {root} differ between the splits: beside train, {split} {' and '.join(causes)}.\n"
                f"Give every split the same class folders, or move the {split} folder away."
            )


def _entries(folder: Path) -> list[Path]:
    try:
        names = sorted(entry.name for entry in folder.iterdir())
    except OSError as error:
        raise CourseError(f"Cannot read {folder}: {error.strerror}.\nCheck its permissions.") from error
    litter = {
        name for name in names if name.startswith(".") or name.lower() in _LITTER or name.endswith("Zone.Identifier")
    }
    return [folder / name for name in names if name not in litter]


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:  # a link that leads back up
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(entry, (*above, folder.resolve()))
        elif entry.is_file() or not entry.exists():  # a broken link is worth a mention, and a pipe would hang
            yield entry
