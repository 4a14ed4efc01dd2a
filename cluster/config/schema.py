"""Converts plain data to a `Config`, and names the key that is wrong."""

import difflib
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import inspect

from cluster.config.text import shown
from cluster.config.yaml_text import KeyPath
from cluster.protocol.config import Config
from cluster.subjects.registry import FullConfig


class BadKey(Exception):
    """A mistake at one key. Whoever knows where the key was written turns it into an `InputError`."""

    def __init__(self, path: KeyPath, cause: str) -> None:
        super().__init__(f"{dotted(path)}: {cause}" if path else cause)
        self.path = path


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def split_key(key: str) -> KeyPath:
    """Both `faults.0.rate` and `faults[0].rate`."""
    return tuple(
        int(part) if re.fullmatch(r"\d{1,9}", part) else part for part in re.findall(r"[^.\[\]\s]+", key)
    )


def to_config(data: dict[str, Any]) -> Config:
    if isinstance(version := data.get("version"), int) and version > 2:
        raise BadKey(
            ("version",), f"this kvrig reads versions 1 and 2; upgrade kvrig to read version {version}"
        )
    try:
        config = msgspec.convert(data, FullConfig, strict=False)  # a quoted number is still a number
    except msgspec.ValidationError as refusal:
        _refuse_infinities(data, ())
        raise _mistake(data, refusal) from None
    _refuse_infinities(msgspec.to_builtins(config), ())
    return config


def _refuse_infinities(value: Any, path: KeyPath) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise BadKey(path, f"must be a finite number, not {value}")
    if isinstance(value, dict | list | tuple):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(inner, int):
                _refuse_infinities(inner, (*path, key))


def _mistake(data: dict[str, Any], refusal: msgspec.ValidationError) -> BadKey:
    """msgspec has a refusal's place only in its text, so a JSON Schema validator finds the key."""
    from jsonschema import Draft202012Validator  # slow to import, and a good config needs none of it

    schema = msgspec.json.schema(FullConfig)
    errors = map(_innermost, Draft202012Validator(schema).iter_errors(data))
    error = next((error for error in errors if not _is_quoted_value(error)), None)
    if error is None:
        return BadKey((), str(refusal))
    path = tuple(error.absolute_path)
    if error.validator != "additionalProperties":
        length = f"; it takes {error.validator_value}" if error.validator in ("minItems", "maxItems") else ""
        return BadKey(path, error.message.replace(repr(error.instance), shown(error.instance), 1) + length)
    valid = list(error.schema["properties"])
    name = next(key for key in error.instance if key not in valid)
    everywhere = _all_keys(inspect.type_info(FullConfig))
    misplaced = [dotted(key) for key in everywhere if name in (key[-1], dotted(key))]
    close = difflib.get_close_matches(name.lower(), valid, n=1, cutoff=0.8)
    nearest = (close or misplaced or difflib.get_close_matches(name.lower(), valid, n=1, cutoff=0))[0]
    hint = f"did you mean `{nearest}`" + (", written as nested keys" if nearest == name else "")
    return BadKey((*path, name), f"unknown key; {hint}? Valid here: {', '.join(valid)}")


def _innermost(error: Any) -> Any:
    """Of a key that takes several forms, the error of the form that the value has."""
    forms = [each for each in error.context if each.validator_value != "null"]
    fitting = [each for each in forms if each.path or each.validator != "type"]
    return _innermost((fitting or forms)[0]) if forms else error


def _is_quoted_value(error: Any) -> bool:
    kinds = {"integer": int, "number": float, "boolean": bool}
    with suppress(msgspec.ValidationError, KeyError):
        msgspec.convert(error.instance, kinds[str(error.validator_value)], strict=False)
        return True
    return False


def _all_keys(kind: inspect.Type, path: KeyPath = ()) -> Iterator[KeyPath]:
    for option in getattr(kind, "types", [kind]):
        for field in getattr(option, "fields", ()):
            yield (*path, field.name)
            yield from _all_keys(field.type, (*path, field.name))
