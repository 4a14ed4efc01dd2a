"""Which lines and branches of the code under test a scenario runs, by the SlipCover library.

A tracer would make a scenario two or three times as slow. A probe in the bytecode costs next to nothing, and
reports once in a process, which suits a fork for each scenario.
"""

import ast
import gc
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from unittest.mock import patch

from slipcover import Slipcover
from slipcover.branch import preinstrument

Place = tuple[str, int | tuple[int, int]]
"""A file, named as it is imported (`vllm/v1/request.py`), and a line or a branch from one line to another."""

_NEVER_REMOVED = -1
_watching: list[tuple[Slipcover, dict[str, str]]] = []


@contextmanager
def probes_in(files: Mapping[str, Path], if_imported: Mapping[str, Path] = {}) -> Iterator[None]:
    """Both are by name. One of `if_imported` that is not imported yet costs only the forks that import it."""
    names = {str(path): name for name, path in {**if_imported, **files}.items()}
    cover = Slipcover(branch=True, d_miss_threshold=_NEVER_REMOVED)
    get_code = SourceFileLoader.get_code

    @cache
    def probed(path: str) -> CodeType:
        tree = preinstrument(ast.parse(Path(path).read_bytes()))
        code: CodeType = cover.instrument(compile(tree, path, "exec", dont_inherit=True))
        return code

    @cache
    def by_start(path: str) -> dict[tuple[str, int], CodeType]:
        return {(code.co_qualname, code.co_firstlineno): code for code in _inner(probed(path))}

    def code_to_import(loader: SourceFileLoader, name: str) -> CodeType | None:
        return probed(loader.path) if loader.path in names else get_code(loader, name)

    for path in files.values():
        probed(str(path))
    plain = {each: each.__code__ for each in _functions() if each.__code__.co_filename in names}
    for function, old in plain.items():
        new = by_start(old.co_filename).get((old.co_qualname, old.co_firstlineno))
        if new and new.co_freevars == old.co_freevars and old.co_name != "<lambda>":  # a line may have two
            function.__code__ = new
    _watching.append((cover, names))
    try:
        with patch.object(SourceFileLoader, "get_code", code_to_import):
            yield
    finally:
        _watching.pop()
        for function, old in plain.items():
            function.__code__ = old


def newly_run() -> list[Place]:
    """Since the last call, and for the first time in this process."""
    if not _watching:
        return []
    cover, names = _watching[-1]
    found = [(names[path], each) for path, seen in cover.newly_seen.items() for each in seen]
    cover.newly_seen.clear()
    return found


def imported_files() -> set[str]:
    return {vars(module).get("__file__", "") for module in list(sys.modules.values()) if module}


def _inner(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _inner(each)


def _functions() -> list[FunctionType]:
    """All of them, since a decorator or a stand-in may hold the only reference to one."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    found = [each for each in gc.get_objects() if type(each) is FunctionType]
    if was_frozen:
        gc.freeze()
    return found
