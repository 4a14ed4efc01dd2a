"""Turns text and chats into tokens, and tokens back into text."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from cluster.model.builtin import END_OF_TEXT
from cluster.model.describe import ModelInfo
from cluster.model.files import description_folder
from cluster.protocol.errors import InputError

if TYPE_CHECKING:
    from cluster.model.chat_template import ChatTemplate

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None
Variables = Mapping[str, Any] | None  # for the chat template


class Tokenizer(Protocol):
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The text as it is, with the start token if the model adds one."""

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are left out, and a broken character reads as U+FFFD."""

    def encode_chat(
        self,
        messages: Messages,
        tools: Tools = None,
        add_special_tokens: bool = False,
        variables: Variables = None,
    ) -> list[int]:
        """Up to where the assistant's answer begins. A template writes its own start token."""


def load_tokenizer(info: ModelInfo) -> Tokenizer:
    return ByteTokenizer() if info.builtin else CheckpointTokenizer(info.source)


class ByteTokenizer:
    """The built-in models read UTF-8 bytes."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(_utf8(text))

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < END_OF_TEXT).decode(errors="replace")

    def encode_chat(
        self,
        messages: Messages,
        tools: Tools = None,
        add_special_tokens: bool = False,
        variables: Variables = None,
    ) -> list[int]:
        turns = f"tools: {json.dumps(tools)}\n" if tools else ""
        for message in messages:
            calls = json.dumps(message["tool_calls"]) if message.get("tool_calls") else ""
            reasoning = message.get("reasoning") or message.get("thinking") or ""
            turns += f"{message['role']}: {reasoning}{message['content']}{calls}\n"
        return self.encode(f"{turns}assistant: ")


class CheckpointTokenizer:
    """A checkpoint's `tokenizer.json` and chat template. Without the file, prompts must be token ids."""

    def __init__(self, source: str) -> None:
        import tokenizers

        self._source = source
        self._tokenizer: Any = None
        self._folder = folder = description_folder(source)
        if (path := folder / "tokenizer.json").exists():
            try:
                self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
            except Exception as error:  # the library raises nothing narrower
                raise InputError(f"{path}: cannot be read as a tokenizer: {error}") from None
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens))) if self._tokenizer else ""

    def encode_chat(
        self,
        messages: Messages,
        tools: Tools = None,
        add_special_tokens: bool = False,
        variables: Variables = None,
    ) -> list[int]:
        try:
            text = self._template.render(messages, tools, variables or {})
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"model {self._source}: cannot apply its chat template: {error}") from None
        return self.encode(text, add_special_tokens)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self._tokenizer is None:
            raise InputError(f"model {self._source}: it has no tokenizer.json, so prompts must be token ids")
        _utf8(text)
        # Unlike `encode`, this lets go of the GIL: a server must not stand still for one long prompt.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    @cached_property
    def _template(self) -> "ChatTemplate":
        from cluster.model.chat_template import ChatTemplate  # jinja2 is slow to import

        return ChatTemplate(self._folder)


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text has half of a surrogate pair at character {error.start}") from None
