import sys

import pytest

from shrinker.loading.classifiers.factories import build

NETS = """
from torch import nn
from own_parts.layers import head

def network():
    import own_late
    return nn.Sequential(head(), nn.Linear(own_late.WIDTH, 2))
"""
LAYERS = "from torch import nn\nfrom own_sizes import WIDTH\n\ndef head():\n    return nn.Linear(WIDTH, 2)\n"


@pytest.fixture(autouse=True)
def forget_the_neighbours():
    yield
    for name in [name for name in sys.modules if name.startswith(("own_parts", "own_sizes", "own_late"))]:
        del sys.modules[name]


def widths(folder, early, late):
    (folder / "own_parts").mkdir(parents=True, exist_ok=True)
    (folder / "nets.py").write_text(NETS)
    (folder / "own_parts" / "layers.py").write_text(LAYERS)
    (folder / "own_sizes.py").write_text(f"WIDTH = {early}")
    (folder / "own_late.py").write_text(f"WIDTH = {late}")
    return [layer.in_features for layer in build(f"{folder / 'nets.py'}:network", 2)]


def test_edits_in_neighbouring_modules_are_seen_at_once(tmp_path):
    assert widths(tmp_path, 3, 4) == [3, 4]
    assert widths(tmp_path, 5, 4) == [5, 4]
    assert widths(tmp_path, 5, 6) == [5, 6]


def test_two_folders_may_have_neighbours_of_the_same_name(tmp_path):
    assert widths(tmp_path / "first", 3, 4) == [3, 4]
    assert widths(tmp_path / "second", 5, 6) == [5, 6]


def test_unchanged_neighbours_are_not_run_again(tmp_path):
    widths(tmp_path, 3, 4)
    sys.modules["own_late"].WIDTH = 9
    assert widths(tmp_path, 3, 4) == [3, 9]
