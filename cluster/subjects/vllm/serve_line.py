"""A `vllm serve` line as a mapping, and back. vLLM's own parser judges the names and values later."""

import copy
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

_SHORT = {
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "dpn": "data_parallel_rank",
    "dpr": "data_parallel_start_rank",
    "dpl": "data_parallel_size_local",
    "dpa": "data_parallel_address",
    "dpp": "data_parallel_rpc_port",
    "dpb": "data_parallel_backend",
    "dph": "data_parallel_hybrid_lb",
    "dpe": "data_parallel_external_lb",
    "dpm": "data_parallel_multi_port_external_lb",
    "asc": "api_server_count",
    "n": "nnodes",
    "r": "node_rank",
    "ep": "enable_expert_parallel",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "ac": "attention_config",
    "q": "quantization",
    "O": "optimization_level",
}
_FLAG = re.compile(r"--?(O|[A-Za-z][\w.+-]*)=?(.*)", re.DOTALL)
_VARIABLE = re.compile(r"([A-Z][A-Z0-9_]*)=(.*)", re.DOTALL)
_WORD = r"""(?:[^\s'"\\;&|]|\\.|'[^']*'|"(?:\\.|[^"\\])*")+"""
_TOKEN = re.compile(
    rf"(?P<comment>#.*)|(?P<output>(?:\d*|&)>+&?\s*{_WORD}|\|&?\s*tee(?:[ \t]+{_WORD})*)"
    rf"|(?P<end>[;&|]+)|{_WORD}|\S.*"  # the last is an open quote, for `shlex` to refuse
)
_END = ";"
_LAUNCH = re.compile(
    r"export|exec|env|nohup|(\S*/)?(python[\d.]*|vllm)|-[um]|(?P<server>serve|vllm\.entrypoints\.[\w.]*api_server)"
)
_SECRET = re.compile(r"api_key|hf_token|([A-Z0-9_]*_)?(TOKEN|\w*KEY|SECRET|PASS\w*|CREDENTIALS|PROXY)(_\w*)?")


def parse_line(line: str | Sequence[object]) -> dict[str, Any]:
    """Of a shell's text, or of its words as a manifest lists them. Variables that it sets keep their
    upper-case names. Raises `ValueError`."""
    found: dict[str, Any] = {}
    name, values, has_begun, has_ended = None, list[Any](), False, False
    for word in _words(line) if isinstance(line, str) else map(_text, line):
        launch = None if name else _LAUNCH.fullmatch(word)
        if word == _END:
            has_ended = has_begun
        elif has_ended or (name and word in ("export", "serve")):
            raise ValueError(f"{word.partition('=')[0]!r} follows the end of the command; give only one")
        elif launch:
            has_begun |= bool(launch["server"])
        elif flag := _FLAG.fullmatch(word):
            name, values, has_begun = flag[1], [_value(flag[2])] if flag[2] else [], True
        elif name:
            values.append(_value(word))
        elif variable := _VARIABLE.fullmatch(word):
            found[variable[1]] = variable[2]
        elif found.setdefault("model", word) != word:
            raise ValueError(f"{found['model']!r} and {word!r} both stand where the model's name goes")
        if name:
            _put(found, name, values[0] if len(values) == 1 else values or True)
    found = _without_secrets(found)
    if unset := re.search(r"""(\$|`)[^\s"]*""", json.dumps(found)):
        raise ValueError(f"write the value of {unset[0]} in its place")
    return found


def normal_names(args: Mapping[str, Any]) -> dict[str, Any]:
    """A mapping may spell its keys as flags."""
    found: dict[str, Any] = {}
    for name, value in args.items():
        _put(found, name.lstrip("-"), _value(value) if isinstance(value, str) else copy.deepcopy(value))
    return _without_secrets(found)


def flags(args: Mapping[str, Any]) -> Iterator[str]:
    for key, value in args.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            yield f"--{name}"
            for each in value if isinstance(value, list | tuple) else [value]:
                yield _text(each)


def _text(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict) else str(value)


def _words(text: str) -> Iterator[str]:
    """Without comments, and without where its output goes."""
    # YAML folds a line's end into a space, which leaves its backslash before that space.
    text = re.sub(r"\\(?=\s|$)", " ", text.strip())
    for token in _TOKEN.finditer(text):
        if token["comment"]:
            has_own_line = "\n" in text and not text[: token.start()].rpartition("\n")[2].strip()
            if not has_own_line and (flag := re.search(r"(?<=\s)--?[a-z][\w-]*", token[0])):
                raise ValueError(
                    f"a comment hides {flag[0]}. YAML's `>` joins lines, so write `|` in its place, and give "
                    "such a comment a line of its own"
                )
        elif not token["output"]:
            yield from [_END] if token["end"] else shlex.split(token[0])


def _without_secrets(args: dict[str, Any]) -> dict[str, Any]:
    """None of them reaches an engine, and a config is stored with each run and repro."""
    return {name: "REDACTED" if _SECRET.fullmatch(name) else value for name, value in args.items()}


def _put(found: dict[str, Any], flag: str, value: Any) -> None:
    if flag.endswith("+"):  # vLLM's way to write a list
        flag, value = flag[:-1], str(value).split(",")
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
