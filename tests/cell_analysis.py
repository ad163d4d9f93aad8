"""Finds the cells of a notebook that would see other values if they were run again after Run All.

A cell may use a global of another cell only if no third cell binds it and no later cell changes it in place.
It may not build on what it left behind itself.

It follows the notebook's own functions and plain aliases, such as `layer = model.conv1`. It cannot see what a function
does to its arguments. `rerun_cells.py` runs the cells again for that.
"""

import ast
from dataclasses import dataclass, replace

from IPython.core.inputtransformer2 import TransformerManager

# A second call of these changes the object again. So does a call of PyTorch's methods that end in an underscore.
CUMULATIVE = {"append", "extend", "insert", "pop", "popitem", "remove", "reverse", "step", "write"}
# A second call of these leaves the object as the first did.
IDEMPOTENT = {"clear", "update", "setdefault", "train", "eval", "requires_grad_", "load_state_dict", "set_submodule"}
# These return a part of their object, and no copy.
VIEWS = {"get_submodule", "parameters", "modules", "children", "values", "detach", "view", "requires_grad_", "eval"}

READ, BIND, OVERWRITE, ACCUMULATE = "read", "bind", "overwrite", "accumulate"
ENTER_BRANCH, LEAVE_BRANCH = "enter a branch", "leave it"
WHOLE, COMPUTED = object(), object()


@dataclass(frozen=True)
class Use:
    """One use of a name. `key` is the constant in `name[key]`, or COMPUTED. It is WHOLE without brackets."""

    kind: str
    name: str = ""
    key: object = WHOLE
    value: ast.AST | None = None  # what a binding assigns, or the statement that defines the name
    attribute: str | None = None  # set if the use is known to touch nothing but `name.attribute`


def parse_cell(source):
    return ast.parse(TransformerManager().transform_cell(source))


def origin(node):
    """Return the name whose object `node` is a part of, and the key that follows the name."""
    key = WHOLE
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Subscript):
            key = node.slice.value if isinstance(node.slice, ast.Constant) else COMPUTED
            node = node.value
        elif isinstance(node, ast.Attribute):
            key, node = WHOLE, node.value
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in VIEWS:
            node = node.func
        else:
            return None, WHOLE
    return node.id, key


def first_attribute(node):
    """Return "model" for `lesson.model` and for `lesson.model.layers[0]`."""
    called = [part.func for part in ast.walk(node) if isinstance(part, ast.Call)]
    for part in ast.walk(node):
        if isinstance(part, ast.Attribute) and getattr(part.value, "id", None) == origin(node)[0]:
            return None if part in called else part.attr
    return None


class Uses(ast.NodeVisitor):
    """Lists the uses of names in one scope, in the order in which Python comes to them."""

    def __init__(self, *nodes):
        self.found, self.declared_global = [], set()
        self.visit_all(*nodes)

    def visit_all(self, *nodes):
        for node in filter(None, nodes):
            self.visit(node)

    def assign(self, target, value=None):
        if isinstance(target, ast.Name):
            self.found.append(Use(BIND, target.id, value=value))
        elif isinstance(target, ast.Tuple | ast.List):
            is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
            for index, part in enumerate(target.elts):
                self.assign(part, value.elts[index] if is_paired else None)
        elif isinstance(target, ast.Starred):
            self.assign(target.value)
        else:
            self.change(OVERWRITE, target)

    def change(self, kind, target):
        name, key = origin(target)
        self.found += [use for use in Uses(target).found if use.name != name]
        if name:
            self.found.append(Use(kind, name, key))

    def visit_Name(self, node):
        self.found.append(Use(READ, node.id))

    def visit_Attribute(self, node):
        if isinstance(node.value, ast.Name):
            self.found.append(Use(READ, node.value.id, attribute=node.attr))
        else:
            self.visit(node.value)

    def visit_Subscript(self, node):
        self.visit(node.slice)
        if isinstance(node.value, ast.Name):
            self.found.append(Use(READ, *origin(node)))
        else:
            self.visit(node.value)

    def visit_Assign(self, node):
        if getattr(getattr(node.value, "func", None), "id", None) == "yours_or_ours":
            return self.visit(node.value)  # the package makes `name = yours_or_ours(name)` safe to repeat
        self.visit(node.value)
        for target in node.targets:
            self.assign(target, node.value)

    def visit_NamedExpr(self, node):
        self.visit(node.value)
        self.assign(node.target, node.value)

    visit_AnnAssign = visit_NamedExpr

    def visit_AugAssign(self, node):
        self.visit(node.value)
        self.change(ACCUMULATE, node.target)

    def visit_Delete(self, node):
        for target in node.targets:
            self.visit(target)
            self.assign(target)

    def visit_Call(self, node):
        method = getattr(node.func, "attr", "")
        self.visit_all(*node.args, *node.keywords)
        if method in IDEMPOTENT:
            self.change(OVERWRITE, node.func.value)
        elif method in CUMULATIVE or (method.endswith("_") and not method.endswith("__")):
            self.change(ACCUMULATE, node.func.value)
        elif getattr(node.func, "id", None) == "next" and isinstance(node.args[0], ast.Name):
            self.change(ACCUMULATE, node.args[0])
        else:
            self.visit(node.func.value if method else node.func)  # a method may read all of its object

    def visit_For(self, node):
        self.visit(node.iter)
        self.assign(node.target, node.iter)
        self.visit_all(*node.body, *node.orelse)

    def visit_withitem(self, node):
        self.visit(node.context_expr)
        if node.optional_vars:
            self.assign(node.optional_vars)

    def visit_If(self, node):
        self.visit(node.test)
        branches = Uses(*node.body).found, Uses(*node.orelse).found
        for branch in branches:
            self.found += [Use(ENTER_BRANCH), *branch, Use(LEAVE_BRANCH)]
        self.found += [Use(BIND, name) for name in bound_by(branches[0]) & bound_by(branches[1])]

    def visit_ExceptHandler(self, node):
        self.visit_all(node.type)
        if node.name:
            self.found.append(Use(BIND, node.name))
        self.visit_all(*node.body)

    def visit_Import(self, node):
        for alias in node.names:
            self.found.append(Use(BIND, (alias.asname or alias.name).partition(".")[0], value=node))

    visit_ImportFrom = visit_Import

    def visit_Global(self, node):
        self.declared_global.update(node.names)

    def visit_FunctionDef(self, node):
        self.visit_all(*node.decorator_list, *node.args.defaults, *node.args.kw_defaults)
        self.found.append(Use(BIND, node.name, value=node))

    def visit_ClassDef(self, node):
        self.visit_all(*node.decorator_list, *node.bases)
        self.found.append(Use(BIND, node.name, value=node))

    def visit_Lambda(self, node):
        self.visit_all(*node.args.defaults)
        self.found += global_uses(node)

    def visit_ListComp(self, node):
        first, *others = node.generators
        self.visit(first.iter)
        results = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
        inside = Uses(*first.ifs, *others, *results).found
        local = {use.name for loop in node.generators for use in Uses(loop.target).found}
        self.found += [use for use in inside if use.name not in local]

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp


def bound_by(uses):
    return {use.name for use in uses if use.kind == BIND}


def global_uses(node):
    """Return the uses of globals that follow from calling a function, or from calling the lambdas in a value."""
    if not isinstance(node, ast.FunctionDef | ast.Lambda):
        return [use for child in ast.iter_child_nodes(node) for use in global_uses(child)]
    body = Uses(*node.body) if isinstance(node, ast.FunctionDef) else Uses(node.body)
    inner = [
        use for bound in body.found if isinstance(bound.value, ast.FunctionDef) for use in global_uses(bound.value)
    ]
    parameters = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
    local = (parameters | bound_by(body.found)) - body.declared_global
    return [use for use in body.found + inner if use.name not in local]


class Notebook:
    """Goes through the cells once, as Run All does, and notes what each takes from the others and does to them."""

    def __init__(self, sources):
        self.values = {}  # name: the latest value that was bound to it
        self.aliases = {}  # name: (the name whose object it is a part of, the attribute that leads to it)
        self.binders = {}  # name: the latest cell that bound it
        self.needs = []  # (cell, use, the cell that bound the name) for a value that the cell did not bind itself
        self.effects = []  # (cell, use) for a binding, or for a change to a value that the cell did not bind itself
        self.repeats = []  # (cell, name) for a change that builds on what the cell itself left behind
        for self.cell, source in sources.items():
            self.own, self.seen = set(), []
            self.follow(Uses(parse_cell(source)).found, calling=())

    def follow(self, uses, calling):
        own_before_branch = []
        for use in uses:
            if use.kind == ENTER_BRANCH:
                own_before_branch.append(set(self.own))
            elif use.kind == LEAVE_BRANCH:
                self.own = own_before_branch.pop()
            elif use.kind == BIND:
                self.bind(use)
            elif not self.is_imported(use.name) or use.kind == READ:
                self.take(use if self.is_dict(use.name) else replace(use, key=WHOLE))
            value = self.values.get(use.name)
            if use.kind == READ and value and use.name not in calling:  # whoever names a function may call it
                self.follow(global_uses(value), (*calling, use.name))

    def bind(self, use):
        is_imported_again = self.is_imported(use.name) and isinstance(use.value, ast.Import | ast.ImportFrom)
        if not is_imported_again:
            self.effects.append((self.cell, use))
            self.binders[use.name] = self.cell
        if any(seen.name == use.name for seen in self.seen) and not is_imported_again:
            self.repeats.append((self.cell, use.name))
        self.own.add(use.name)
        self.values[use.name] = use.value
        self.aliases = {name: alias for name, alias in self.aliases.items() if use.name not in (name, alias[0])}
        if (owner := origin(use.value)[0]) not in (None, use.name):
            self.aliases[use.name] = owner, first_attribute(use.value)

    def take(self, use):
        if use.kind != READ and use.name in self.aliases:
            owner, attribute = self.aliases[use.name]
            self.take(replace(use, name=owner, key=WHOLE, attribute=attribute))
        if use.name in self.own:
            return
        if self.binders.get(use.name) == self.cell:  # in a branch that the next run may not take
            self.repeats.append((self.cell, use.name))
        if use.kind == ACCUMULATE or (use.kind == OVERWRITE and any(sees(seen, use) for seen in self.seen)):
            self.repeats.append((self.cell, use.name))
        if use.kind != READ:
            self.effects.append((self.cell, use))
        self.seen.append(use)
        self.needs.append((self.cell, use, self.binders.get(use.name)))

    def is_imported(self, name):
        return isinstance(self.values.get(name), ast.Import | ast.ImportFrom)

    def is_dict(self, name):
        return isinstance(self.values.get(name), ast.Dict | ast.DictComp)


def sees(use, change):
    """Whether `use` reads what `change` writes. A computed key of a dict is taken to name an entry of its own."""
    if use.name != change.name or use.kind == OVERWRITE:
        return False
    if use.attribute and change.attribute and use.attribute != change.attribute:
        return False
    return WHOLE in (use.key, change.key) or (use.key == change.key and use.key is not COMPUTED)


def rerun_hazards(sources):
    """Return a sentence for each hazard. `sources` maps the number of each code cell to its code, in order."""
    notebook = Notebook(sources)
    hazards = {(cell, name, cell) for cell, name in notebook.repeats}
    for cell, use, binder in notebook.needs:
        for other, effect in notebook.effects:
            # An earlier cell can be run again too, and would then bind the name to its own value.
            rebinds = effect.kind == BIND and effect.name == use.name and other not in (binder, cell)
            if rebinds or (other > cell and sees(use, effect)):
                hazards.add((cell, use.name, other))
    return [f"cell {cell} uses `{name}`, which cell {other} changes" for cell, name, other in sorted(hazards)]
