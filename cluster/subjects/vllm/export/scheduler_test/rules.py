"""The rules that a scheduler can break with no help from a worker, each as the end of a test."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from cluster.check.hand_offs import tokens_due
from cluster.protocol.results import HOST_TABLE, Violation
from cluster.subjects.export.pytest_file import fails_with
from cluster.subjects.vllm.export.scheduler_test.recording import Recording

_DEEPEST_TABLE = 4  # in attributes, from the connector


class Ending(NamedTuple):
    title: str  # of the test
    assertion: str
    fails_with: str
    state: str = ""  # a line for the fake worker's constructor
    watch: str = ""  # lines that it runs for each `request` of a step, which computes `start` to `end`
    calls: int | None = None  # how many of the recorded calls come first, if not all
    runs_on: bool = True  # for more steps, since a fix may change the step at which things happen


class Rule(NamedTuple):
    """`suspects` only saves running a test that cannot show the violation."""

    suspects: Callable[[Violation, Recording], object]
    ending: Callable[[Violation, Recording], Ending | None]


def suspected(violation: Violation, recordings: Mapping[str, Recording]) -> Iterator[tuple[Rule, str]]:
    """With the worker whose scheduler may have broken it."""
    for rule in _RULES:
        yield from ((rule, worker) for worker, each in recordings.items() if rule.suspects(violation, each))


def _struck(violation: Violation, recording: Recording, check: str) -> bool:
    return violation.check == check and violation.worker in (recording.worker, None)


def _survives(violation: Violation, recording: Recording) -> Ending:
    ending = _ends_every_request(violation, recording)
    return ending._replace(title="the_scheduler_does_not_raise", fails_with=fails_with(violation))


def _unless_busy(recording: Recording, claim: str, words: str) -> str:
    """What still waits for the worker is not the scheduler's fault."""
    pending = " or scheduler.connector.has_pending_push_work()" * bool(recording.scheduler.connector)
    return f"busy = worker.awaited(){pending}\nassert busy or {claim}, {words}"


def _ends_every_request(_: Violation, recording: Recording) -> Ending:
    words = "requests never end"
    assertion = _unless_busy(recording, "not scheduler.has_unfinished_requests()", f'"{words}"')
    return Ending("every_request_ends", assertion, words)


def _frees_every_block(_: Violation, recording: Recording) -> Ending:
    words = "blocks are never freed"
    assertion = _unless_busy(recording, "scheduler.kv_cache_manager.usage == 0", f'"{words}"')
    return Ending("every_block_is_freed", assertion, words)


def _forgets_ended_requests(violation: Violation, recording: Recording) -> Ending | None:
    path = _path_to(violation.rule.removeprefix(f"{HOST_TABLE}-"), recording.scheduler.connector)
    if path is None:
        return None
    words = "ended requests are kept for ever"
    assertion = f"table = {path}\n" + _unless_busy(recording, "not table", f'f"{words}: {{table}}"')
    return Ending("ended_requests_are_forgotten", assertion, words)


def _path_to(table: str, connector: Any) -> str | None:
    """To `Class.attribute`, if the scheduler half has it."""
    kind, _, attribute = table.partition(".")
    pending = deque([(connector, "scheduler.connector", 0)])
    while pending:
        owner, path, depth = pending.popleft()
        fields = {name: each for name, each in getattr(owner, "__dict__", {}).items() if name.isidentifier()}
        if type(owner).__name__ == kind and attribute in fields:
            return f"{path}.{attribute}"
        inner = {f".{name}": each for name, each in fields.items()}
        inner |= {f"[{at}]": each for at, each in enumerate(owner if isinstance(owner, list) else ())}
        pending += [(each, path + step, depth + 1) for step, each in inner.items() if depth < _DEEPEST_TABLE]
    return None


def _reads_no_null_block(violation: Violation, recording: Recording) -> Ending | None:
    layout = recording.layout
    if any(group.kind == "private_window" for group in layout.groups):  # a replay reads only that group
        return None
    at = next((at for at, each in enumerate(layout.groups) if each.kind == "window"), 0)
    window = layout.groups[at].window
    first = f"max(0, start - {window - 1})" if window else "0"
    watch = f"""\
table = self.scheduler.kv_cache_manager.get_block_ids(req_id)[{at}]
for position in range({first}, end):
    if table[position // {layout.block_size}] == 0:
        self.null_reads.append(position)"""
    words = "the null block is read at"
    return Ending(
        "attention_never_reads_the_null_block",
        f'assert not worker.null_reads, f"{words} {{worker.null_reads}}"',
        f"{words} [{violation.position}",
        "self.null_reads = []",
        watch,
    )


def _caches_only_computed_blocks(_: Violation, recording: Recording) -> Ending:
    words = "blocks are cached, though no step or load filled them"
    assertion = f"""\
ends = worker.ends + [(r, r.num_computed_tokens) for r in scheduler.requests.values()]
filled = {{h for r, end in ends for h in r.block_hashes[: end // {recording.scheduler.hash_block_size}]}}
blocks = scheduler.kv_cache_manager.block_pool.blocks
cached = {{get_block_hash(block.block_hash) for block in blocks if block.block_hash}}
assert cached <= filled, "{words}\""""
    return Ending(
        "only_computed_blocks_are_cached",
        assertion,
        words,
        "self.ends = []",
        "self.ends.append((request, end))",
        runs_on=False,
    )


def _uses_hand_off(violation: Violation, recording: Recording) -> Ending | None:
    if not (key := recording.request_for(violation.request, "do_remote_prefill")):
        return None
    due = tokens_due(recording.requests[key].prompt_tokens, recording.arguments["block_size"])
    words = "decode computes the prompt again"
    start = f'start = worker.starts.get("{recording.names[key]}", {due})'
    return Ending(
        "decode_uses_its_hand_off",
        f'{start}\nassert start >= {due}, f"{words}, from token {{start}}"',
        words,
        "self.starts = {}",
        "self.starts.setdefault(req_id, start)",
    )


def _freed_unsent(violation: Violation, recording: Recording) -> bool:
    key = recording.request_for(violation.request, "do_remote_decode")
    return violation.check in ("content", "outcome", "reuse") and bool(
        key and recording.requests[key].freed_unsent
    )


def _keeps_blocks_for_decode(violation: Violation, recording: Recording) -> Ending | None:
    key = recording.request_for(violation.request, "do_remote_decode")
    if not key or recording.requests[key].ended_at is None:
        return None
    words = "prefill frees the blocks before decode has them"
    assertion = f'assert "{recording.names[key]}" in worker.awaited(), "{words}"'
    calls = recording.requests[key].ended_at
    return Ending("prefill_keeps_its_blocks_for_decode", assertion, words, calls=calls, runs_on=False)


_RULES = (
    Rule(lambda v, r: _struck(v, r, "crash") and r.raised, _survives),
    Rule(_freed_unsent, _keeps_blocks_for_decode),
    Rule(lambda v, r: _struck(v, r, "progress") and not r.awaits_worker, _ends_every_request),
    Rule(lambda v, r: _struck(v, r, "leak") and v.rule.startswith(HOST_TABLE), _forgets_ended_requests),
    Rule(
        lambda v, r: _struck(v, r, "leak") and v.rule == "blocks" and not r.awaits_worker, _frees_every_block
    ),
    Rule(lambda v, r: _struck(v, r, "content") and v.block is None, _reads_no_null_block),
    Rule(lambda v, r: _struck(v, r, "publish") and v.rule == "cached-too-soon", _caches_only_computed_blocks),
    Rule(lambda v, r: _struck(v, r, "reuse") and not r.load_failed, _uses_hand_off),
)
