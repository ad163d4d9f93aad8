"""Lets a study run the very functions that a lesson shows."""

import ast
from types import SimpleNamespace
from typing import Any

import nbformat

from course_kit.cli.lessons import NOTEBOOKS


def load_lesson_code(notebook: str, **imports: Any) -> SimpleNamespace:
    """Return the functions, classes and literal constants that a lesson defines in its cells tagged `studied`.

    Nothing else in those cells is run. `imports` are the other global names that the definitions use.
    """
    cells = nbformat.read(NOTEBOOKS / f"{notebook}.ipynb", as_version=4).cells
    source = "\n".join(cell.source for cell in cells if "studied" in cell.metadata.get("tags", []))
    definitions = [statement for statement in ast.parse(source).body if _is_definition(statement)]
    names = dict(imports)
    exec(compile(ast.Module(definitions, []), notebook, "exec"), names)
    return SimpleNamespace(**names)


def _is_definition(statement: ast.stmt) -> bool:
    match statement:
        case ast.FunctionDef() | ast.ClassDef():
            return True
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant()):
            return name.isupper()
    return False
