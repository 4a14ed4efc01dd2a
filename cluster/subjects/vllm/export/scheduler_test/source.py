"""Puts a short test together: a real scheduler, a worker that keeps its contract, and one rule."""

from collections.abc import Callable, Iterator, Sequence
from textwrap import indent
from typing import Any

import vllm
from vllm.v1.outputs import ModelRunnerOutput

from cluster.protocol.config import Config
from cluster.protocol.subject import Replay, ShortTest
from cluster.subjects.export.script import fold
from cluster.subjects.vllm.defaults import max_model_len
from cluster.subjects.vllm.export.scheduler_test.literals import (
    Code,
    Literals,
    NoLiteral,
    after_text,
    call,
    lines_of,
)
from cluster.subjects.vllm.export.scheduler_test.recording import Call, Recording, record
from cluster.subjects.vllm.export.scheduler_test.rules import Ending, suspected
from cluster.subjects.vllm.export.scheduler_test.set_up import set_up

_CALLED = {
    "step": "worker.step",
    "schedule": "worker.schedule",
    "update_from_output": "worker.update",
    "finish_requests": "scheduler.finish_requests",
    "reset_prefix_cache": "scheduler.reset_prefix_cache",
    "refused_reset": "scheduler.reset_prefix_cache",
    "evict_blocks": "scheduler.kv_cache_manager.evict_blocks",
}
_IMPORTS = {
    "vllm": ["SamplingParams"],
    "vllm.utils.hashing": ["sha256"],
    "vllm.v1.core.kv_cache_utils": ["get_request_block_hasher", "init_none_hash", "get_block_hash"],
    "vllm.v1.outputs": ["KVConnectorOutput", "ModelRunnerOutput"],
    "vllm.v1.request": ["Request", "RequestStatus"],
}
_WORKER = '''\
class FakeWorker:
    """Samples the given tokens, and reports only transfers that are awaited."""

    def __init__(self, scheduler):
{state}
        init_none_hash(sha256)

    def add(self, req_id, prompt, answer=(), max_tokens=1, stop=(), kv=None, **more):
        sampling = SamplingParams(max_tokens=max_tokens, stop_token_ids=list(stop))
        sampling.extra_args = {{"kv_transfer_params": kv}}
        more["block_hasher"] = get_request_block_hasher({hash_block_size}, sha256)
        self.answers.setdefault(req_id, iter(answer))
        self.scheduler.add_request(Request(req_id, prompt, sampling, None, **more))

{steps}
    def awaited(self):
        held = {{
            req_id for req_id, r in self.scheduler.requests.items()
            if r.is_finished() or r.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        }}
        return held - self.scheduler.finished_recving_kv_req_ids
'''
_SCHEDULE = """\
output, sampled = self.scheduler.schedule(), {}
for req_id in output.num_scheduled_tokens:
    request, answer = self.scheduler.requests[req_id], self.answers[req_id]
    sampled[req_id] = [] if request.is_prefill_chunk else [next(answer, 0)]
"""
_UPDATE = """\
for name in reports.keys() & {{"finished_recving", "finished_sending"}}:
    reports[name] &= self.awaited()
{result}
result.kv_connector_output = KVConnectorOutput(**reports)
self.scheduler.update_from_output(output, result)
"""
_BOUNDS = """\
end = request.num_computed_tokens
start = end - output.num_scheduled_tokens[req_id]
"""


def short_test(config: Config, replay_of: Callable[[Config], Replay]) -> ShortTest | None:
    recordings, (violation, *_) = record(replay_of(config))
    for rule, worker in suspected(violation, recordings):
        if (ending := rule.ending(violation, recordings[worker])) is None:
            continue

        def on_scenario(other: Config, rule: Any = rule, worker: str = worker) -> str | None:
            recording = record(replay_of(other))[0].get(worker)
            ending = recording and rule.ending(violation, recording)
            return _source(recording, ending, other) if recording and ending else None

        source = _source(recordings[worker], ending, config)
        return ShortTest(source, ending.fails_with, on_scenario) if source else None
    return None


def _source(recording: Recording, ending: Ending, config: Config) -> str | None:
    literals, calls = Literals(recording.names), _whole_steps(recording.calls[: ending.calls])
    while ending.runs_on and calls and calls[-1] in (Call("step", {}), Call("schedule", {})):
        calls.pop()
    overlaps = any(each.method in ("schedule", "update_from_output") for each in calls)
    try:
        built = _text(set_up(recording, literals, max_model_len(config)))
        script = _script(calls, recording, ending, literals)
    except NoLiteral:
        return None
    code = f"""\
def create_scheduler(tmp_path):
{built}


{_worker(recording, ending, overlaps)}

def test_{ending.title}(tmp_path):
    scheduler = create_scheduler(tmp_path)
    worker = FakeWorker(scheduler)
{script}
{indent(ending.assertion, "    ")}
"""
    for module, names in _IMPORTS.items():
        for name in names:
            if name in code:
                literals.name(module, name)
    head = [f'"""Fails on vLLM {vllm.__version__}. It needs no GPU, no weights and no network."""', ""]
    head += ["import json", *["from contextlib import suppress"] * ("with suppress(" in script)]
    head += ["from unittest.mock import Mock", ""]
    head += [*["import torch", ""] * literals.uses_torch, *literals.imports()]
    return "\n".join(head) + f"\n\n\n{code}"


def _text(statements: Iterator[Code]) -> str:
    return "\n".join(line for each in statements for line in lines_of(each, 4))


def _worker(recording: Recording, ending: Ending, overlaps: bool) -> str:
    """If steps overlap, the halves of a step are methods of their own."""
    result = "result = ModelRunnerOutput([*sampled], sampled_token_ids=[*sampled.values()])"
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # before 0.34
        result = "rows = {req_id: row for row, req_id in enumerate(sampled)}\n"
        result += "result = ModelRunnerOutput([*sampled], req_id_to_index=rows)\n"
        result += "result.sampled_token_ids = [*sampled.values()]"
    schedule = _SCHEDULE + (indent(f"{_BOUNDS}{ending.watch}\n", "    ") if ending.watch else "")
    update = _UPDATE.format(result=result)
    state = ["self.scheduler, self.answers = scheduler, {}", *filter(None, [ending.state])]
    methods = {"step(self, **reports)": schedule + update}
    if overlaps:
        state.append("self.in_flight = []")
        methods = {
            "schedule(self)": f"{schedule}self.in_flight.append((output, sampled))\n",
            "update(self, **reports)": f"output, sampled = self.in_flight.pop(0)\n{update}",
            "step(self, **reports)": "self.schedule()\nself.update(**reports)\n",
        }
    return _WORKER.format(
        state=indent("\n".join(state), " " * 8),
        hash_block_size=recording.scheduler.hash_block_size,
        steps="\n".join(f"    def {head}:\n{indent(body, ' ' * 8)}" for head, body in methods.items()),
    )


def _script(calls: list[Call], recording: Recording, ending: Ending, literals: Literals) -> str:
    added = [each.arguments for each in calls if each.method == "add_request"]
    shared = _shared_params([each["params"] for each in added if each["params"]])
    blocks = [_block(after_text("kv = ", literals.of(shared)))] * bool(shared)
    answers = {key: each.answer for key, each in recording.requests.items()}
    for method, arguments in calls:
        if method == "add_request":
            block = _block(_add(literals, shared, answers.pop(arguments["req_id"], []), **arguments))
        else:
            block = _block(call(_CALLED[method], **literals.each(arguments)))
        if method == "refused_reset":
            block = f"with suppress(RuntimeError):\n{indent(block, '    ')}"
        blocks.append(block)
    lines = [
        f"    {each}".replace("\n", "\n        " if each[0] == " " else "\n    ") for each in fold(blocks)
    ]
    if ending.runs_on:
        budget = recording.scheduler.max_num_scheduled_tokens
        steps = sum(each["max_tokens"] + len(each["prompt"]) // budget for each in added)
        lines += [f"    for _ in range({100 * (1 + steps // 20)}):", "        worker.step()"]
    return "\n".join(lines)


def _block(statement: Code) -> str:
    return "\n".join(lines_of(statement, 4))[4:].replace("\n    ", "\n")


def _whole_steps(calls: Sequence[Call]) -> list[Call]:
    merged: list[Call] = []
    for each in calls:
        if each.method == "update_from_output" and merged and merged[-1].method == "schedule":
            merged[-1] = Call("step", each.arguments)
        else:
            merged.append(each)
    return merged


def _shared_params(params: list[dict[str, Any]]) -> dict[str, Any]:
    if len(params) < 2:
        return {}
    return {key: value for key, value in params[0].items() if all((key, value) in p.items() for p in params)}


def _add(
    literals: Literals,
    shared: dict[str, Any],
    answer: list[int],
    req_id: str,
    prompt: list[int],
    max_tokens: int,
    params: dict[str, Any] | None,
    **more: Any,
) -> Code:
    given = {"answer": answer, "max_tokens": max_tokens * (max_tokens > 1), **more}
    keywords = literals.each({name: value for name, value in given.items() if value})
    if params:
        own = literals.of({key: value for key, value in params.items() if key not in shared})
        keywords["kv"] = after_text("kv | " * bool(shared), own)
    return call("worker.add", literals.of(req_id), literals.of(prompt), **keywords)
