"""Attention in an exported test. Each slot gets a tag of its prefix, and each read is checked."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from cluster.protocol.tags import extend_stamps, group_bits, with_due_images
from cluster.standins.patching import after, around
from cluster.standins.scripted import WRONG, ScriptedHost, Work
from cluster.subjects.vllm.model.draft_pass import Misread, listen_to_drafters
from cluster.subjects.vllm.model.engine import runners_of
from cluster.subjects.vllm.model.experts import ROUTERS
from cluster.subjects.vllm.model.kv_tensors import kv_tensors_of
from cluster.subjects.vllm.model.rank_passes import listen_to_ranks, whole_batch
from cluster.subjects.vllm.model.state_tensors import state_tensors_of


class CheckedPass:
    """A step is one kernel, unless a connector uses the stream between two of its layers."""

    def __init__(
        self, host: ScriptedHost, core: Any, tokens: dict[str, list[int]], namespaces: dict[str, int]
    ) -> None:
        self.first_positions: dict[str, int] = {}  # by request: where its first step began
        self._namespaces = namespaces
        self._host, self._scheduler, self._tokens = host, core.scheduler, tokens
        self._settings = core.vllm_config.model_config.hf_config
        self._size = core.vllm_config.cache_config.block_size
        self._size *= core.vllm_config.parallel_config.decode_context_parallel_size
        first, *_ = runners = runners_of(core)
        self._kv, self._states = kv_tensors_of(runners), state_tensors_of(runners)
        self._groups = first.model.groups
        self._kernel, self._actions = Work("", host, [], []), list[Callable[[], None]]()
        self._step, self._dropped = 0, dict[str, int]()  # by request: the last step whose token vLLM drops
        after(
            first,
            "prepare_inputs",
            lambda batch, *_, **__: setattr(self, "_batch", whole_batch(first, batch)),
        )
        after(core.scheduler, "_handle_invalid_blocks", self._forgive)
        listen_to_ranks(runners, self, WRONG.append)
        listen_to_drafters(runners, self, self._kv.drafter, WRONG.append)
        for rank, runner in enumerate(runners):
            if runner.kv_block_zeroer:
                around(runner.kv_block_zeroer, "zero_block_ids", partial(self._zero, rank))

    _batch: Any

    def begin(self, token_ids: list[int], positions: list[int]) -> None:
        self._step += 1
        self._chunks = []  # each request's name, first position, place in the batch and stamps
        bounds = self._batch.query_start_loc_np[: self._batch.num_reqs + 1].tolist()
        for name, (low, high) in zip(self._batch.req_ids, pairwise(bounds), strict=False):
            self.first_positions.setdefault(name, positions[low])
            stamps: list[int] = []
            given = token_ids[low:high]
            if given != with_due_images(given, self._tokens[name][positions[low] :]):
                WRONG.append(f"{name}: the step from token {positions[low]} has a wrong image embedding")
            extend_stamps(
                stamps,
                self._tokens[name][: positions[low]] + given,
                namespace=self._namespaces[name],
            )
            self._chunks.append((name, positions[low], low, np.array(stamps)))

    def attend(self, group: int, layer: int, metadata: Any) -> None:
        """What a ring holds is not checked."""
        shape, size, checks, kv = self._groups[group], self._size, [], self._kv.groups[group][layer]
        for row, (name, start, low, stamps) in enumerate(self._chunks if shape["kind"] != "ring" else ()):
            tags, replay = stamps | group_bits(group), self._scheduler.requests[name].replay_start
            first_new, oldest = start, replay
            if shape["kind"] != "private_window":  # a replay leaves the other groups as they are
                first_new, oldest = max(start, replay and replay + self._scheduler.prefix_replay_tokens), 0
            slots = metadata.slot_mapping.numpy()[low + first_new - start : low + len(tags) - start].copy()
            self._actions.append(partial(kv.write, slots[slots >= 0], tags[first_new:][slots >= 0]))
            oldest = max(oldest, first_new - shape["window"] + 1 if shape["window"] else 0)
            read = np.arange(oldest, len(tags) * (first_new < len(tags)))
            blocks = metadata.page_table[row].take(read // size, mode="clip")
            label = f"{name}, layer {layer} of group {group}, in the step from token {start}"
            checks.append(partial(self._check, self._step, label, kv, blocks, read, tags[read]))
            self._kernel.reads += self._pages(layer, blocks)
            self._kernel.writes += self._pages(layer, slots[slots >= 0] // size)
        self._actions += checks
        self._host.streams.default.before_next = self.end

    def recur(self, group: int, layer: int, states: Any) -> None:
        for block, (name, start, _, stamps) in zip(states.blocks, self._chunks, strict=True):
            self._kernel.writes += self._pages(layer, [block])
            if not layer:  # one update serves every layer
                self._actions.append(
                    partial(self._advance, group, name, block, start, stamps | group_bits(group))
                )
        for row, (count, block) in states.checkpoints.items():
            _, start, _, stamps = self._chunks[row]
            saved = stamps[[start + count - 1]] | group_bits(group)
            self._actions.append(partial(self._states[group].write, [block], saved))

    def experts(self) -> torch.Tensor:
        count = sum(len(stamps) - start for _, start, _, stamps in self._chunks)
        return torch.zeros(ROUTERS, count, self._settings.num_experts_per_tok, dtype=torch.int32)

    def end(self) -> None:
        kernel, actions = self._kernel, self._actions
        self._kernel, self._actions = Work("", self._host, [], []), []
        self._host.streams.default.before_next = None
        kernel.what = f"the forward pass of {', '.join(name for name, *_ in self._chunks)}"
        self._host.launch_on_stream(kernel, actions)

    def drafting_for(self) -> list[tuple[str, Sequence[int]]]:
        return [(name, stamps.tolist()) for name, _, _, stamps in self._chunks]

    def launch_draft(self, layer: int, written: dict[int, str], kernel: Callable[[], list[Misread]]) -> None:
        def run(step: int) -> None:
            found = [each for each in kernel() if step > self._dropped.get(each.request, 0)]
            WRONG.extend(f"{each.request}, in its drafter: {each.message}" for each in found)

        work = Work("the drafter's pass", self._host, [], self._pages(layer, list(written)))
        self._host.launch_on_stream(work, [partial(run, self._step)])

    def _zero(self, rank: int, zero: Callable[[list[int]], None], blocks: list[int]) -> None:
        pages = [each.page(block) for each in self._kv.regions() if each.rank == rank for block in blocks]
        self._host.launch_on_stream(
            Work("the zeroing of new blocks", self._host, [], pages), [partial(zero, list(blocks))]
        )

    def _pages(self, layer: int, blocks: Any) -> list[range]:
        regions = [region for region in self._kv.regions() if region.layer == layer]
        return [region.page(block) for region in regions for block in np.unique(blocks).tolist()]

    def _check(self, step: int, label: str, kv: Any, blocks: Any, read: Any, tags: Any) -> None:
        bad = kv.differ(blocks * self._size + read % self._size, tags)
        if bad.any() and step > self._dropped.get(label.partition(",")[0], 0):
            where = f"from position {read[bad][0]} in block {blocks[bad][0]}"
            WRONG.append(f"{label}: {bad.sum()} of {len(read)} slots are wrong, {where}")

    def _advance(self, group: int, name: str, block: int, start: int, tags: Any) -> None:
        if start and self._states[group].read([block]) != [tags[start - 1]]:
            WRONG.append(f"{name}: the state in block {block} is not that of the first {start} tokens")
        self._states[group].write([block], tags[-1:])

    def _forgive(self, dropped: set[str], *_: object) -> None:
        """A step may read the blocks of its own failed load, since the scheduler drops what it sampled."""
        self._dropped |= dict.fromkeys(dropped, self._step)
        WRONG[:] = [line for line in WRONG if line.partition(",")[0] not in dropped]
