"""A Python file as its statements by function, which comments, formatting and line numbers do not change."""

import ast
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

TOP = ""
"""In place of a function's name, for what runs on import."""

_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(eq=False)
class Statement:
    """Of an `if`, a loop or a `def`, only the head."""

    node: ast.AST
    nesting: str  # the blocks that it is in, within its function
    lines: range  # it has run if one of these has. A `def` has those of its first statement
    has_probe: bool  # not what runs on import, nor a kernel, which is run from its source

    @cached_property
    def key(self) -> str:
        node = self.node
        text = ast.unparse(node) if not _blocks(node) else " ".join(map(ast.unparse, _head(node)))
        return f"{zlib.crc32(f'{self.nesting} {type(node).__name__} {text}'.encode()) >> 8:06x}"

    @property
    def is_def(self) -> bool:
        return isinstance(self.node, _FUNCTIONS)


def statements_in(source: bytes, file: str) -> dict[str, list[Statement]]:
    """By the function's dotted name, in order. Raises `SyntaxError`."""
    found: dict[str, list[Statement]] = {TOP: []}

    def read(node: ast.AST, scope: str, function: str, nesting: str, has_probe: bool) -> None:
        for field, block in _blocks(node):
            inside = f"{nesting}/{field}"
            for each in filter(_does_something, block):
                if isinstance(each, _FUNCTIONS):
                    name = f"{scope}{each.name}"
                    is_kernel = any("jit" in ast.unparse(mark) for mark in each.decorator_list)
                    own = found.setdefault(name, [])
                    start = len(own)
                    read(each, f"{name}.", name, "", not is_kernel)
                    lines = own[start].lines if own[start:] else range(each.lineno, _last(each) + 1)
                    own.insert(start, Statement(each, "", lines, not is_kernel))
                elif isinstance(each, ast.ClassDef):
                    found[function].append(Statement(each, inside, _lines(each), has_probe))
                    read(each, f"{scope}{each.name}.", function, f"{inside}/{each.name}", has_probe)
                else:
                    found[function].append(Statement(each, inside, _lines(each), has_probe))
                    read(each, scope, function, inside, has_probe)

    read(ast.parse(source, file), "", TOP, "", False)
    return found


def _blocks(node: ast.AST) -> list[tuple[str, list[ast.AST]]]:
    return [(field, block) for field in _BLOCKS if (block := getattr(node, field, None))]


def _head(node: ast.AST) -> Iterator[ast.AST]:
    for field, value in ast.iter_fields(node):
        values = value if isinstance(value, list) else [value]
        yield from (each for each in values if field not in _BLOCKS and isinstance(each, ast.AST))


def _lines(node: ast.AST) -> range:
    first = node.pattern.lineno if isinstance(node, ast.match_case) else getattr(node, "lineno", 0)
    return range(first, max([first, *map(_last, _head(node) if _blocks(node) else [node])]) + 1)


def _last(node: ast.AST) -> int:
    return getattr(node, "end_lineno", None) or max(map(_last, ast.iter_child_nodes(node)), default=0)


def _does_something(node: ast.AST) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    only_declares = isinstance(node, ast.AnnAssign) and node.value is None
    return not (is_text or only_declares or isinstance(node, ast.Global | ast.Nonlocal | ast.Pass))
