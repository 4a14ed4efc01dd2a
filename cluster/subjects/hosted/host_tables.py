"""`leak`, for an engine's own dicts, sets and lists: none keeps the id of an ended request for ever.

An id that is in a table while the engine is idle, and still in one once it has served later requests,
has been forgotten. A run is too short to fill a cache, so its bound is read from the source.
One that the source sweeps by a clock gets an hour.
"""

import ast
import inspect
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from collections.abc import Set as AbstractSet
from functools import cache
from typing import Any, Literal, NamedTuple

from cluster.protocol.ids import Address
from cluster.protocol.results import HOST_TABLE, Violation

LONGEST_KEPT_S = 3600  # on the engine's clock
_DEPTH = 4  # of attributes, from a root
_EVICTIONS = ("popitem", "popleft")
_CLOCKS = ("time", "monotonic", "perf_counter", "time_ns", "monotonic_ns", "perf_counter_ns")


class Entry(NamedTuple):
    owner: type
    table: str
    request: int

    @property
    def name(self) -> str:
        return f"{self.owner.__name__}.{self.table}"


class HostTables:
    """`request_in` gives the request that a text names. `is_its_own` tells the modules to look inside."""

    def __init__(
        self, roots: list[Any], request_in: Callable[[str], int | None], is_its_own: Callable[[str], bool]
    ) -> None:
        self._roots, self._request_in, self._is_its_own = roots, request_in, is_its_own
        self._earlier: set[Entry] = set()
        self._first_seen_s: dict[int, float] = {}  # by request, in any table
        self._looked_s = 0.0

    def look(self, arriving: int, now_s: float = 0) -> None:
        """While the engine has no request, as one arrives. `now_s` is on the engine's clock."""
        self._earlier = {entry for entry in self.entries() if entry.request != arriving}
        seen, self._looked_s = self._first_seen_s, now_s
        self._first_seen_s = {entry.request: seen.get(entry.request, now_s) for entry in self._earlier}

    def forgotten(self, pending_tables: Collection[str] = ()) -> list[Entry]:
        """At rest. A request that is in one of those tables is still being worked on."""
        entries = list(self.entries()) if self._earlier else []
        kept = {entry.request for entry in entries}
        waiting = {entry.request for entry in self._earlier if entry.request in kept and self._stays(entry)}
        left = [entry for entry in entries if entry.request in waiting]
        busy = {entry.request for entry in left if entry.table in pending_tables}
        return [entry for entry in left if entry.request not in busy and self._stays(entry)]

    def _stays(self, entry: Entry) -> bool:
        bounds = _bounds(entry.owner, entry.table)
        age_s = self._looked_s - self._first_seen_s[entry.request]
        return not bounds or (bounds == {"time"} and age_s >= LONGEST_KEPT_S)

    def attributes(self, owner: Any) -> Iterable[tuple[str, Any]]:
        return list(getattr(owner, "__dict__", {}).items())

    def texts(self, table: Iterable[Any]) -> Iterator[str]:
        """Its keys or members, and their fields. A member may be a record paired with its time."""
        for member in table:
            fields = member if isinstance(member, tuple) else getattr(member, "__dict__", {}).values()
            inner = [each for field in fields if isinstance(field, tuple) for each in field]
            yield from (str(each) for each in (member, *fields, *inner) if isinstance(each, str | bytes))

    def entries(self) -> Iterator[Entry]:
        seen: set[int] = set()
        pending = deque((root, 0) for root in self._roots)
        while pending:
            owner, depth = pending.popleft()
            if id(owner) in seen or not self._is_its_own(type(owner).__module__):
                continue
            seen.add(id(owner))
            for name, value in self.attributes(owner):
                if isinstance(value, dict | set | list | deque):
                    requests = (
                        () if getattr(value, "maxlen", None) else map(self._request_in, self.texts(value))
                    )
                    yield from (Entry(type(owner), name, each) for each in requests if each is not None)
                elif depth < _DEPTH:
                    pending.append((value, depth + 1))


def table_leaks(forgotten: list[Entry], worker: Address) -> list[Violation]:
    """The first, if any."""
    return [
        Violation(
            "leak",
            f"every request has ended, but {worker} still has request {entry.request} in {entry.name}, "
            "which nothing bounds or expires",
            entry.request,
            worker.name,
            rule=f"{HOST_TABLE}-{entry.name}",
        )
        for entry in forgotten[:1]
    ]


@cache
def _bounds(owner: type, table: str) -> AbstractSet[str | None]:
    modules = {sys.modules[kind.__module__] for kind in owner.__mro__[:-1]}
    sources = [inspect.getsource(module) for module in modules if getattr(module, "__file__", None)]
    functions = [each for source in sources if table in source for each in _functions_naming(table, source)]
    return {_trims_by(function, table) for function in functions if function.name != "__init__"} - {None}


def _functions_naming(table: str, source: str) -> Iterator[ast.FunctionDef]:
    lines = [number for number, line in enumerate(source.split("\n"), 1) if table in line]
    pending: list[Any] = [ast.parse(source)]
    while pending:
        node = pending.pop()
        if not hasattr(node, "lineno") or any(node.lineno <= line <= node.end_lineno for line in lines):
            pending.extend(ast.iter_child_nodes(node))
            if isinstance(node, ast.FunctionDef):
                yield node


def _trims_by(function: ast.FunctionDef, table: str) -> Literal["size", "time"] | None:
    """Whether it compares the table's size, drops its oldest entry, or goes through it with a clock."""
    nodes = list(ast.walk(function))
    aliases = {
        ast.unparse(node.targets[0])
        for node in nodes
        if isinstance(node, ast.Assign) and getattr(node.value, "attr", None) == table
    }

    def names_it(node: ast.AST) -> bool:
        return any(
            getattr(each, "attr", None) == table or getattr(each, "id", None) in aliases
            for each in ast.walk(node)
        )

    def calls(tree: ast.AST, *names: str) -> list[ast.Call]:
        found = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        return [call for call in found if ast.unparse(call.func).rpartition(".")[2] in names]

    limits = [n for n in nodes if isinstance(n, ast.Compare) and ast.unparse(n.comparators[0]) != "0"]
    if any(names_it(call) for limit in limits for call in calls(limit, "len")):
        return "size"
    if any(map(names_it, calls(function, *_EVICTIONS, "next"))):
        return "size"
    walked = [node.iter for node in nodes if isinstance(node, ast.For | ast.comprehension)]
    rebuilt = [node.targets[0] for node in nodes if isinstance(node, ast.Assign)]
    swept = any(map(names_it, walked)) or any(getattr(each, "attr", None) == table for each in rebuilt)
    return "time" if swept and calls(function, *_CLOCKS) else None
