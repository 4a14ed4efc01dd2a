"""Joins the ranks' forward passes into one, for a listener that knows nothing of ranks.

A pipeline stage's ranks wait for one another at each layer, as their collectives make them do. Each has built
its own batch, and all must have come to the same one.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cluster.standins.device.collectives import Meeting
from cluster.subjects.vllm.model.shards import dealing_of
from cluster.subjects.vllm.model.tag_model import PassListener, StepStates, TagMetadata


class JoinedPass:
    """Each call has what every rank of one stage was given, with the rank's runner."""

    def __init__(self, listener: PassListener, on_difference: Callable[[str], None]) -> None:
        self.listener, self._on_difference = listener, on_difference
        self._begun: Any = None  # by the first stage

    def begin(self, given: list[tuple[Any, Any]]) -> None:
        if given[0][0].is_first_pp_rank or self._begun is None:
            self._begun = given[0][1]
            self.listener.begin(*self._begun)
        self._compare(self._begun, given)

    def attend(self, given: list[tuple[Any, Any]]) -> None:
        runner, (group, layer, metadata) = given[0]
        dealing = dealing_of(runner)
        slots = [dealing.join(each.dcp_rank, call[2].slot_mapping.numpy()) for each, call in given]
        whole = np.max(slots, axis=0)
        holders = dealing.split(whole)[0]
        for (each, call), its_slots in zip(given, slots, strict=True):
            due = np.where(holders == each.dcp_rank, whole, -1)
            seen = [its_slots.tolist(), call[2].block_table.tolist()]
            self._compare([due.tolist(), metadata.block_table.tolist()], [(each, seen)])
        self.listener.attend(group, layer, replace(metadata, slot_mapping=torch.from_numpy(whole)))

    def recur(self, given: list[tuple[Any, Any]]) -> None:
        self._compare(given[0][1], given)
        self.listener.recur(*given[0][1])

    def end(self, given: list[tuple[Any, Any]]) -> None:
        if given[0][0].is_last_pp_rank:
            self._begun = None
            self.listener.end()

    def _compare(self, due: Any, given: list[tuple[Any, Any]]) -> None:
        for runner, seen in given:
            if seen != due:
                rank = runner.parallel_config.rank
                self._on_difference(
                    f"rank {rank} runs other tokens than rank 0, or runs them in other blocks"
                )


class RankPass:
    """Listens to one rank's model."""

    def __init__(self, joined: JoinedPass, stage: Meeting, rank: int, runner: Any) -> None:
        self._joined, self._stage, self._rank, self._runner = joined, stage, rank, runner

    def begin(self, token_ids: list[int], positions: list[int]) -> None:
        if context := self._runner.pcp_manager:  # each rank has a part of the batch
            token_ids, positions = context.restore_hidden_states(
                torch.tensor([token_ids, positions]).T
            ).T.tolist()
        self._meet(self._joined.begin, token_ids, positions)

    def attend(self, group: int, layer: int, metadata: TagMetadata) -> None:
        if self._runner.pcp_manager:
            metadata = _of_whole_batch(self._runner, group, metadata)
        self._meet(self._joined.attend, group, layer, metadata)

    def recur(self, group: int, layer: int, states: StepStates) -> None:
        self._meet(self._joined.recur, group, layer, states)

    def experts(self) -> torch.Tensor:
        return self._joined.listener.experts()

    def end(self) -> None:
        self._meet(self._joined.end)

    def _meet(self, then: Callable[[list[Any]], None], *call: Any) -> None:
        self._stage.meet(self._rank, (self._runner, call), then)


def _of_whole_batch(runner: Any, group: int, metadata: TagMetadata) -> TagMetadata:
    """Under prefill context parallelism a rank writes the KV of every rank's tokens, as it gathers them."""
    batch, gathered = runner.pcp_manager.global_batch, metadata.slot_mapping
    slots = torch.full([batch.num_tokens], -1)
    slots[runner.pcp_manager._padded_gather_idx[gathered >= 0]] = gathered[gathered >= 0]
    tables = runner.block_tables.gather_block_tables(batch.idx_mapping, batch.num_reqs)
    return replace(metadata, slot_mapping=slots, block_table=tables[group], kernel_blocks=1)


def whole_batch(runner: Any, batch: Any) -> Any:
    """Of which that runner's is a part, or all."""
    return runner.pcp_manager.global_batch if getattr(runner, "pcp_manager", None) else batch


def rank_passes(runners: list[Any], listener: PassListener, differ: Callable[[str], None]) -> list[Any]:
    """A listener for each runner's model."""
    if len(runners) == 1:
        return [listener]
    parallel, joined = runners[0].parallel_config, JoinedPass(listener, differ)
    width = parallel.world_size // parallel.pipeline_parallel_size
    stages = [Meeting(range(width)) for _ in runners[::width]]
    return [RankPass(joined, stages[rank // width], rank, runner) for rank, runner in enumerate(runners)]


def listen_to_ranks(runners: list[Any], listener: PassListener, differ: Callable[[str], None]) -> None:
    for runner, its_pass in zip(runners, rank_passes(runners, listener, differ), strict=True):
        runner.model.listen(its_pass)
