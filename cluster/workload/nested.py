"""Finds the requests inside one JSON object or Parquet record: wrapped, as `turns`, or as `requests`."""

from collections.abc import Collection, Iterator
from typing import Any

from cluster.config.text import shown
from cluster.workload.chats import role_in
from cluster.workload.row import Row, column_key

_WRAPPERS = ("body", "payload")  # of a request, in an OpenAI batch and in aiperf
_PROMPT_KEYS = frozenset(("prompttokenids", "prompt", "messages", "conversations", "question"))
_TIME_KEYS = ("timestamp", "arrivedat", "relativetimestamp", "delay")
_MOST_NESTING = 32

Values = dict[str, Any]


def rows_of(at: Row, value: Any, names: dict[str, str], depth: int = 0) -> Iterator[Row]:
    """`names` gathers each key's own spelling."""
    if depth > _MOST_NESTING:
        raise at.error("its requests are nested too deeply")
    values = _by_column_key(at, value, names)
    for wrapper in _WRAPPERS:
        if isinstance(values.get(wrapper), dict) and all(values.get(key) is None for key in _PROMPT_KEYS):
            values |= _by_column_key(at, values.pop(wrapper), names)
    turns, requests = values.get("turns"), values.get("requests")
    if values.keys() & _PROMPT_KEYS:
        yield at._replace(values=values)
    elif isinstance(turns, list) and turns:
        names.setdefault("sessionid", "session_id")
        inner = [_filled(row) for turn in turns for row in rows_of(at, turn, names, depth + 1)]
        yield from _turns(at, values, inner)
    elif isinstance(requests, list) and (requests or depth):  # a subagent may have sent none
        inner = [_filled(row) for request in requests for row in rows_of(at, request, names, depth + 1)]
        yield from _requests(at, values, inner)
    else:
        yield at._replace(values=values)


def _filled(row: Row) -> Values:
    return {key: cell for key, cell in row.values.items() if cell is not None}


def _turns(at: Row, values: Values, turns: list[Values]) -> Iterator[Row]:
    """Each continues the one before it, as aiperf's `text_input` does. A system turn leads the next."""
    values = {key: cell for key, cell in values.items() if key not in ("turns", "text")}
    system: list[str] = []
    for number, own in enumerate(turns, 1):
        text = own.pop("text", None) or own.pop("prompt", None)
        role = role_in(at, f"turn {number}", own["role"]) if "role" in own else None
        if role in ("system", "developer") and isinstance(text, str) and number < len(turns):
            system.append(text)
            values |= {key: cell for key, cell in own.items() if key.startswith(_TIME_KEYS)}
            continue
        if role == "user":
            del own["role"]
        lead = {"system": "\n\n".join(system)} if system else {}
        yield at._replace(values=values | {"sessionid": at.origin, "textinput": text} | lead | own)
        # The row's output length holds for every turn, but its time only for the first.
        values, system = {key: cell for key, cell in values.items() if not key.startswith(_TIME_KEYS)}, []


def _requests(at: Row, values: Values, requests: list[Values]) -> Iterator[Row]:
    """A Weka trace, or a subagent in one. Its `hash_ids` mean nothing in another, unless they are global."""
    values = {key: cell for key, cell in values.items() if key != "requests"}
    scope = None if values.get("hashidscope") == "global" else at.origin
    for own in requests:
        start, time = values.get("t"), own.get("t")
        if isinstance(start, int | float) and isinstance(time, int | float) and time < start - 1e-6:
            own["t"] = start + time  # it counts from the subagent's start, which is how aiperf tells too
        yield at._replace(values=values | own | {"hashidscope": scope if "hashids" in own else None})


def flattened(row: Row, paths: Collection[str], names: dict[str, str]) -> Row:
    """For a path such as `usage.prompt_tokens`, each key of `usage` becomes a column."""
    values = dict(row.values)
    for parts in (path.split(".") for path in paths):
        for parent in (".".join(parts[:end]) for end in range(1, len(parts))):
            if isinstance(values.get(column_key(parent)), dict):
                inner = {f"{parent}.{name}": cell for name, cell in values.pop(column_key(parent)).items()}
                values |= _by_column_key(row, inner, names)
    return row._replace(values=values)


def _by_column_key(at: Row, value: Any, names: dict[str, str]) -> Values:
    if isinstance(value, str):
        value = {"prompt": value}
    if not isinstance(value, dict):
        raise at.error(f"expected an object or a string, not {shown(value)}")
    values: Values = {}
    for name, cell in value.items():
        key = column_key(name)
        if key and values.get(key) not in (None, cell):
            raise at.error(f"the key {shown(name)} comes twice, with different values")
        values[key] = cell
        if len(names) < 1000:
            names.setdefault(key, name)
    return values
