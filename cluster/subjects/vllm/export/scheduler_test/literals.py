"""Writes recorded values as Python expressions, at vLLM's line width."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

import torch

from cluster.standins.folder import FOLDER_MARK
from cluster.subjects.export.script import prompt_literal

_WIDTH = 88
_NOT_FOR_SCHEDULING = ("transfer_stats", "component_specs")


class NoLiteral(Exception):
    """A value cannot be written as source."""


class Bracketed(NamedTuple):
    """An expression that may be broken between its items."""

    opening: str
    items: Sequence["Code"]
    closing: str
    separator: str = ","


Code = str | Bracketed


def call(function: str, *arguments: Code, **keywords: Code) -> Bracketed:
    named = [after_text(f"{name}=", value) for name, value in keywords.items()]
    return Bracketed(f"{function}(", [*arguments, *named], ")")


def after_text(text: str, code: Code) -> Code:
    return text + code if isinstance(code, str) else code._replace(opening=text + code.opening)


def lines_of(code: Code, indent: int, end: str = "") -> list[str]:
    margin = " " * indent
    if isinstance(code, str) or len(margin + _flat(code) + end) <= _WIDTH:
        return [margin + _flat(code) + end]
    body: list[str] = []
    may_join = False
    for number, item in enumerate(code.items, 1):
        is_last_term = number == len(code.items) and code.separator != ","
        first, *rest = lines_of(item, indent + 4, "" if is_last_term else code.separator)
        if may_join and not rest and len(f"{body[-1]} {first.lstrip()}") <= _WIDTH:
            body[-1] += f" {first.lstrip()}"
        else:
            body += [first, *rest]
        may_join = not rest
    return [margin + code.opening, *body, margin + code.closing.lstrip(",") + end]


def _flat(code: Code) -> str:
    if isinstance(code, str):
        return code
    items = f"{code.separator} ".join(map(_flat, code.items))
    return f"{code.opening}{items}{code.closing}" if code.separator == "," else code.opening[:-1] + items


class Literals:
    """Remembers what its expressions need imported. `renamed` gives the test's names for requests."""

    def __init__(self, renamed: Mapping[str, str]) -> None:
        self._renamed = renamed
        self._imported: defaultdict[str, set[str]] = defaultdict(set)
        self.uses_torch = False

    def name(self, module: str, name: str) -> str:
        if module.partition(".")[0] == "cluster" or "<" in name:
            raise NoLiteral(name)
        self._imported[module].add(name.partition(".")[0])
        return name

    def imports(self) -> Iterator[str]:
        for module, names in sorted(self._imported.items()):
            line = f"from {module} import {', '.join(sorted(names))}"
            broken = Bracketed(f"from {module} import (", sorted(names), ")")
            yield from [line] if len(line) <= _WIDTH else lines_of(broken, 0)

    def of(self, value: Any) -> Code:
        match value:
            case Enum():
                return f"{self.of(type(value))}.{value.name}"
            case type():
                return self.name(value.__module__, value.__qualname__)
            case torch.dtype():
                self.uses_torch = True
                return str(value)
            case str() if value.startswith(FOLDER_MARK):
                return f"str(tmp_path) + {_quoted(value.removeprefix(FOLDER_MARK))}"
            case str():
                return _quoted(self._renamed.get(value, value))
            case None | int() | float() | bytes():
                return repr(value)
            case dict():
                pairs = [after_text(f"{_flat(self.of(key))}: ", self.of(each)) for key, each in value.items()]
                return Bracketed("{", pairs, "}")
            case list() | tuple() | set() | frozenset():
                return self._collection(value)
            case _ if dataclasses.is_dataclass(value):
                return self.record(value)
        raise NoLiteral(type(value).__name__)

    def each(self, values: Mapping[str, Any]) -> dict[str, Code]:
        return {name: self.of(value) for name, value in values.items()}

    def record(self, value: Any, without: Iterable[str] = ()) -> Bracketed:
        """A dataclass, with only the fields that its constructor would not fill in alike."""
        left_out = {*without, *_NOT_FOR_SCHEDULING}
        fields = {name: each for name, each in needed_fields(value).items() if name not in left_out}
        return call(str(self.of(type(value))), **self.each(fields))

    def _collection(self, values: Any) -> Code:
        if isinstance(values, list) and len(values) > 3 and all(type(each) is int for each in values):
            return _integers(values)
        if isinstance(values, list):
            return Bracketed("[", list(map(self.of, values)), "]")
        if isinstance(values, tuple):
            return Bracketed("(", list(map(self.of, values)), ",)" if len(values) == 1 else ")")
        members = Bracketed("{", sorted(map(self.of, values), key=_flat), "}") if values else "set()"
        return call("frozenset", members) if isinstance(values, frozenset) else members


def needed_fields(record: Any) -> dict[str, Any]:
    fields = {each.name: getattr(record, each.name) for each in dataclasses.fields(record) if each.init}
    for name in list(fields):
        others = {key: value for key, value in fields.items() if key != name}
        with suppress(Exception):  # the constructor needs it
            if getattr(type(record)(**others), name) == fields[name]:
                fields = others
    return fields


def _integers(values: list[int]) -> Code:
    if values == list(range(values[0], values[-1] + 1)):
        return f"list(range({values[0]}, {values[-1] + 1}))"
    terms = [
        term if "*" in term else Bracketed("[", term[1:-1].split(", "), "]")
        for term in prompt_literal(values).split(" + ")
    ]
    return terms[0] if len(terms) == 1 else Bracketed("(", terms, ")", " +")


def _quoted(text: str) -> str:
    """In double quotes, as vLLM has them, where that takes no escaping."""
    literal = repr(text)
    return literal if '"' in text else f'"{literal[1:-1]}"'
