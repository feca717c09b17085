"""The syntax tree of the code that a frame is running, and what can be read from its branches."""

import ast
import functools
import itertools
import linecache
from collections.abc import Iterable, Iterator
from types import FrameType

from . import call_names

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Source:
    def __init__(self, text: str) -> None:
        self.tree = ast.parse(text)
        self.parent: dict[ast.AST, ast.AST] = {}
        self.ending_at: dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]] = {}
        for node in ast.walk(self.tree):
            self.parent.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.expr | ast.stmt) and not isinstance(node, ast.Expr):
                self.ending_at.setdefault((node.end_lineno, node.end_col_offset), []).append(node)

    def scope_of(self, node: ast.AST) -> ast.AST:
        while node is not self.tree and not isinstance(node := self.parent[node], Function):
            pass
        return node

    def is_shadowed(self, node: ast.AST, name: str, scope: ast.AST) -> bool:
        """Whether `node` is in a function within `scope` that has its own variable of this name."""
        inner = self.scope_of(node)
        if inner is scope:
            return False
        inside = list(ast.walk(inner))
        if any(isinstance(n, ast.Global | ast.Nonlocal) and name in n.names for n in inside):
            return False
        stored = {n.id for n in inside if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        return name in stored | {n.arg for n in inside if isinstance(n, ast.arg)}


@functools.lru_cache(32)
def _parsed(text: str) -> Source | None:
    try:
        return Source(text)
    except SyntaxError:
        return None


def running(frame: FrameType) -> tuple[Source, ast.AST] | None:
    """The expression or statement that the frame is in the middle of. None if there is no source."""
    source = _parsed("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    line, end_line, column, end_column = next(positions, (None,) * 4)
    nodes = source.ending_at.get((end_line, end_column), []) if source else []
    exact = [node for node in nodes if (node.lineno, node.col_offset) == (line, column)]
    # A method call that spans lines is placed at the method's name.
    found = exact or [node for node in nodes if isinstance(node, ast.Call)]
    return (source, found[-1]) if source and found else None


def name_of(call: ast.Call) -> str:
    """`f` in `f(x)` and in `a.b.f(x)`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def root_of(node: ast.AST) -> ast.AST:
    """`a` in `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node


def reports(call: ast.Call) -> bool:
    is_logarithm = getattr(root_of(call.func), "id", "") in ("torch", "math", "np", "F")
    return bool(call_names.REPORTS.fullmatch(name_of(call))) and not (is_logarithm and "log" in name_of(call))


def allocates_nothing(nodes: Iterable[ast.AST]) -> bool:
    """Whether this code only reports, counts, raises or leaves."""
    for node in nodes:
        if isinstance(node, ast.Raise) or (isinstance(node, ast.Call) and reports(node)):
            continue
        if isinstance(node, ast.Call) and name_of(node) not in call_names.ALLOCATE_NOTHING:
            return False
        # Arithmetic between two variables may be between tensors.
        if isinstance(node, ast.BinOp) and not any(
            isinstance(n, ast.Constant) for n in (node.left, node.right)
        ):
            return False
        if not allocates_nothing(ast.iter_child_nodes(node)):
            return False
    return True


def exit_of(block: list[ast.stmt]) -> ast.stmt | None:
    """The `break`, `continue` or `return` that ends a block."""
    return block[-1] if block and isinstance(block[-1], ast.Break | ast.Continue | ast.Return) else None


def operands(test: ast.AST) -> Iterator[ast.AST]:
    """The expressions whose truth a condition tests: `a` and `b` in `a and not b`."""
    if isinstance(test, ast.BoolOp):
        for value in test.values:
            yield from operands(value)
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from operands(test.operand)
    else:
        yield test


def is_plain_number(node: ast.AST) -> bool:
    """Whether this is an integer or a boolean written out, such as `4096` or `2**20`."""
    constants = (type(getattr(n, "value", 0)) in (int, bool) for n in ast.walk(node))
    return all(constants) and not any(isinstance(n, ast.Name | ast.List | ast.Dict) for n in ast.walk(node))
