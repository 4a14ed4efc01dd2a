"""Sets one dotted key in a config's plain data, as `--set` and a sweep do."""

from typing import Any

from cluster.config.profiles import read_profile
from cluster.config.schema import BadKey, dotted
from cluster.config.yaml_text import KeyPath

_OF_A_FILE = ("file", "columns", "shots", "start_s", "duration_s", "time_unit", "hash_block_tokens")
# By section and key: the neighbours that setting the key removes, since they cannot stand beside it.
_REPLACES: dict[tuple[str, str | int], tuple[str, ...]] = {
    ("workers", "colocated"): ("prefill", "decode"),
    ("workers", "prefill"): ("colocated",),
    ("workers", "decode"): ("colocated",),
    ("workload", "file"): ("synthetic", "requests"),
    ("workload", "synthetic"): ("requests", *_OF_A_FILE),
    ("workload", "requests"): ("synthetic", *_OF_A_FILE),
    ("cost", "gpu"): ("profile", "prefill_ms", "decode_ms", "curve", "kv_bytes_per_token", "gpus_per_worker"),
    ("faults", "rate"): ("request",),
    ("faults", "request"): ("rate",),
}


def set_key(data: dict[str, Any], path: KeyPath, value: Any) -> None:
    """Replaces whatever was at `path`. None unsets it, and the index after a list's last appends."""
    if path == ("workload", "rate") and _is_synthetic(data):
        path = ("workload", "synthetic", "rate")
    if path == ("workload", "synthetic", "rate") and isinstance(data.get("workload"), dict):
        data["workload"].pop("rate", None)  # the same setting, by its other name
    if path == ("cost", "profile") and value is not None and isinstance(data.get("cost"), dict):
        for key in read_profile(value):
            data["cost"].pop(key, None)
    if path[0] == "sweep" and len(path) > 1:
        path = ("sweep", dotted(path[1:]))
    sets_something = value is not None and not (path[0] == "workers" and value == 0)
    parent: Any = data
    section = ""
    for depth, part in enumerate(path):
        _make_room(parent, path[: depth + 1])
        if isinstance(parent, dict) and sets_something:
            for rival in _REPLACES.get((section, part), ()):
                parent.pop(rival, None)
        section = part if isinstance(part, str) else section
        if depth == len(path) - 1:
            parent[part] = value
        elif parent[part] is None:
            parent[part] = [] if isinstance(path[depth + 1], int) else {}
        parent = parent[part]


def _is_synthetic(data: dict[str, Any]) -> bool:
    return isinstance(workload := data.get("workload"), dict) and workload.get("synthetic") is not None


def _make_room(parent: Any, path: KeyPath) -> None:
    part = path[-1]
    if isinstance(parent, dict) and isinstance(part, str):
        parent.setdefault(part, None)
    elif isinstance(parent, dict):
        raise BadKey(path[:-1], "is not a list, so it takes no index")
    elif not isinstance(parent, list):
        raise BadKey(path[:-1], "is a single value, with no keys under it")
    elif not isinstance(part, int) or part > len(parent):
        raise BadKey(path, f"`{dotted(path[:-1])}` is a list, so it needs an index from 0 to {len(parent)}")
    elif part == len(parent):
        parent.append(None)
