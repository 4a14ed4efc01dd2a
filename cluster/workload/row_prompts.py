"""The prompts in one row of a prompt file: text, a chat or token ids, behind any worked examples."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from cluster.config.text import shown
from cluster.protocol.errors import InputError
from cluster.protocol.workload import Shots, Workload
from cluster.workload.chats import Chat, chat_in, content_in, json_in, list_in, prompt_ends, text_in
from cluster.workload.formats import OTHER_PROMPT_COLUMNS, PROMPT_COLUMNS, USE_COLUMNS, Format, first_of
from cluster.workload.row import Row, column_key
from cluster.workload.rows import RowFile
from cluster.workload.unused import Unused

_CHAT_COLUMNS = ("messages", "conversations", "chat_messages", "conversation")
_SYSTEM_COLUMNS = ("system_prompt", "system", "prefix")
_TEMPLATE_VARIABLES = "chat_template_kwargs"


class Encoder(Protocol):
    def encode(self, text: str, /, add_special_tokens: bool = True) -> Sequence[int]: ...
    def encode_chat(
        self, messages: Chat, tools: list[Any] | None, /, *, variables: Mapping[str, Any] | None
    ) -> Sequence[int]: ...


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    columns: Sequence[str]  # what it was made from
    reply_tokens: int = 0  # of the reply on record
    reasoning_tokens: int = 0  # that went before that reply


class PromptReader:
    def __init__(self, workload: Workload, form: Format, encoder: Encoder) -> None:
        self._examples = _examples(workload.shots) if workload.shots else []
        self._turns, self._named, self._encoder = workload.turns, form.text, encoder
        self._columns = form.text or PROMPT_COLUMNS + OTHER_PROMPT_COLUMNS

    def column(self, row: Row) -> str | None:
        return first_of(self._columns, row.filled)

    def system(self, row: Row) -> dict[str, str]:
        """By column."""
        columns = [name for name in _SYSTEM_COLUMNS if isinstance(row.get(name), str | list)]
        named = set(map(column_key, self._named))
        return {
            name: content_in(row, name, row.get(name)) for name in columns if column_key(name) not in named
        }

    def why_not(self, row: Row) -> str | None:
        """ShareGPT has conversations that are empty, or cut off from their question."""
        column = self.column(row)
        if column and _is_chat(row, column) and all(each["role"] != "user" for each in chat_in(row, column)):
            return "chats with no message from the user"
        return None

    def prompts(self, row: Row, unused: Unused, has_its_system: bool) -> Iterator[Prompt]:
        """`has_its_system` says that the earlier turns, which will go in front, hold its system text."""
        if (column := self.column(row)) is None:
            found = ", ".join(row.filled) or "nothing"
            raise row.error(
                f"no value for any of {', '.join(self._columns)}; the row has {found[:200]}. {USE_COLUMNS}"
            )
        system = self.system(row)
        lead = "" if has_its_system else _joined(*system.values())
        if column == "prompt_token_ids":
            if self._examples:
                raise row.error("workload.shots cannot go before prompt_token_ids; give the prompt as text")
            yield Prompt(tuple(_token_ids(row)), [column])
        elif _is_chat(row, column):
            chat = [{"role": "system", "content": lead}] * bool(lead) + chat_in(row, column, unused)
            yield from self._of_chat(row, chat, [column, *system, "tools", _TEMPLATE_VARIABLES])
        else:
            parts = self._text_parts(row, column)
            if not (text := _joined(*parts.values())):
                raise row.error(f"{column} is empty")
            if self._examples:
                pairs = [*self._examples, (text, "")]
                text = "\n\n".join(f"Question: {q}\nAnswer: {a}" for q, a in pairs).rstrip(" ")
            yield Prompt(tuple(self._encoder.encode(_joined(lead, text))), [*parts, *system])

    def _text_parts(self, row: Row, column: str) -> dict[str, str]:
        """Dolly and SQuAD keep a passage in `context`, and Alpaca keeps one in `input`."""
        if self._named:
            return {
                name: text_in(row, name, row.get(name)) for name in self._named if row.get(name) is not None
            }
        names = [
            name for name in ("context", column, "input") if name == column or type(row.get(name)) is str
        ]
        return {name: text_in(row, name, row.get(name)) for name in names}

    def _of_chat(self, row: Row, chat: Chat, columns: list[str]) -> Iterator[Prompt]:
        ends, tools = prompt_ends(chat), list_in(row, "tools") if row.get("tools") else None
        variables = (
            json_in(row, _TEMPLATE_VARIABLES, dict, "mapping") if row.get(_TEMPLATE_VARIABLES) else None
        )
        shots = [
            {"role": role, "content": content}
            for example in self._examples
            for role, content in zip(("user", "assistant"), example, strict=True)
        ]
        for index in ends[: self._turns] if self._turns else ends[-1:]:
            reply = next((each for each in chat[index + 1 : index + 2] if each["role"] == "assistant"), {})
            messages = [*chat[: ends[0]], *shots, *chat[ends[0] : index + 1]]
            tokens = tuple(self._encoder.encode_chat(messages, tools, variables=variables))
            reasoning = reply.get("reasoning") or reply.get("thinking")
            yield Prompt(tokens, columns, self._count(reply.get("content")), self._count(reasoning))

    def _count(self, text: str | None) -> int:
        return len(self._encoder.encode(text, add_special_tokens=False)) if text else 0


def _joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def _is_chat(row: Row, column: str) -> bool:
    return column in _CHAT_COLUMNS or (column != "prompt_token_ids" and isinstance(row.get(column), list))


def _examples(shots: Shots) -> list[tuple[str, str]]:
    expected = "the columns question (or prompt) and answer"
    rows = list(islice(RowFile(Path(shots.file), lambda keys: "answer" in keys, expected), shots.count))
    if len(rows) < shots.count:
        raise InputError(
            f"{shots.file} holds {len(rows)} examples, but workload.shots.count is {shots.count}"
        )
    examples = []
    for row in rows:
        question, answer = row.get("question") or row.get("prompt"), row.get("answer")
        if question is None or answer is None:
            raise row.error(f"a worked example needs {expected}")
        examples.append((text_in(row, "question", question), text_in(row, "answer", str(answer))))
    return examples


def _token_ids(row: Row) -> list[int]:
    tokens = list_in(row, "prompt_token_ids")
    for token in tokens:
        if type(token) is not int or token < 0:
            raise row.error(f"prompt_token_ids must be whole numbers, at least 0, not {shown(token)}")
    return tokens
