"""Reads the text, lists and chat messages in a row's cells."""

import json
from contextlib import suppress
from typing import Any, TypeVar

from cluster.config.text import shown
from cluster.workload.row import Row, column_key
from cluster.workload.unused import Unused

MAX_PROMPT_CHARS = 8 << 20

_ROLES = (
    {role: role for role in ("system", "developer", "user", "assistant", "tool")}
    | {"human": "user"}
    | dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant")  # as ShareGPT names it
)

T = TypeVar("T")
Chat = list[dict[str, Any]]


def chat_in(row: Row, column: str, unused: Unused | None = None) -> Chat:
    """OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""
    chat = []
    for number, written in enumerate(list_in(row, column), 1):
        what = f"message {number} of {column}"
        pairs = written.items() if isinstance(written, dict) else ()
        given = {column_key(name): value for name, value in pairs if value is not None}
        if not given.keys() & {"role", "from"}:
            raise row.error(f"{what} needs `role` and `content`, or `from` and `value`")
        role = role_in(row, what, given.pop("role" if "role" in given else "from"))
        may_be_silent = given.get("toolcalls") or given.keys() & {"reasoning", "reasoningcontent", "thinking"}
        content = given.pop("content" if "content" in given else "value", "" if may_be_silent else None)
        message: dict[str, Any] = {"role": role, "content": content_in(row, what, content)}
        message |= {
            key: given.pop(column_key(key)) for key in ("tool_call_id", "name") if column_key(key) in given
        }
        if "thinking" in given:  # as gpt-oss's template reads it
            message["thinking"] = text_in(row, f"the thinking in {what}", given.pop("thinking"))
        reasoning = given.pop("reasoning" if "reasoning" in given else "reasoningcontent", None)
        if reasoning is not None:
            message |= with_reasoning(text_in(row, f"the reasoning in {what}", reasoning))
        if isinstance(given.get("toolcalls"), list) and (calls := given.pop("toolcalls")):
            message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        for name, value in pairs:
            if unused and column_key(name) in given:
                unused.add(f"{column}.{name}", value)
        chat.append(message)
    return chat


def role_in(row: Row, what: str, written: Any) -> str:
    if (role := text_in(row, f"the role in {what}", written).strip().lower()) not in _ROLES:
        raise row.error(f"{what} has the role {shown(role)}, which is none of {', '.join(_ROLES)}")
    return _ROLES[role]


def with_reasoning(reasoning: str) -> dict[str, str]:
    """Templates read it under either name, so vLLM gives them both."""
    return {"reasoning": reasoning, "reasoning_content": reasoning}


def prompt_ends(chat: Chat) -> list[int]:
    """The messages after which the model is asked: each of the user's, and the last of some tool results."""
    roles = [message["role"] for message in chat]
    return [
        index
        for index, (role, following) in enumerate(zip(roles, [*roles[1:], None], strict=False))
        if role == "user" or (role == "tool" and following not in ("tool", "user"))
    ]


def _with_parsed_arguments(call: Any) -> Any:
    """The API spells them as JSON text, and a chat template expects a mapping."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return call | {
            "function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
        }
    return call


def content_in(row: Row, what: str, content: Any) -> str:
    """Text, or a list of parts that each have some."""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "\n".join(text_in(row, f"each part of {what}", part.get("text")) for part in content)
    return text_in(row, what, content)


def text_in(row: Row, what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise row.error(f"{what} must be text, not {shown(value)}")
    if len(value) > MAX_PROMPT_CHARS:
        raise row.error(f"{what} is longer than the limit of {MAX_PROMPT_CHARS:,} characters")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise row.error(f"{what} holds half of a surrogate pair at character {error.start + 1}") from None
    return value


def list_in(row: Row, column: str) -> list[Any]:
    return json_in(row, column, list, "list")


def json_in(row: Row, column: str, kind: type[T], in_words: str) -> T:
    """A CSV cell holds it as JSON."""
    value = row.get(column)
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise row.error(f"{column} must be a JSON {in_words}, not {shown(value)}") from None
    if not isinstance(value, kind):
        raise row.error(f"{column} must be a {in_words}, not {shown(value)}")
    return value
