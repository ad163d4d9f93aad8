"""Makes the mutants of a function: copies with one small change each, such as a learner might make by mistake."""

import ast
import copy
import inspect
from collections import Counter

_ROUNDINGS = ("round", "int", "math.floor", "math.ceil")
_SWAPS = [
    *("round floor ceil trunc", "min max", "amin amax", "argmin argmax", "minimum maximum", "any all"),
    *("sum mean", "std var", "log log2", "square abs", "softmax log_softmax", "train eval", "cat stack"),
    *("zeros ones", "zeros_like ones_like", "rand randn"),
]
_OPTIONAL_CALLS = {
    *("clamp", "abs", "sqrt", "square", "exp", "log", "sign", "relu", "softmax", "masked_fill", "unique", "cumsum"),
    *("detach", "clone", "deepcopy", "transpose", "permute", "flatten", "view", "view_as", "reshape", "sorted"),
    *("round", "ceil", "int", "long", "float", "double", "half", "to", "item", "train", "eval"),
}
_OPERATORS = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Div],
    ast.Div: [ast.Mult, ast.FloorDiv],
    ast.FloorDiv: [ast.Mult, ast.Div],
    ast.Mod: [ast.FloorDiv],
    ast.Pow: [ast.Mult],
    ast.MatMult: [ast.Mult],
    ast.LShift: [ast.RShift],
    ast.RShift: [ast.LShift],
    ast.BitAnd: [ast.BitOr],
    ast.BitOr: [ast.BitAnd],
    ast.And: [ast.Or],
    ast.Or: [ast.And],
    ast.Lt: [ast.LtE, ast.Gt],
    ast.LtE: [ast.Lt, ast.GtE],
    ast.Gt: [ast.GtE, ast.Lt],
    ast.GtE: [ast.Gt, ast.LtE],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq, ast.Gt],
    ast.In: [ast.NotIn],
    ast.NotIn: [ast.In],
}
# The solutions' `while` loops need far fewer rounds. No other construct in them can run or grow without end.
_MOST_ROUNDS = 1000


def mutants(function):
    """Yields each mutant's label, "old -> new", and code that defines it under the function's own name."""
    (definition,) = ast.parse(inspect.getsource(function)).body
    seen, labels = {ast.unparse(definition)}, Counter()
    for parent, put, node in _places(definition, definition.body):
        # A number or a name alone would not say where the change is.
        shown = parent if _is_number(node) else node
        before = _first_line(shown)
        for changed in list(_changes(node)):
            put(changed)
            source, label = ast.unparse(definition), f"{before} -> {_first_line(changed if shown is node else shown)}"
            put(node)
            if source not in seen:
                seen.add(source)
                labels[label] += 1
                yield label + (f" #{labels[label]}" if labels[label] > 1 else ""), compiled(source)


def _places(parent, holder):
    """Yields every node below `holder`, a list or a node, with its parent and a function that replaces it."""
    is_list = isinstance(holder, list)
    for key, value in list(enumerate(holder) if is_list else ast.iter_fields(holder)):
        if key in ("annotation", "returns") or getattr(value, "arg", None) == "strict":
            continue  # neither changes the result for valid arguments
        if isinstance(value, ast.expr | ast.stmt):
            store = holder if is_list else vars(holder)
            yield parent, lambda new, store=store, key=key: store.__setitem__(key, new), value
        if isinstance(value, ast.AST | list) and not _is_number(value):
            is_index = isinstance(value, ast.Slice) or key == "slice"
            is_context = isinstance(value, ast.expr | ast.stmt) and not is_index
            yield from _places(value if is_context else parent, value)


def _is_number(node):
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        node = node.operand
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


def _first_line(node):
    return ast.unparse(node).splitlines()[0]


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _expression(text):
    return ast.parse(text, mode="eval").body


def _changes(node):
    if _is_number(node):
        yield from (_expression(repr(number)) for number in _other_numbers(ast.literal_eval(node)))
        return
    match node:
        case ast.Call():
            yield from _other_calls(node)
        case ast.BinOp(left, op, right):
            yield from (_with(node, op=other()) for other in _OPERATORS[type(op)])
            yield from (left, right)
        case ast.BoolOp(op, values):
            yield from (_with(node, op=other()) for other in _OPERATORS[type(op)])
            yield from values
        case ast.Compare(ops=[op]):
            yield from (_with(node, ops=[other()]) for other in _OPERATORS[type(op)])
        case ast.UnaryOp(operand=inner) | ast.Attribute(value=inner, attr="T"):
            yield inner
        case ast.IfExp(_, body, orelse):
            yield from (body, orelse)
        case ast.ListComp() | ast.DictComp() | ast.GeneratorExp() if any(loop.ifs for loop in node.generators):
            yield _with(node, generators=[_with(loop, ifs=[]) for loop in node.generators])
        case ast.With(body=body):
            yield ast.If(ast.Constant(True), body, [])
        case ast.AugAssign(op=op):
            yield from (_with(node, op=other()) for other in _OPERATORS[type(op)])
    if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr | ast.If | ast.For | ast.While):
        yield ast.Pass()


def _other_numbers(number):
    if isinstance(number, bool):
        return [not number]
    return [number - 1, number + 1] if isinstance(number, int) else [2 * number or 1.0]


def _other_calls(call):
    function = ast.unparse(call.func)
    owner, _, name = function.rpartition(".")
    is_method = owner not in ("", "torch", "F", "math", "copy")
    if function in _ROUNDINGS:
        yield from (_with(call, func=_expression(other)) for other in _ROUNDINGS)
    else:
        field = "attr" if owner else "id"
        others = next((group.split() for group in _SWAPS if name in group.split()), [])
        yield from (_with(call, func=_with(call.func, **{field: other})) for other in others)
    if name in _OPTIONAL_CALLS:
        yield call.func.value if is_method else call.args[0]
    if len(call.args) == 2 and name in ("min", "max") and not owner:
        yield from call.args
    if len(call.args) == 2 and name == "clamp":
        for bound, value in zip(("min", "max"), call.args, strict=True):
            yield _with(call, args=[], keywords=[ast.keyword(bound, value)])
    for keyword in call.keywords:
        if keyword.arg != "strict" and not isinstance(getattr(keyword.value, "value", None), bool):
            yield _with(call, keywords=[other for other in call.keywords if other is not keyword])


def compiled(source):
    """Compiles `source`, with a limit on the rounds of each `while` loop."""
    source = source.replace("torch.empty(", "torch.zeros(")  # a verdict must not depend on what the memory held
    tree = ast.parse(f"import math\n{source}")
    for loop in [node for node in ast.walk(tree) if isinstance(node, ast.While)]:
        loop.body[:0] = ast.parse(f"rounds_so_far += 1\nif rounds_so_far > {_MOST_ROUNDS}: raise TimeoutError").body
    tree.body[1].body[:0] = ast.parse("rounds_so_far = 0").body
    return compile(ast.fix_missing_locations(tree), "<mutant>", "exec")
