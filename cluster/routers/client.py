"""Talks HTTP to a router or a server, and reads a reply as an OpenAI client would."""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp

Json = dict[str, Any]
BROKEN = (aiohttp.ClientError, ConnectionError)

_PROBE_S = 10


@asynccontextmanager
async def http_request(method: str, url: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
    """On a connection of its own, with no time limit. Leaving early hangs up."""
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
        session.request(method, url, allow_redirects=False, **options) as response,
    ):
        yield response


async def is_ok(url: str) -> bool:
    try:
        async with http_request("GET", url, timeout=aiohttp.ClientTimeout(_PROBE_S)) as response:
            return response.status == 200
    except (*BROKEN, TimeoutError):
        return False


def object_in(data: bytes) -> Json:
    """Empty unless the bytes are a JSON object."""
    try:
        found = json.loads(data)
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


@dataclass
class Answer:
    """What a client makes of a reply."""

    texts: dict[Any, str] = field(default_factory=dict)  # by the choice's index
    finishes: dict[Any, str] = field(default_factory=dict)
    usage: tuple[Any, Any] | None = None  # the prompt's tokens, and the completion's
    error: str = ""


@dataclass
class Reply:
    status: int | None = None
    data: bytes = b""
    streamed: bool = False
    complete: bool = False  # its body came to a proper end

    def begin(self, response: aiohttp.ClientResponse) -> None:
        self.status, self.streamed = response.status, response.content_type == "text/event-stream"

    @property
    def events(self) -> list[Json]:
        lines = [line[5:] for line in self.data.splitlines() if line.startswith(b"data:")]
        return list(filter(None, map(object_in, lines if self.streamed else [self.data])))

    @property
    def has_done_mark(self) -> bool:
        return self.data.rstrip().endswith(b"[DONE]")

    @property
    def answer(self) -> Answer:
        answer = Answer()
        try:
            for event in self.events:
                _take(event, answer)
        except (AttributeError, TypeError):
            return Answer()  # it is not in the API's form, so it holds no text
        if self.status != 200 or not self.complete:
            body = "" if self.status == 200 else self.data[:200].decode(errors="replace")
            broken = "a broken connection" if self.status else "no reply"
            answer.error = f"HTTP {self.status} {body}".strip() if self.complete else broken
        return answer


def _take(event: Json, answer: Answer) -> None:
    if event.get("error"):
        answer.error = f"the error {json.dumps(event['error'])[:200]}"
    if usage := event.get("usage"):
        answer.usage = usage.get("prompt_tokens"), usage.get("completion_tokens")
    for choice in event.get("choices") or ():
        index, message = choice.get("index"), choice.get("message") or choice.get("delta") or {}
        text = choice.get("text") or message.get("content") or ""
        answer.texts[index] = answer.texts.get(index, "") + text
        if choice.get("finish_reason"):
            answer.finishes[index] = choice["finish_reason"]


async def post(
    url: str,
    body: Json,
    headers: Mapping[str, str] | None = None,
    reply: Reply | None = None,
    on_piece: Callable[[], None] = lambda: None,
) -> Reply:
    """A `reply` that is given is filled in piece by piece."""
    reply = reply or Reply()
    with suppress(*BROKEN):
        async with http_request("POST", url, json=body, headers=headers) as response:
            reply.begin(response)
            async for piece in response.content.iter_any():
                reply.data += piece
                on_piece()
            reply.complete = True
    return reply
