"""Leaves the `kv_transfer_params` of a call's choices to vLLM's API server, so that a fix there counts."""

from collections.abc import Sequence
from typing import Any

from cluster.subjects.vllm.calls import Call
from cluster.subjects.vllm.export.scripted_engine import Engine


def for_choice(number: int, of_call: dict[str, Any], prompts: int, n: int) -> dict[str, Any] | None:
    return Call("call", [[0]] * prompts, n, None, of_call).engine_request(number)[1]


def returned_by(prefill: Engine, names: Sequence[str], n: int) -> dict[str, Any]:
    """Those of the response. `names` are the call's requests, `n` for each prompt."""
    handoffs = {name: prefill.handoff(name) for name in names}
    call = Call("call", [[0]] * (len(names) // n), n, None, None)
    for name in filter(handoffs.__contains__, prefill.ended):  # in the order in which they ended
        call.finished(names.index(name), handoffs[name] or None)
    return call.returned() or {}
