import pytest
from PIL import Image

from course_utils import CourseError, plots
from course_utils.plots.charts import DIAGRAM_FOLDER
from studies.diagrams import DIAGRAMS, draw


def test_the_shipped_diagrams_are_the_scripts(tmp_path):
    for name in DIAGRAMS:
        draw(name, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in DIAGRAM_FOLDER.iterdir()}
    for path in tmp_path.glob("*.txt"):
        assert path.read_text().strip() == (DIAGRAM_FOLDER / path.name).read_text().strip()
    for path in tmp_path.glob("*.png"):  # the pixels follow Matplotlib's version
        assert Image.open(path).size == Image.open(DIAGRAM_FOLDER / path.name).size


def test_an_unknown_diagram_lists_the_names():
    with pytest.raises(CourseError, match=", ".join(sorted(DIAGRAMS))):
        plots.diagram("resnet20")
