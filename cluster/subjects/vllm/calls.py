"""Fans out a call with several prompts or choices, and merges its answer, by vLLM's own API server.

Only what lies around that code is replaced: the prompts are tokens already, and no engine is behind it.
"""

from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.v1.engine.parallel_sampling import ParentRequest

from cluster.protocol.tags import MAX_POSITIONS


class _Server(OpenAIServingCompletion):  # type: ignore[misc]
    def __init__(self) -> None:
        self.sent: list[tuple[str, Any]] = []  # to the engine: each prompt's id and `SamplingParams`
        self.engine_client = SimpleNamespace(generate=self._generate, errored=False)
        self.model_config = SimpleNamespace(max_model_len=MAX_POSITIONS)
        self.models = SimpleNamespace(model_name=lambda _: "")
        self.renderer = SimpleNamespace(tokenizer=None)
        self.default_sampling_params: dict[str, Any] = {}

    def __getattr__(self, option: str) -> Any:
        """Every option of the server is off."""
        return None

    async def render_completion_request(self, request: Any, *_: Any, **__: Any) -> list[Any]:
        return [{"type": "token", "prompt_token_ids": prompt} for prompt in request.prompt]

    def _extract_prompt_len(self, prompt: Any) -> int:
        return len(prompt["prompt_token_ids"])

    def _maybe_get_adapters(self, *_: Any, **__: Any) -> None:
        pass

    def _generate(self, prompt: Any, sampling: Any, request_id: str, **_: Any) -> None:
        self.sent.append((request_id, sampling))


class Call:
    """One request to `/v1/completions`, on one worker."""

    def __init__(
        self,
        name: str,
        prompts: Sequence[Sequence[int]],
        n: int,
        seed: int | None,
        kv_transfer_params: dict[str, Any] | None,
    ) -> None:
        self._server, self._n = _Server(), n
        self._body = CompletionRequest(
            prompt=[list(prompt) for prompt in prompts],
            n=n,
            max_tokens=1,
            seed=seed,
            request_id=name,
            kv_transfer_params=kv_transfer_params,
        )
        streamed = self._body.model_copy(update={"stream": True})  # which returns without awaiting an answer
        with suppress(StopIteration):
            self._server._create_completion(streamed).send(None)
        self._parents = [
            ParentRequest(SimpleNamespace(request_id=each, external_req_id=each, params=sampling))
            for each, sampling in self._server.sent
        ]
        self._children = [
            parent.get_child_info(index) if n > 1 else (parent.request_id, parent.sampling_params)
            for parent in self._parents
            for index in range(n)
        ]
        self._answers: dict[int, Any] = {}  # by prompt

    def engine_request(self, number: int) -> tuple[str, dict[str, Any] | None]:
        """A choice's id, less the random digits, and its `kv_transfer_params`."""
        name, sampling = self._children[number]
        return name, (sampling.extra_args or {}).get("kv_transfer_params")

    def seed(self, number: int) -> int | None:
        seed: int | None = self._children[number][1].seed
        return seed

    def finished(self, number: int, kv_transfer_params: dict[str, Any] | None) -> None:
        prompt, index = divmod(number, self._n)
        output = CompletionOutput(index, "", [0], None, None, finish_reason="length")
        parent = self._parents[prompt]
        outputs, last = parent.get_outputs(self._children[number][0], output)
        if last:
            self._answers[prompt] = RequestOutput(
                parent.request_id, "", [0], None, outputs, True, kv_transfer_params=kv_transfer_params
            )

    def returned(self) -> dict[str, Any] | None:
        """The `kv_transfer_params` of the response, once every choice has finished."""
        answers = [self._answers[prompt] for prompt in range(len(self._parents))]
        response = self._server.request_output_to_completion_response(
            answers, self._body, self._body.request_id, 0, "", None, SimpleNamespace()
        )
        params: dict[str, Any] | None = response.kv_transfer_params
        return params
