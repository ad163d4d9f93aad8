"""Programs and notebooks that were written against a release keep working."""

import importlib
import json
from pathlib import Path

import pytest

from tests.released.signatures import commands, signatures

INTERFACES = {
    path.parent.name: json.loads(path.read_bytes()) for path in Path(__file__).parent.glob("v*/interface.json")
}

HOMES = {
    "Check": "course_utils.storage.training_state",
    "Round": "course_utils.compression.regimes",
    "Score": "course_utils.lesson.scoreboard",
    "TextData": "shrinker.loading.language.text",
    "TextSplit": "shrinker.loading.language.text",
    "TrainingResult": "course_utils.training",
    "Verdict": "course_kit.exercises.checking",
    "Checkpoint": "course_utils.storage.checkpoints",
    "ExampleJob": "course_utils.lesson.example_job",
    "Int8Network": "course_utils.layers.int8",
    "LanguageLesson": "course_utils.lesson.start",
    "Lesson": "course_utils.lesson.start",
    "Profile": "course_utils.profiles",
    "Run": "course_utils.run.pipeline",
    "Scoreboard": "course_utils.lesson.scoreboard",
    "Shrunk": "shrinker.engine",
    "Workbench": "course_kit.labs.workbench",
}
"""Where the classes of returned objects are defined today. They may move."""


def pinned(part):
    """Each release's entries of this part, without those that an earlier release already has."""
    entries = {}
    for release, interface in sorted(INTERFACES.items()):
        for name, then in interface[part].items():
            entries.setdefault((name, json.dumps(then)), pytest.param(name, then, id=f"{release}-{name}"))
    return pytest.mark.parametrize(("name", "then"), entries.values())


def released(name):
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def breaks(then, now):
    """Why a call that fitted the parameters `then` might not fit those `now`."""
    positional = [[item for item in listed if item.startswith("any ")] for listed in (then, now)]
    if positional[1][: len(positional[0])] != positional[0]:
        yield f"the positional parameters were {positional[0]}"
    yield from (f"{item} is gone or changed" for item in then if item not in now)
    yield from (f"{item} is new and has no default" for item in now if item not in then and "=" not in item)


def assert_kept(then, now):
    assert set(then) <= set(now)
    assert [(name, cause) for name in then if then[name] for cause in breaks(then[name], now[name])] == []


@pinned("names")
def test_a_released_name_takes_the_calls_that_it_took(name, then):
    assert_kept(then, signatures(released(name)))


@pinned("returned")
def test_a_returned_object_keeps_its_members(name, then):
    """Only members are pinned: users get these objects, and never import their classes."""
    kind = getattr(importlib.import_module(HOMES[name]), name)
    assert_kept({key: member for key, member in then.items() if key != "()"}, signatures(kind))


@pinned("commands")
def test_a_released_command_keeps_its_flags(name, then):
    now = commands()[name]
    assert then.items() <= now.items()
    assert [flag for flag, described in now.items() if flag not in then and "required=True" in described] == []


@pytest.mark.parametrize(
    ("now", "is_break"),
    [
        (["any a", "any b=1", "any c=2", "keyword k=0", "keyword new=1"], False),
        (["any a", "any c=2", "any b=1", "keyword k=0"], True),
        (["any a", "any b=2", "keyword k=0"], True),
        (["any a", "keyword b=1", "keyword k=0"], True),
        (["any a", "any b=1"], True),
        (["any a", "any b=1", "keyword k=0", "keyword new"], True),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(now, is_break):
    assert any(breaks(["any a", "any b=1", "keyword k=0"], now)) == is_break
