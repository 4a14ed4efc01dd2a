"""Turns what vLLM's model runner launches into the compute lane's commands, from the runner's own inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from cluster.protocol import tags
from cluster.protocol.commands import Admitted, Chunk, Forward, Published, Zero
from cluster.protocol.layout import NO_BLOCK, Layout, Table
from cluster.protocol.outbox import Outbox
from cluster.protocol.tokens import ALPHABET
from cluster.subjects.hosted.lanes import CopyOwner, Lanes
from cluster.subjects.vllm.device import LayerPass, StateUpdate, StepPass, TensorDevice
from cluster.subjects.vllm.frontend import LiveRequest
from cluster.subjects.vllm.model.experts import choices
from cluster.subjects.vllm.model.shape import NULL_BLOCK
from cluster.subjects.vllm.model.tag_model import StepStates, TagMetadata
from cluster.subjects.vllm.private_groups import rebuilds, replay_end


class ComputeStream(Protocol):
    before_next: Callable[[], None] | None

    def launch(self, issue: Callable[[], None]) -> None: ...


@dataclass(slots=True)
class BatchRow:
    """A request's stay in the runner's batch."""

    run: int
    stamps: list[int] = field(default_factory=list)
    drafts: int = 0  # in its last chunk
    begun: bool = False  # whether the checks have seen a chunk of it
    dropped: tuple[int, ...] = ()  # see `Chunk`
    resumed: bool = False  # with its next piece, in the step being launched


class Launches:
    def __init__(
        self,
        layout: Layout,
        out: Outbox,
        lanes: Lanes,
        stream: ComputeStream,
        device: TensorDevice,
        attempts: Mapping[str, LiveRequest],
    ) -> None:
        self._layout, self._out, self._lanes = layout, out, lanes
        self._stream, self._device, self._attempts = stream, device, attempts
        self.batch: Any = None  # the runner's `InputBatch` for the step being launched
        self.notes: list[Published] = []  # for the checks, to follow the next step
        self.readers: dict[int | None, LiveRequest] = {}  # by block: whose step last used it
        self._rows: dict[str, BatchRow] = {}
        self._replay_ends: dict[str, int] = {}
        self._runs = 0
        self._ended_runs: list[int] = []

    def admit(self, new_request: Any) -> None:
        self._replay_ends[new_request.req_id] = replay_end(self._layout, new_request)
        if row := self._rows.get(new_request.req_id):
            row.resumed = True

    def drop(self, request_id: str) -> None:
        self._replay_ends.pop(request_id, None)
        self._end_run(request_id)
        if self.notes and (gone := self._attempts.get(request_id)):  # its steps so far only replayed
            self.notes = [note for note in self.notes if note.request.attempt != gone.request.attempt]

    def loaded(self, blocks: Sequence[int], owner: CopyOwner) -> None:
        """These no longer hold what an earlier request's step left in them."""
        for block in blocks:
            if (reader := self.readers.get(block)) and reader is not owner:
                reader.places.pop(block, None)

    def _end_run(self, request_id: str) -> None:
        if row := self._rows.pop(request_id, None):
            self._ended_runs.append(row.run)
            self._attempts[request_id].pulled = False

    def zero(
        self, blocks: list[int], owners: list[tuple[int, int]], kernel: Callable[[], None], rank: int = 0
    ) -> None:
        self.run(lambda op: Zero(op, tuple(blocks), tuple(owners), rank), lambda _: kernel())

    def run(self, command: Callable[[int], Zero], kernel: Callable[[int], None]) -> None:
        """Each is given the number of the operation."""

        def issue() -> None:
            op = self._out.next_op()
            self._device.zeroings.append(partial(kernel, op))
            self._lanes.compute(command(op))

        self._stream.launch(issue)

    def stamps_of_batch(self) -> list[tuple[str, Sequence[int]]]:
        return [(name, self._rows[name].stamps) for name in self.batch.req_ids]

    def begin(self, token_ids: list[int], positions: list[int]) -> None:
        batch, stamps = self.batch, []
        self._step, self._chunks = StepPass(), list[dict[str, Any]]()
        self._tables: list[list[Table]] = [[] for _ in self._layout.groups]
        bounds, guessed = batch.query_start_loc_np[: batch.num_reqs + 1], batch.num_draft_tokens_per_req
        for place, (low, high) in enumerate(pairwise(bounds.tolist())):
            request_id, start, tokens = batch.req_ids[place], positions[low], token_ids[low:high]
            drafts = 0 if guessed is None else int(guessed[place])
            joins = request_id not in self._rows or self._rows[request_id].resumed
            if drafts and joins:  # only padding, which vLLM rejects whatever it holds
                tokens[-drafts:] = [ALPHABET] * drafts
            chunk = self._chunk(request_id, start, tokens)
            row = self._rows[request_id]
            row.drafts, row.resumed = drafts, False
            sample = bool(start + len(tokens) >= batch.prefill_len_np[place])
            self._chunks.append(chunk | {"drafts": row.drafts, "sample": sample})
            stamps += row.stamps[start:]
        self._stamps, self._positions = np.array(stamps), np.array(positions[: len(stamps)])
        self._places = np.repeat(np.arange(batch.num_reqs), np.diff(bounds))  # each token's, in the batch

    def attend(self, group: int, layer: int, metadata: TagMetadata) -> None:
        size, shape = self._layout.block_size, self._layout.groups[group]
        ring = shape.kind == "ring"
        counts = [
            1 if ring else -(-(chunk["start"] + len(chunk["tokens"])) // size) for chunk in self._chunks
        ]
        rows = metadata.page_table[: len(counts), : max(counts)].tolist()
        self._tables[group] = [
            tuple([NO_BLOCK if block == NULL_BLOCK else block for block in row[:count]])
            for row, count in zip(rows, counts, strict=True)
        ]
        slots = metadata.slot_mapping.numpy()[: len(self._stamps)]
        if ring:  # the runner maps no slots for it
            slots = np.array(rows)[self._places, 0] * size + self._positions % size
        kept = slots >= 0
        if (shape.cacheable or ring) and any(self._replay_ends.values()):
            kept &= self._positions >= np.array([chunk["start"] for chunk in self._chunks])[self._places]
        blocks = [block for table in self._tables[group] for block in table if block != NO_BLOCK]
        written = self._stamps[kept] | tags.group_bits(group)
        self._step.layers.append(LayerPass(group, layer, slots[kept], written, blocks, not ring))
        self._step.groups |= dict.fromkeys(blocks, group)
        self._stream.before_next = self._cut

    def recur(self, group: int, layer: int, states: StepStates) -> None:
        """The runner has moved each state to the block where the step leaves it. To the checks, that block
        fills the request's table from the token before the step."""
        size, self._tables[group], newest = self._layout.block_size, [], []
        for chunk, block in zip(self._chunks, states.blocks, strict=True):
            first, end = max(0, chunk["start"] - 1) // size, chunk["start"] + len(chunk["tokens"])
            held = NO_BLOCK if block == NULL_BLOCK else block
            self._tables[group].append((NO_BLOCK,) * first + (held,) * (-(-end // size) - first))
            newest.append(len(chunk["tokens"]))
        ends = np.cumsum(newest)
        saved = {block: ends[row] - newest[row] + count for row, (count, block) in states.checkpoints.items()}
        written = self._stamps[np.array([*ends, *saved.values()]) - 1] | tags.group_bits(group)
        self._step.states[group] = StateUpdate([*states.blocks, *saved], states.reads, written)

    def experts(self) -> Any:
        return choices(self._stamps.tolist(), self._layout)

    def end(self) -> None:
        self._stream.before_next = None
        if not any(chunk["tokens"] for chunk in self._chunks):  # it only replays
            self._cut()
            return
        chunks = [
            Chunk(**chunk, tables=tables)
            for chunk, tables in zip(self._chunks, zip(*self._tables, strict=True), strict=True)
        ]
        attempts = [self._attempts[request_id] for request_id in self.batch.req_ids]
        for chunk, attempt in zip(chunks, attempts, strict=True):
            self.readers.update({block: attempt for table in chunk.tables for block in table})
        ended, self._ended_runs = tuple(self._ended_runs), []
        # A hit may be a whole prompt, which is one token more than the context of a chunk that only replays.
        hits = [
            Admitted(chunk.request.attempt, len(chunk.context) if chunk.tokens else self._replay_ends[name])
            for chunk, name in zip(chunks, self.batch.req_ids, strict=True)
            if chunk.context is not None
        ]
        notes, self.notes = self.notes, []
        self._stream.launch(partial(self._issue, self._step, chunks, attempts, ended, hits, notes))

    def _chunk(self, request_id: str, start: int, tokens: list[int]) -> dict[str, Any]:
        """It leaves out the tokens that are only replayed, which may be all."""
        attempt, row, context = self._attempts[request_id], self._rows.get(request_id), None
        request, namespace = attempt.request, attempt.request.tenant.namespace
        if row and request.pieces:
            row.dropped += tuple(row.stamps[start:])
        if row is None or not len(row.stamps) - row.drafts <= start <= len(row.stamps):
            self._end_run(request_id)
            attempt.places.clear()
            self._runs += 1
            row = self._rows[request_id] = BatchRow(self._runs, dropped=row.dropped if row else ())
            tags.extend_stamps(row.stamps, attempt.seen(start), namespace=namespace)
        del row.stamps[start:]
        tags.extend_stamps(row.stamps, tokens, namespace=namespace)
        if request.images:  # the slots get what the runner gave the model, and are held to what is due
            tokens = tags.with_due_images(tokens, attempt.seen(start + len(tokens))[start:])
        hit = 0 if row.begun else min(self._replay_ends.get(request_id, 0), len(attempt.tokens) - 1)
        replayed = min(max(0, hit - start), len(tokens))
        if not row.begun:
            context, row.begun = tuple(attempt.seen(max(start, hit))), replayed < len(tokens)
        return {
            "run": row.run,
            "request": attempt.request,
            "start": start + replayed,
            "tokens": tuple(tokens[replayed:]),
            "context": context,
            "dropped": row.dropped,
            "replay": bool(context) and rebuilds(self._layout, hit > 0, attempt.pulled),
            "partial_prompt": len(attempt.tokens) < len(attempt.request.prompt) + attempt.offset,
        }

    def _cut(self) -> None:
        """A connector uses the stream between two layers, so those so far go ahead as an operation of their
        own. It names no block, so `race` sees only a step's last part, and `content` all of it."""
        layers = [each for each in self._step.layers if each.may_run_early]
        self._step.layers = [each for each in self._step.layers if not each.may_run_early]
        self.zero([], [], partial(self._device.run_early, self._step, layers))

    def _issue(
        self,
        step: StepPass,
        chunks: list[Chunk],
        attempts: list[LiveRequest],
        ended: tuple[int, ...],
        hits: list[Admitted],
        notes: list[Published],
    ) -> None:
        for hit in hits:
            self._out.emit(hit)
        for chunk, attempt in zip(chunks, attempts, strict=True):
            for group, table in enumerate(chunk.tables):
                attempt.places.update({block: (group, entry) for entry, block in enumerate(table)})
        self._device.steps.append(step)
        self._out.counters["steps"] += 1
        layers = sum({1 << each.layer for each in step.layers})
        self._lanes.compute(Forward(self._out.next_op(), tuple(c for c in chunks if c.tokens), ended, layers))
        for note in notes:
            self._out.emit(note)
