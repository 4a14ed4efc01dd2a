"""The JSON of a completion or a chat completion, whole or in chunks."""

import base64
import io
import secrets
import time
from typing import Any

import numpy as np

from cluster.driver.experiment import Experiment
from cluster.serve import logprobs
from cluster.serve.answer import Answer, Delta
from cluster.serve.params import ChatParams, Params, StreamOptions

Json = dict[str, Any]


class Formatter:
    """Renders one answer's deltas in order. An answer that is not streamed is a single delta."""

    def __init__(self, experiment: Experiment, params: Params, answer: Answer) -> None:
        self.streamed = params.stream
        self._params = params
        self._options = params.stream_options or StreamOptions()
        self._answer = answer
        self._expert_shape = experiment.layout.expert_shape
        self._chat = isinstance(params, ChatParams)
        self._tokenizer = experiment.tokenizer
        self._output_tokens = self._characters = 0
        chat_object = "chat.completion.chunk" if self.streamed else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{answer.request}-{secrets.token_hex(8)}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": experiment.config.model,
        }

    def render(self, delta: Delta) -> Json:
        first = not self._output_tokens
        self._output_tokens += len(delta.tokens)
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._chat:
            role = {"role": "assistant"} if first else {}
            choice["delta" if self.streamed else "message"] = role | {"content": delta.text}
        else:
            choice["text"] = delta.text
        if self._params.likeliest is not None and self._chat:
            choice["logprobs"] = logprobs.for_chat(delta, self._tokenizer)
        elif self._params.likeliest is not None:
            choice["logprobs"] = logprobs.for_completion(delta, self._tokenizer, self._characters)
        self._characters += len(delta.text)
        if self._params.return_token_ids:
            choice["token_ids"] = delta.tokens
        if delta.finish_reason and (start := self._answer.item.experts_from) is not None:
            choice["routed_experts"] = self._routed_experts(start)
        body: Json = {**self._head, "choices": [choice]}
        if first and self._params.return_token_ids:  # where vLLM puts them
            (body if self._chat else choice)["prompt_token_ids"] = self._answer.item.prompt
        if not self.streamed or self._options.continuous_usage_stats:
            body["usage"] = self._usage()
        return body

    def closing_chunks(self) -> list[Json]:
        return [{**self._head, "choices": [], "usage": self._usage()}] if self._options.include_usage else []

    def _usage(self) -> Json:
        prompt, output = len(self._answer.item.prompt), self._output_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": self._answer.cached_tokens},
        }

    def _routed_experts(self, start: int) -> str:
        """A `.npy` file in base64, as vLLM sends it. Tokens past a stop string may have left rows too."""
        assert self._expert_shape
        rows = np.frombuffer(bytes(self._answer.experts), np.int16).reshape(-1, *self._expert_shape)
        computed = self._usage()["total_tokens"] - 1
        file = io.BytesIO()
        np.save(file, rows[: computed - start])
        return base64.b64encode(file.getvalue()).decode()
