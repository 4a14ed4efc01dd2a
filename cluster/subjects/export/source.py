"""Pastes into one file the parts of kvrig's own source that an exported test uses, and no others."""

import ast
import builtins
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from cluster.subjects.export.script import WIDTH

_SUBSTITUTES = {"greenlet": "cluster.standins.python.baton"}  # so that the test needs only its engine


class Import(NamedTuple):
    module: str
    name: str | None  # None for `import module`

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


class Source:
    """One module's top level."""

    def __init__(self, module: str) -> None:
        spec = find_spec(module)
        assert spec and spec.origin
        text = Path(spec.origin).read_text(encoding="utf-8")
        self.tree, self._lines = ast.parse(text), text.splitlines()
        self.imports: dict[str, list[Import]] = {}  # by the name that each binds
        self.definitions: dict[str, ast.stmt] = {}
        for node in self.tree.body:
            if isinstance(node, ast.Import):
                for each in node.names:
                    bound, statement = each.asname or each.name.partition(".")[0], ast.unparse(each)
                    self.imports.setdefault(bound, []).append(Import(statement, None))
            elif isinstance(node, ast.ImportFrom) and node.module:
                origin = _SUBSTITUTES.get(node.module, node.module)
                self.imports |= {
                    each.asname or each.name: [Import(origin, ast.unparse(each))] for each in node.names
                }
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self.definitions[node.name] = node
            else:
                self.definitions |= dict.fromkeys(_names(node, ast.Store), node)

    def text(self, kept: set[ast.stmt]) -> str:
        """Each statement comes with the comments and the blank lines above it."""
        heading = textwrap.fill(
            (ast.get_docstring(self.tree) or "").partition("\n\n")[0],
            WIDTH,
            initial_indent="# ",
            subsequent_indent="# ",
        )
        ends = [0, *[node.end_lineno for node in self.tree.body]]
        spans = [(ends[at], ends[at + 1]) for at, node in enumerate(self.tree.body) if node in kept]
        return (
            f"{heading}\n\n"
            + "\n".join(line for low, high in spans for line in self._lines[low:high]).strip()
        )


@cache
def _source(module: str) -> Source:
    return Source(module)


def _names(node: ast.AST, context: type) -> list[str]:
    return [
        each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)
    ]


class Selection:
    """The statements that some names need, directly or through others."""

    def __init__(self, roots: Iterable[Import]) -> None:
        self.kept: dict[str, set[ast.stmt]] = {}
        self.imports: dict[str, set[Import]] = {}  # by module: what its kept statements take from others
        self._origins: dict[str, str] = {}
        for root in roots:
            self._keep(root.module, root.name or "")

    def in_order(self) -> list[str]:
        """Each module after those that it takes a name from."""
        ordered: dict[str, None] = {}

        def add(module: str) -> None:
            for each in sorted(self.imports[module], key=str):
                if each.module in self.kept and each.module not in ordered:
                    add(each.module)
            ordered[module] = None

        for module in self.kept:
            add(module)
        return [module for module in ordered if self.kept[module]]

    def imports_package(self, module: str, package: str) -> bool:
        return any(
            each.package == package
            or (each.module in self.kept and self.imports_package(each.module, package))
            for each in self.imports[module]
        )

    def _keep(self, module: str, name: str) -> None:
        source, kept = _source(module), self.kept.setdefault(module, set())
        self.imports.setdefault(module, set()).update(source.imports.get(name, ()))
        for each in source.imports.get(name, ()):
            if each.package == "cluster":
                self._keep(each.module, each.name or "")
            else:
                self._bind(name, each.package)
        if (node := source.definitions.get(name)) and node not in kept:
            kept.add(node)
            for bound in [bound for bound, other in source.definitions.items() if other is node]:
                self._bind(bound, module)
            for used in _names(node, ast.Load):
                self._keep(module, used)

    def _bind(self, name: str, origin: str) -> None:
        assert self._origins.setdefault(name, origin) == origin and not hasattr(builtins, name), (
            f"`{name}` stands for two things in one exported test: in {origin} and {self._origins[name]}"
        )


def name_of(value: Any) -> Import:
    return Import(value.__module__, value.__name__)


def paste_together(
    prelude: str,
    test: str,
    used: Iterable[Import],
    before_engine: Sequence[Callable[[], None]],
    engine_import: str,
) -> str:
    """`prelude` runs first of all. `before_engine` are called once what they need is defined, and then comes
    `engine_import`, the first module of the engine's package to be imported."""
    selection = Selection([*map(name_of, before_engine), *used])
    package = engine_import.partition(".")[0]
    late = [module for module in selection.in_order() if selection.imports_package(module, package)]
    early = [module for module in selection.in_order() if module not in late]
    imports = {each for found in selection.imports.values() for each in found if each.package != "cluster"}
    parts = [
        prelude + "\n".join(_import_lines(each for each in imports if each.package != package)),
        test,
        *[_source(module).text(selection.kept[module]) for module in early],
        "\n".join(f"{install.__name__}()" for install in before_engine),
        "\n".join(
            [f"import {engine_import}", *_import_lines(each for each in imports if each.package == package)]
        ),
        *[_source(module).text(selection.kept[module]) for module in late],
    ]
    return "\n\n\n".join(parts) + "\n"


def _import_lines(imports: Iterable[Import]) -> Iterator[str]:
    by_module: dict[str, set[str | None]] = {}
    for each in imports:
        by_module.setdefault(each.module, set()).add(each.name)
    for module in sorted(
        by_module, key=lambda name: (name.partition(".")[0] not in sys.stdlib_module_names, name)
    ):
        if None in by_module[module]:
            yield f"import {module}"
        if names := sorted(filter(None, by_module[module])):
            yield f"from {module} import {', '.join(names)}"
