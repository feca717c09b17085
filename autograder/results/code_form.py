"""The form of a piece of code: what is left of it without its names, comments and layout."""

import ast
import builtins
import re
import warnings
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

_RUN = 5  # tokens in a row; a shorter run would match by chance
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_NO_EFFECT = (ast.Import, ast.ImportFrom, ast.Pass, ast.Assert, ast.expr_context)


@dataclass(frozen=True)
class Form:
    whole: int  # equal for code of the same form
    runs: frozenset[int]  # each run of consecutive tokens


def form_of(source: str, known_names: Collection[str] = ()) -> Form:
    """The form of the functions and classes in `source`. It is empty if that is not Python.

    Names that the writer did not choose stay: attributes, keywords, built-ins and `known_names`.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(re.sub(r"(?m)^[%!].*", "", source)).body
        nodes = [node for node in body if isinstance(node, _DEFINITIONS)] or body
        chosen = {name for node in nodes for name in _bound_in(node)}
        kept = {*known_names, *vars(builtins)} - chosen
        tokens = [token for node in nodes for token in _tokens(node, kept)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        tokens = []
    numbers = [zlib.crc32(token.encode()) for token in tokens]  # hash() of a text differs from run to run
    runs = zip(*(numbers[start:] for start in range(_RUN)), strict=False)
    return Form(hash(tuple(numbers)), frozenset(map(hash, runs)))


def _bound_in(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg


def _says_nothing(node: ast.AST) -> bool:
    match node:
        case ast.Expr(value=ast.Constant() | ast.Call(func=ast.Name(id="print"))):
            return True
    return isinstance(node, _NO_EFFECT)


def _tokens(node: ast.AST, kept: set[str]) -> Iterator[str]:
    if _says_nothing(node):
        return
    if isinstance(node, ast.AnnAssign) and node.value:
        node = ast.Assign([node.target], node.value)
    if isinstance(node, ast.Name):
        yield node.id if node.id in kept else "name"
    elif isinstance(node, ast.Constant):
        yield repr(node.value)
    else:
        yield getattr(node, "attr", None) or type(node).__name__
    if isinstance(node, ast.keyword):
        yield str(node.arg)
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and field not in ("annotation", "returns"):
                yield from _tokens(child, kept)
