"""The request bodies that the server accepts. A parameter that it would have to ignore is refused."""

import json
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from cluster.protocol.workload import Count, Label, Section, Token
from cluster.serve.errors import ApiError, invalid
from cluster.workload.chats import with_reasoning

# Clients send these unasked. At these values they change nothing.
_NEUTRAL: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "store": [False],
    "logit_bias": [{}],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "top_k": [0, -1],
    "min_p": [0],
    "skip_special_tokens": [True],
    "add_generation_prompt": [True],
    "tools": [[]],
    "tool_choice": ["none"],
    "response_format": [{"type": "text"}],
}

StopString = Annotated[str, Meta(min_length=1, max_length=256)]
TopCount = Annotated[int, Meta(ge=0, le=20)]


class StreamOptions(Section, frozen=True, kw_only=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Params(Section, frozen=True, kw_only=True):
    """What both routes take."""

    model: str | None = None
    max_tokens: Count | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    add_special_tokens: bool = False
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    stop: Annotated[tuple[StopString, ...], Meta(max_length=32)] = ()
    stop_token_ids: Annotated[tuple[Token, ...], Meta(max_length=256)] = ()
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_routed_experts: bool | None = None  # unset: as `_experts_from` decides
    routed_experts_prompt_start: Annotated[int, Meta(ge=0)] | None = None
    cache_salt: Label | None = None
    user: str = ""  # only a label

    @property
    def likeliest(self) -> int | None:
        """How many of the likeliest tokens to report. None asks for no log-probabilities at all."""
        raise NotImplementedError


class CompletionParams(Params, frozen=True, kw_only=True):
    prompt: str | tuple[Token, ...]
    max_tokens: Count | None = 16
    add_special_tokens: bool = True
    logprobs: TopCount | None = None

    @property
    def likeliest(self) -> int | None:
        return self.logprobs


class TextPart(Section, frozen=True, kw_only=True):
    type: Literal["text"]
    text: str


class ChatMessage(Section, frozen=True, kw_only=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart] | None = None  # an assistant may have only reasoned
    reasoning: str | None = None
    reasoning_content: str | None = None  # its older name
    name: str | None = None
    # The official client echoes these in a message that came from the assistant.
    annotations: tuple[Any, ...] = ()
    tool_calls: Annotated[tuple[Any, ...], Meta(max_length=0)] = ()

    def for_template(self) -> dict[str, str]:
        parts = (
            [self.content] if isinstance(self.content, str) else [part.text for part in self.content or ()]
        )
        role = "system" if self.role == "developer" else self.role  # its newer name, which few templates know
        message = {"role": role, "content": "\n".join(parts)} | ({"name": self.name} if self.name else {})
        reasoning = self.reasoning_content if self.reasoning is None else self.reasoning
        return message | (with_reasoning(reasoning) if reasoning is not None and role == "assistant" else {})


class ChatParams(Params, frozen=True, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


P = TypeVar("P", bound=Params)


def parse(body: bytes, kind: type[P]) -> P:
    try:
        fields = _without_nulls(msgspec.json.decode(body))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise invalid(None, f"the body is not valid JSON: {error}", "invalid_json") from None
    if not isinstance(fields, dict):
        raise invalid(None, "the body must be a JSON object", "invalid_json")
    _drop_neutral(fields, kind)
    _unify_spellings(fields)
    try:
        params = msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise _explained(error) from None
    if params.stream_options and not params.stream:
        raise invalid("stream_options", "needs `stream: true`")
    if isinstance(params, ChatParams):
        _check_chat(params)
    return params


def _check_chat(params: ChatParams) -> None:
    if params.top_logprobs and not params.logprobs:
        raise invalid("top_logprobs", "needs `logprobs: true`")
    if reserved := sorted(params.chat_template_kwargs.keys() & {"chat_template", "tokenize"}):
        raise invalid("chat_template_kwargs", f"cannot set {reserved[0]}")
    for number, message in enumerate(params.messages):
        if message.content is None and message.role != "assistant":
            raise invalid(f"messages[{number}]", "needs `content`")


def _without_nulls(value: Any) -> Any:
    """In this API, a null is a key left out."""
    if isinstance(value, dict):
        return {key: _without_nulls(entry) for key, entry in value.items() if entry is not None}
    return [_without_nulls(entry) for entry in value] if isinstance(value, list) else value


def _drop_neutral(fields: dict[str, Any], kind: type[Params]) -> None:
    if fields.get("logprobs") is False:  # by identity: 0 asks for the chosen token's
        del fields["logprobs"]
    for name in [name for name in fields if name not in kind.__struct_fields__]:
        neutral = _NEUTRAL.get(name, [])
        if fields.pop(name) not in neutral:
            but = f", except as {json.dumps(neutral[0])}" if neutral else ""
            raise invalid(name[:100], f"is not supported on this route{but}", "unsupported_parameter")


def _unify_spellings(fields: dict[str, Any]) -> None:
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    match fields.get("prompt"):
        case [str() | list() as only]:
            fields["prompt"] = only
        case [str() | list(), *_]:
            raise invalid("prompt", "a batch is not supported; send one a request", "unsupported_parameter")


def _explained(error: msgspec.ValidationError) -> ApiError:
    place = re.fullmatch(r"(.*) - at `\$\.([^`]*)`", str(error), re.DOTALL)
    return invalid(place[2], place[1]) if place else invalid(None, str(error))
