"""The statements that differ between the trees, and which of them have run."""

import ast
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

from cluster.protocol.errors import InputError
from cluster.protocol.results import ChangedLines
from cluster.search.gate.trees import Trees
from cluster.search.probes import Place, imported_files
from cluster.search.sources import python_files
from cluster.search.statements import TOP, Statement, statements_in

_LARGE_BYTES = 2_000_000  # of files that differ; each megabyte takes seconds to compare and to probe
_MOST_NAMED = 5


@dataclass(eq=False)
class Target:
    """A statement that is new or different, or that is next to one that is gone."""

    file: str
    function: str
    line: int
    lines: Collection[int]  # it has run if one of these has
    has_probe: bool  # otherwise those are the lines of all the functions in its file
    earlier: list[Statement]  # in its function
    later: list[Statement]
    on_base: list[Statement]  # the function as it was, as far as this place
    body: Collection[int] = ()  # of an `if`: the first statement under it
    runs: int = 0  # scenarios
    was_true: bool = False


class Change:
    """Of a large one, only the engine's files that are `near` are compared, and all of the user's."""

    def __init__(self, trees: Trees, near: Collection[str] = (), engine: str = "") -> None:
        self.files: dict[str, Path] = {}
        self.targets: list[Target] = []
        self._at: defaultdict[Place, list[Target]] = defaultdict(list)
        self._anywhere: defaultdict[str, list[Target]] = defaultdict(list)  # those with no probe, by file
        differing = {
            name: path
            for home in trees.homes
            for name, path in python_files(home).items()
            if _differs(path, trees.folder / name)
        }
        self.is_large = sum(path.stat().st_size for path in differing.values()) > _LARGE_BYTES
        self._left_out = {
            name: differing.pop(name)
            for name in list(differing)
            if self.is_large and name.startswith(f"{engine}/") and name not in near
        }
        self._compare(differing, trees.folder)
        if not self.targets:
            self._compare(self._left_out, trees.folder)
            self._left_out = {}

    def _compare(self, files: dict[str, Path], base: Path) -> None:
        for name, path in files.items():
            for target in _targets(name, path, base / name):
                self.files[name] = path
                self.targets.append(target)
                for line in target.lines if target.has_probe else ():
                    self._at[name, line].append(target)
                if not target.has_probe:
                    self._anywhere[name].append(target)

    def reached_by(self, places: Collection[Place]) -> set[Target]:
        entered = {
            file for file, line in places if (own := self._anywhere.get(file)) and line in own[0].lines
        }
        probed = {target for place in places for target in self._at.get(place, ())}
        return probed.union(*(self._anywhere[file] for file in entered))

    def count(self, places: Collection[Place]) -> float:
        """Takes a scenario's lines. Returns how many scenarios have run the rarest changed one of them."""
        reached = self.reached_by(places)
        for target in reached:
            target.runs += 1
            target.was_true |= any((target.file, line) in places for line in target.body)
        return min((target.runs for target in reached), default=math.inf)

    @property
    def may_matter_anywhere(self) -> bool:
        """As a constant may, which other files import."""
        return bool(self._anywhere or self._left_out)

    def warnings(self) -> list[str]:
        """What `lines` counts as run or leaves out, though it may not have been tested."""
        found = []
        if never := [f"{t.file}:{t.line}" for t in self.targets if t.runs and t.body and not t.was_true]:
            more = f" and {len(never) - _MOST_NAMED:,} more" if never[_MOST_NAMED:] else ""
            found.append(
                f"a changed condition ran, but was never true: {', '.join(never[:_MOST_NAMED])}{more}"
            )
        if self._left_out:
            found.append(
                f"the change is large, so its lines are not counted in {len(self._left_out):,} files "
                "outside the scheduler, the KV managers and the connectors"
            )
        return found

    def lines(self) -> ChangedLines:
        imported = imported_files()
        ran = {
            target
            for target in self.targets
            if target.runs or (not target.lines and str(self.files[target.file]) in imported)
        }
        telling = [target for target in self.targets if target.has_probe] or self.targets
        missed = [(target.file, target.line) for target in self.targets if target not in ran]
        return ChangedLines(len(self.targets), sorted(missed), tested=not ran.isdisjoint(telling))


def _differs(path: Path, old_path: Path) -> bool:
    if not (path.exists() and old_path.exists()):
        return path.exists()
    return not old_path.samefile(path) and path.read_bytes() != old_path.read_bytes()


def _targets(name: str, path: Path, old_path: Path) -> list[Target]:
    source, old_source = path.read_bytes(), old_path.read_bytes() if old_path.exists() else b""
    new, old = _read(source, path), _read(old_source, old_path)
    text, old_text = source.splitlines(), old_source.splitlines()
    anywhere = {line for own in new.values() for each in own if each.has_probe for line in each.lines}
    found: dict[int, Target] = {}
    imports = []
    for function, statements in new.items():
        before = old.get(function, [])
        if function != TOP and before and _text(text, statements) == _text(old_text, before):
            continue
        for place, old_place in _differences(before, statements):
            each = statements[place]
            lines = each.lines if each.has_probe else anywhere
            around = statements[:place], statements[place + 1 :], before[: old_place + 1]
            target = Target(name, function, each.lines[0], lines, each.has_probe, *around)
            if each.has_probe and isinstance(each.node, ast.If):
                under = [other for other in around[1][:1] if other.node in each.node.body]
                target.body = under[0].lines if under else ()
            if function == TOP and isinstance(each.node, ast.Import | ast.ImportFrom):
                imports.append(target)  # it comes with the lines that use it
            else:
                found.setdefault(target.line, target)
    if not (found or imports) and (old.keys() - new.keys() or len(old[TOP]) != len(new[TOP])):
        return [Target(name, TOP, 1, anywhere, False, [], [], [])]  # as when an override is gone
    return list(found.values()) or imports


def _read(source: bytes, path: Path) -> dict[str, list[Statement]]:
    try:
        return statements_in(source, str(path))
    except SyntaxError as error:
        raise InputError(f"{path} line {error.lineno}: {error.msg}") from None


def _text(lines: list[bytes], function: list[Statement]) -> list[list[bytes]]:
    nodes = [each.node for each in function if isinstance(each.node, ast.FunctionDef | ast.AsyncFunctionDef)]
    return [
        lines[min(n.lineno for n in [node, *node.decorator_list]) - 1 : node.end_lineno] for node in nodes
    ]


def _differences(old: list[Statement], new: list[Statement]) -> Iterator[tuple[int, int]]:
    """Each place in `new` that counts as changed, with the place in `old` that is most like it."""
    matcher = SequenceMatcher(None, [each.key for each in old], [each.key for each in new], autojunk=False)
    for how, old_start, old_end, start, end in matcher.get_opcodes():
        if how == "replace":
            yield from ((place, min(old_start + place - start, old_end - 1)) for place in range(start, end))
        elif how == "insert":
            yield from ((place, max(0, old_start - 1)) for place in range(start, end))
        elif how == "delete" and new and old[old_start].has_probe:
            follows = start < len(new) and new[start].nesting == old[old_start].nesting
            has_peer_before = start and new[start - 1].nesting == old[old_start].nesting
            yield start if follows and not has_peer_before else max(0, start - 1), old_start
