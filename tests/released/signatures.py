"""What callers rely on, as plain data: parameters, members, and the command line."""

import argparse
import ast
import importlib
import inspect
import json
import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from unittest.mock import patch

from course_kit.cli import main


def released_names(checkout):
    """Those in the reference's table, and those that the lessons and labs import or take from an imported module."""
    reference = (checkout / "docs" / "reference.md").read_text().partition("## Python")[2].partition("```")[0]
    for module, names in re.findall(r"^\| `([\w.]+)` \| (.*) \|$", reference, re.M):
        module = f"course_utils{module}" if module.startswith(".") else module
        yield from (f"{module}:{name}" for name in re.findall(r"`(\w+)`", names))
    for lesson in (checkout / "notebooks").rglob("*.ipynb"):
        cells = [cell for cell in json.loads(lesson.read_bytes())["cells"] if cell["cell_type"] == "code"]
        nodes, modules = list(ast.walk(ast.parse("\n".join("".join(cell["source"]) for cell in cells)))), {}
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("course_utils"):
                for alias in node.names:
                    try:
                        modules[alias.asname or alias.name] = importlib.import_module(f"{node.module}.{alias.name}")
                    except ModuleNotFoundError:
                        yield f"{node.module}:{alias.name}"
        for node in nodes:
            module = isinstance(node, ast.Attribute) and modules.get(getattr(node.value, "id", None))
            if module and hasattr(module, node.attr):
                yield f"{module.__name__}:{node.attr}"


def parameters(function):
    """Each as "KIND name" or "KIND name=default"."""
    kinds = {"POSITIONAL_OR_KEYWORD": "any", "KEYWORD_ONLY": "keyword"}

    def default(value):
        return "" if value is inspect.Parameter.empty else f"={getattr(value, '__name__', None) or repr(value)}"

    found = inspect.signature(function).parameters.values()
    return [f"{kinds.get(item.kind.name, item.kind.name)} {item.name}{default(item.default)}" for item in found]


def signatures(thing):
    """By member, where "()" is the call itself. A member that cannot be called has None."""
    if not callable(thing):
        return dict.fromkeys(thing)  # a collection of names
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)  # its signature is the built-in one
    found = {} if is_error else {"()": parameters(thing)}
    if inspect.isclass(thing):
        found |= {field.name: None for field in fields(thing)} if is_dataclass(thing) else {}
        for name, member in vars(thing).items():
            if not name.startswith("_") and name not in found:
                found[name] = parameters(member) if inspect.isfunction(member) else None
    return found


def commands():
    """For each command, its arguments' number of values, default, and whether they are required."""
    with patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            main([])
        except SystemExit:
            parser = parse.call_args.args[0]

    def described(action):
        default = str(action.default) if isinstance(action.default, Path) else action.default
        return f"values={action.nargs} default={default!r} required={action.required}"

    return {
        name: {flag.option_strings[-1] if flag.option_strings else flag.dest: described(flag) for flag in sub._actions}
        for name, sub in parser._actions[-1].choices.items()
    }
