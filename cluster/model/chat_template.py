"""Renders a checkpoint's chat template with all that transformers gives one, and nothing more."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cluster.model.files import read_json


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes none of it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        settings = read_json(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # an older checkpoint
            settings |= read_json(folder / "special_tokens_map.json")
        self._tokens = _special_tokens(settings)
        self._texts = _texts(folder, settings.get("chat_template"))
        self._compiled: dict[str, Template] = {}

    def render(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Any] | None, variables: Mapping[str, Any]
    ) -> str:
        """`variables` are a request's `chat_template_kwargs`, such as `enable_thinking`."""
        tools = variables.get("tools") if tools is None else tools
        name = "tool_use" if tools is not None and "tool_use" in self._texts else "default"
        if not self._texts.get(name):
            raise ValueError("it has none; send a plain prompt")
        if name not in self._compiled:
            self._compiled[name] = _compile(self._texts[name])
        return self._compiled[name].render(
            {**self._tokens, "documents": None, **variables},
            messages=messages,
            tools=tools,
            add_generation_prompt=True,
        )


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(settings.get(key), dict):
            named |= settings[key]
    texts = {
        name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _texts(folder: Path, among_settings: Any) -> dict[str, str]:
    """By name. Files win over the settings."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: path.read_text(encoding="utf-8") for name, path in files.items()}
    if isinstance(among_settings, list):
        return {entry["name"]: entry["template"] for entry in among_settings}
    return among_settings if isinstance(among_settings, dict) else {"default": among_settings}


def _compile(text: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": lambda format: datetime.now().strftime(format)}
    return sandbox.from_string(text, globals=helpers)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
