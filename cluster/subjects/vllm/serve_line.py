"""A `vllm serve` line as a mapping, and back. vLLM's own parser judges the names and values later."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

_SHORT = {
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "ep": "enable_expert_parallel",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "ac": "attention_config",
    "q": "quantization",
    "O": "optimization_level",
}
_FLAG = re.compile(r"--?(O|[A-Za-z][\w.+-]*)=?(.*)", re.DOTALL)
_VARIABLE = re.compile(r"([A-Z][A-Z0-9_]*)=(.*)", re.DOTALL)


def parse_line(text: str) -> dict[str, Any]:
    """Variables that the line sets keep their upper-case names. Raises `ValueError`."""
    if unset := re.search(r"\$\S*", text := re.sub(r"(?m)^\s*#.*", "", text)):
        raise ValueError(f"write the value of {unset[0]} in its place")
    # YAML folds a line's end into a space, which leaves its backslash before that space.
    words = shlex.split(re.sub(r"\\\s", " ", text), comments=True)
    found: dict[str, Any] = {}
    name, values = None, list[Any]()
    for word in words:
        if flag := _FLAG.fullmatch(word):
            name, values = flag[1], [_value(flag[2])] if flag[2] else []
        elif name:
            values.append(_value(word))
        elif variable := _VARIABLE.fullmatch(word):
            found[variable[1]] = variable[2]
        elif word not in ("export", "exec", "vllm", "serve") and found.setdefault("model", word) != word:
            raise ValueError(f"{found['model']!r} and {word!r} both stand where the model's name goes")
        if name:
            _put(found, name, values[0] if len(values) == 1 else values or True)
    return found


def normal_names(args: Mapping[str, Any]) -> dict[str, Any]:
    """A mapping may spell its keys as flags."""
    found: dict[str, Any] = {}
    for name, value in args.items():
        _put(found, name.lstrip("-"), _value(value) if isinstance(value, str) else value)
    return found


def flags(args: Mapping[str, Any]) -> Iterator[str]:
    for key, value in args.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            yield f"--{name}"
            for each in value if isinstance(value, list | tuple) else [value]:
                yield json.dumps(each) if isinstance(each, dict) else str(each)


def _put(found: dict[str, Any], flag: str, value: Any) -> None:
    first, *inner = flag.split(".")
    name = _SHORT.get(first, first.replace("-", "_"))
    if name.startswith("no_") and value is True:
        name, value = name.removeprefix("no_"), False
    *parents, last = name, *inner
    for key in parents:
        if not isinstance(found := found.setdefault(key, {}), dict):
            raise ValueError(f"--{flag} sets a part of {key}, which has no parts")
    found[last] = value


def _value(word: str) -> Any:
    with suppress(ValueError):
        return json.loads(word)
    return word
