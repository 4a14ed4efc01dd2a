"""The tag model's n-gram drafter. vLLM schedules, verifies and rolls back its guesses with its own code."""

from typing import Any

import torch

from cluster.protocol.tokens import ALPHABET, next_token
from cluster.standins.patching import assign

_WRONG_EVERY = 3  # positions


def guess(token: int, position: int) -> int:
    """At the token in that position, from the one before it."""
    return (next_token(token, position) + (position % _WRONG_EVERY == 0)) % ALPHABET


def propose(speculator: Any, input_batch: Any, *_: Any, **__: Any) -> torch.Tensor:
    """In place of `NgramGPUSpeculator.propose`, whose kernels Triton's interpreter cannot run."""
    states, drafts = speculator.req_states, []
    for row in input_batch.idx_mapping[: input_batch.num_reqs].tolist():
        length = min(int(states.total_len.gpu[row]), states.max_model_len)  # a session may have outgrown it
        guesses = [int(states.all_token_ids.gpu[row, length - 1])]
        for position in range(length, length + speculator.num_speculative_steps):
            guesses.append(guess(guesses[-1], position))
        drafts.append(guesses[1:])
    return torch.tensor(drafts)


def install_drafter() -> None:
    assign({"vllm.v1.worker.gpu.spec_decode.ngram.speculator:NgramGPUSpeculator.propose": propose})
