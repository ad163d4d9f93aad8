"""Runs a notebook's cells, one statement at a time, so that a fault loses no more definitions than it must.

The learner's kernel has seen the cells in another order, and in earlier versions. These rules make up for that:

- After a failure in a cell, its other definitions still run, if their names are new.
- A definition that needs a name from further down runs again at the end.
- A blank exercise does not replace an answer.
- Each function is kept with the helpers and constants that it had, in case a later cell takes their names.
"""

import ast
import dis
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any

from course_kit.grading.shell import start_shell
from course_kit.grading.steps import Log, Task, describe_error

# These only measure or hide what the rest of the cell does.
_TRANSPARENT_MAGIC = re.compile(r"\A\s*%%(time|prun.*|capture( +--\S+)*)[ \t]*$", re.MULTILINE)
_NOTED_ERRORS = 3


@dataclass(frozen=True)
class _Statement:
    """One top-level statement of a cell."""

    position: tuple[int, int]
    """The number of its code cell, and its index there."""
    node: ast.stmt

    @property
    def step(self) -> str:
        return "cell {}, statement {}".format(*self.position)

    def defines(self) -> set[str]:
        """Return the names that it binds, if it is a definition, an import or an assignment."""
        match self.node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                return {name}
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                return {alias.asname or alias.name for alias in aliases}
            case ast.Assign() | ast.AnnAssign():
                names = (node for node in ast.walk(self.node) if isinstance(node, ast.Name))
                return {name.id for name in names if isinstance(name.ctx, ast.Store)}
        return set()

    def is_blank(self) -> bool:
        """Return whether it defines a function that only raises NotImplementedError."""
        if not isinstance(self.node, ast.FunctionDef):
            return False
        body = self.node.body if ast.get_docstring(self.node) is None else self.node.body[1:]
        return len(body) == 1 and ast.unparse(body[0]).startswith("raise NotImplementedError")


class Notebook:
    """A handed-in notebook in an IPython shell, with the functions that its cells have defined."""

    def __init__(self, task: Task, log: Log) -> None:
        self._task = task
        self._log = log
        self._shell = start_shell("\n".join([*task.cells, *task.modules.values()]))
        self.names: dict[str, Any] = self._shell.user_ns
        self.written: dict[str, Callable[..., Any]] = {}
        """The learner's last function of each name, even if the name has been given to something else since."""
        self.unreadable: dict[str, str] = {}
        """By the name of a function, the syntax error in its cell."""
        self._last_values = dict(self.names)
        self._globals_at_definition: dict[str, dict[str, Any]] = {}
        self._defined_at: dict[str, tuple[int, int]] = {}
        self._waiting: list[_Statement] = []
        self._errors: dict[tuple[int, int], str] = {}
        self._stops: list[str] = []

    def run(self) -> list[str]:
        """Run every cell, and return notes on those that failed."""
        for number, source in enumerate(self._task.cells, 1):
            self._run_cell(number, source)
        self._retry_waiting()
        errors: dict[int, str] = {}
        for (number, _), error in sorted(self._errors.items()):
            errors.setdefault(number, f"code cell {number} raised {error}")
        return self._stops + list(errors.values())[:_NOTED_ERRORS]

    def rebound_since(self, name: str) -> dict[str, Any]:
        """Return the globals of the function `name` that have been replaced since its cell ran, as they were then."""
        used = self._globals_at_definition.get(name, {})
        return {other: value for other, value in used.items() if other != name and self.names.get(other) is not value}

    def _retry_waiting(self) -> None:
        """Run the definitions that raised a NameError again, until a round fixes none of them."""
        while self._waiting:
            waiting = self._waiting
            self._waiting = []
            for statement in waiting:
                # A later definition of the same name wins.
                if all(self._defined_at.get(name, (0, 0)) < statement.position for name in statement.defines()):
                    self._run(statement)
            if len(self._waiting) == len(waiting):
                break

    def _run_cell(self, number: int, source: str) -> None:
        nodes, has_failed = self._parse(number, source)
        for index, node in enumerate(nodes):
            statement = _Statement((number, index), node)
            names = statement.defines()
            if has_failed and (not names or names <= self._defined_at.keys()):
                continue
            if statement.is_blank() and names <= self._defined_at.keys() & self.written.keys():
                continue
            if not self._run(statement):
                has_failed = True
        for name in self.written.keys() - self._globals_at_definition.keys():
            self._globals_at_definition[name] = _globals_used(self.written[name], self.names)
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")  # as Jupyter does after each cell

    def _parse(self, number: int, source: str) -> tuple[list[ast.stmt], bool]:
        """Return the cell's statements, or those above its syntax error, and whether it has one."""
        step = f"cell {number}"
        if cause := self._task.stopped.get(step):
            self._stops.append(f"code cell {number} {cause}")
            return [], True
        self._log.begin(step, "cell")
        code = re.sub(r"\r\n?", "\n", source).removeprefix("\ufeff")
        while _TRANSPARENT_MAGIC.match(code):
            code = _TRANSPARENT_MAGIC.sub("", code)
        try:
            code = self._shell.transform_cell(code)
            return ast.parse(code, "cell").body, False
        except Exception as error:  # IPython's transformers raise more than SyntaxError
            self._errors[number, -1] = describe_error(error)
            for name in re.findall(r"^\s*def\s+(\w+)", code, re.MULTILINE):
                self.unreadable[name] = f"code cell {number} has a {describe_error(error)}"
        lines = code.split("\n")
        for end in reversed(range(len(lines))):
            if lines[end][:1].strip():  # not in the middle of a function
                with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                    return ast.parse("\n".join(lines[:end])).body, True
        return [], True

    def _run(self, statement: _Statement) -> bool:
        """Run one statement, and return whether it succeeded."""
        if cause := self._task.stopped.get(statement.step):
            self._stops.append(f"code cell {statement.position[0]} {cause}")
            return False
        self._log.begin(statement.step, "cell")
        # Two lines, because IPython takes a lone `precision: int = 8` for the magic of that name.
        result = self._shell.run_cell(f"{ast.unparse(statement.node)}\npass", silent=True)
        self._note_functions(is_import=isinstance(statement.node, ast.Import | ast.ImportFrom))
        if result.success:
            self._errors.pop(statement.position, None)
            if not statement.is_blank():
                self._defined_at |= dict.fromkeys(statement.defines(), statement.position)
            return True
        error = result.error_before_exec or result.error_in_exec
        self._errors[statement.position] = describe_error(error)
        if isinstance(error, NameError) and statement.defines():
            self._waiting.append(statement)
        return False

    def _note_functions(self, is_import: bool) -> None:
        """Add the functions that the last statement bound to `written`, except the course's own."""
        for name, value in list(self.names.items()):
            if callable(value) and value is not self._last_values.get(name):
                self._last_values[name] = value
                hides_answer = is_import and name in self._defined_at and not self._is_handed_in(value)
                if not is_from_course(value) and not hides_answer:
                    self.written[name] = value
                    self._globals_at_definition.pop(name, None)

    def _is_handed_in(self, function: object) -> bool:
        return f"{getattr(function, '__module__', '')}.py" in self._task.modules


def _globals_used(function: object, names: dict[str, Any]) -> dict[str, Any]:
    """Return what `function` reads from `names`, itself or through the notebook's other functions."""
    used: dict[str, Any] = {}
    unread = [function]
    while unread:
        value = unread.pop()
        if inspect.isfunction(value) and is_from_notebook(value):
            unread.append(getattr(inspect.unwrap(value), "__code__", None))
        elif isinstance(value, CodeType):
            read = {line.argval for line in dis.get_instructions(value) if line.opname == "LOAD_GLOBAL"}
            found = {name: names[name] for name in (read & names.keys()) - used.keys()}
            used |= found
            unread += [*found.values(), *value.co_consts]
    return used


def is_from_notebook(function: object) -> bool:
    """Return whether a cell defined the function."""
    return getattr(function, "__module__", None) == "__main__"


def is_from_course(function: object) -> bool:
    """Return whether the function is from one of the course's packages."""
    return str(getattr(function, "__module__", "")).startswith(("course_kit.", "course_utils.", "shrinker."))
