"""The compute lane's half of a worker: finds each chunk's true position, runs it and checks its reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from cluster.check.reads import READS, Reads, StepReads
from cluster.protocol.commands import PENDING, Chunk, Forward
from cluster.protocol.device import Device, Piece
from cluster.protocol.events import ComputeDone, Sampled
from cluster.protocol.layout import Layout
from cluster.protocol.results import Violation
from cluster.protocol.tags import as_seen, extend_stamps


@dataclass(slots=True)
class Run:
    tokens: list[int]  # whose KV is in memory
    stamps: list[int] | None
    reads: Reads | None
    head_slice: int = 0
    namespace: int = 0
    sampled: int = PENDING


class Executor:
    """It knows a step's outcome before the scheduler does, which is what lets two steps be in flight."""

    def __init__(self, layout: Layout, device: Device, checks: bool, unzeroed: Sequence[str] = ()) -> None:
        self._layout, self._device, self._checks = layout, device, checks
        self._unzeroed, self._has_state = unzeroed, layout.has_state
        self._runs: dict[int, Run] = {}
        self._holes: tuple[Violation, ...] = ()  # that kept a step from running
        self._judged_before = [n for n, group in enumerate(layout.groups) if READS[group.kind].before_pass]
        self._judged_after = [n for n in range(len(layout.groups)) if n not in self._judged_before]

    def forward(self, step: Forward) -> ComputeDone:
        if self._holes:  # this step would start from tokens that the other never gave
            return ComputeDone(step.op, violations=self._holes)
        for ended in step.ended:
            self._runs.pop(ended, None)
        runs = [self._runs.get(chunk.run) or self._begin(chunk) for chunk in step.chunks]
        pieces = [_resolve(run, chunk) for run, chunk in zip(runs, step.chunks, strict=True)]
        if self._checks:
            readers = [(run.reads, piece) for run, piece in zip(runs, pieces, strict=True) if run.reads]
            before, after = StepReads(readers, self._judged_before), StepReads(readers, self._judged_after)
            if holes := before.holes + after.holes:
                self._holes = tuple(holes)
                return ComputeDone(step.op, violations=self._holes)
            self._prepare(step, pieces)
            tags_before = self._device.read_tags(before.blocks) if before.blocks else list
            finish = self._device.launch(pieces)
            tags_after = self._device.read_tags(after.blocks) if after.blocks else list
            results = finish()
            violations = before.judge(tags_before()) + after.judge(tags_after())
        else:
            self._prepare(step, pieces)
            results, violations = self._device.forward(pieces), []
        for place, (run, chunk) in enumerate(zip(runs, step.chunks, strict=True)):
            if chunk.drafts:
                results[place] = _accept_drafts(run, chunk, results[place])
            if chunk.sample:
                run.sampled = results[place].tokens[-1]
        if self._has_state and any(chunk.drafts for chunk in step.chunks):
            self._device.keep_drafts(pieces)
        return ComputeDone(step.op, tuple(results), tuple(violations))

    def _begin(self, chunk: Chunk) -> Run:
        assert chunk.context is not None, "a run's first chunk carries its context"
        stamps: list[int] | None = [] if self._checks or chunk.experts else None  # simulated rows need them
        reads = Reads(self._layout, stamps, self._unzeroed) if self._checks and stamps is not None else None
        namespace = chunk.request.tenant.namespace
        if reads and chunk.partial_prompt:
            whole: list[int] = []
            tokens = as_seen([*chunk.request.prompt, *chunk.request.output], chunk.request.images)
            extend_stamps(whole, tokens, namespace=namespace)
            reads.drafts.update(whole)
        if reads:
            reads.drafts.update(chunk.dropped)
        run = self._runs[chunk.run] = Run(list(chunk.context), stamps, reads, chunk.head_slice, namespace)
        return run

    def _prepare(self, step: Forward, pieces: list[Piece]) -> None:
        chunks = step.chunks
        special = [(chunk, pieces[n]) for n, chunk in enumerate(chunks) if chunk.replay or chunk.corrupt]
        if replays := [piece for chunk, piece in special if chunk.replay]:
            self._device.replay(replays)
        for chunk, piece in special:
            if chunk.corrupt:
                self._corrupt(piece, len(chunk.request.prompt) - 1, chunk.corrupt_rank or 0)

    def _corrupt(self, piece: Piece, last_loaded: int, rank: int) -> None:
        """Damage the prompt's last slot in the group that looks back furthest, or its oldest one in reach."""
        whole = self._layout.max_context
        reach = [2 if group.kind == "recurrent" else group.window or whole for group in self._layout.groups]
        group, size = reach.index(max(reach)), self._layout.block_size
        position = max(last_loaded, min(piece.start - reach[group] + 1, piece.start - 1))
        table = piece.tables[group]
        self._device.corrupt(table[position // size % len(table)], position % size, rank)


def _resolve(run: Run, chunk: Chunk) -> Piece:
    tokens, stamps, request = run.tokens, run.stamps, chunk.request
    start = len(tokens)
    assert chunk.start - chunk.unsure <= start <= chunk.start, f"request {request.id} skips or repeats tokens"
    tokens += chunk.tokens
    if tokens[start] == PENDING:
        tokens[start] = run.sampled
    if stamps is not None:
        extend_stamps(stamps, tokens[len(stamps) :], run.head_slice, run.namespace)
    samples = chunk.drafts + 1 if chunk.sample else 0
    return Piece(request.id, tokens, start, chunk.tables, samples, request.sampling, stamps, chunk.experts)


def _accept_drafts(run: Run, chunk: Chunk, result: Sampled) -> Sampled:
    """A draft holds if it is what the model sampled there anyway, so drafts never change the output."""
    held = 0
    while held < chunk.drafts and chunk.tokens[held - chunk.drafts] == result.tokens[held]:
        held += 1
    keep = len(run.tokens) - chunk.drafts + held
    del run.tokens[keep:]
    if run.stamps:
        if run.reads:
            run.reads.drafts.update(run.stamps[keep:])
        del run.stamps[keep:]
    return Sampled(
        result.tokens[: held + 1], result.logprobs[: held + 1], result.experts, result.top[: held + 1]
    )
