"""Sends a prompt in pieces, by the code of vLLM's `AsyncLLM` that takes streaming input.

Only what lies around that code is replaced: the pieces are tokens already, and kvrig steps its task.
"""

import types
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vllm.engine.protocol import StreamingInput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from cluster.protocol.messages import Request
from cluster.protocol.tokens import ALPHABET
from cluster.standins.patching import nothing

_ANSWERS: dict[str, dict[str, Any]] = {
    "length": {"max_tokens": 1},
    # Whatever is sampled stops it, but the scheduler cannot know that, and may have a further step in flight.
    "stop": {"max_tokens": 2, "stop_token_ids": list(range(ALPHABET))},
}


class _Client(AsyncLLM):  # type: ignore[misc]
    def __init__(self, add: Callable[..., None]) -> None:
        self._add = add
        self.vllm_config = self.model_config = self.engine_core = self._dp_lora_manager = self
        self.input_processor = SimpleNamespace(process_inputs=_request, assign_request_id=nothing)
        self.output_processor = SimpleNamespace(has_request=lambda _: True, add_request=nothing)

    def __getattr__(self, option: str) -> Any:
        """Every option of the server is off."""
        return None

    __del__ = _run_output_handler = nothing

    async def _done(self, *_: Any) -> None:
        pass

    get_supported_tasks = ensure_loaded = _done

    async def add_request_async(self, request: Any) -> None:
        prompt = request.prompt
        self._add(
            prompt["prompt_token_ids"],
            request.params,
            images=prompt.get("images", ()),
            resumable=request.resumable,
        )


def _request(resumable: bool = False, **fields: Any) -> Any:
    return SimpleNamespace(resumable=resumable, prompt_embeds=None, **fields)


@types.coroutine
def _gap(ms: float) -> Generator[float, None, None]:
    yield ms


async def _pieces(request: Request, sampling: Any) -> AsyncIterator[Any]:
    bounds = [0, *[piece.end for piece in request.pieces], len(request.prompt)]
    for (start, end), piece in zip(pairwise(bounds), [*request.pieces, None], strict=True):
        images = tuple((name, at - start, length) for name, at, length in request.images if start <= at < end)
        prompt = {"type": "token", "prompt_token_ids": list(request.prompt[start:end]), "images": images}
        answer = piece and SamplingParams(
            temperature=sampling.temperature, seed=sampling.seed, **_ANSWERS[piece.finish]
        )
        yield StreamingInput(prompt, answer)
        if piece and piece.gap_ms:
            await _gap(piece.gap_ms)


class Session:
    """`add` is given each engine request: the pieces, and then the one that says that no more will come."""

    def __init__(self, request: Request, sampling: Any, add: Callable[..., None]) -> None:
        self.unanswered = len(request.pieces)  # of those before the last, whose answers the client drops
        with mock.patch("asyncio.create_task") as create_task, suppress(StopIteration):
            _Client(add)._add_streaming_input_request("", _pieces(request, sampling), sampling).send(None)
        self._task = create_task.call_args.args[0]

    def send_more(self) -> float | None:
        """Returns the milliseconds until the next piece is due, if there is one."""
        with suppress(StopIteration):
            return float(self._task.send(None))
        return None
