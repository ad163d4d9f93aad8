import ast
import subprocess
import sys
from pathlib import Path

import course_utils

PACKAGE = Path(course_utils.__file__).parent
ORDER = (
    "_system recipes schedulers muon profiles models data layers measure storage sparse_storage training "
    "compression language lesson comparisons plots exercises engine cli __main__"
)


def test_each_part_imports_only_from_those_before_it():
    place = ORDER.split().index
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        owner = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("course_utils"):
                targets = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert all(place(target) <= place(owner) for target in targets), (path, targets)


def test_importing_loads_no_heavy_library_and_opens_no_connection():
    program = """
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit("network"))
from course_utils import *
import course_utils.compression, course_utils.exercises, course_utils.plots, course_utils.cli
print(sorted({"modelopt", "transformers"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
