"""The device behind the real worker. What the model runner launches is carried out when its turn comes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, product
from typing import Any

import numpy as np

from cluster.protocol.device import Piece
from cluster.protocol.events import Sampled
from cluster.protocol.layout import Layout
from cluster.protocol.tags import ZERO, group_bits
from cluster.protocol.tokens import next_token
from cluster.subjects.vllm.model.kv_tensors import KvTensors
from cluster.subjects.vllm.model.state_tensors import StateTensors


@dataclass
class LayerPass:
    """One layer of one group in one step, as the runner's own slot mapping and block tables have it."""

    group: int
    layer: int
    slots: Any
    tags: Any
    blocks: list[int]
    may_run_early: bool = True  # a ring is checked before its step, so it waits for the step's end


@dataclass
class StateUpdate:
    """What the Mamba layers do in one step, for each request."""

    blocks: list[int]  # and after those, the blocks of any checkpoints
    reads: list[bool]  # otherwise the kernel starts from zero, whatever the block holds
    tags: Any


@dataclass
class StepPass:
    states: dict[int, StateUpdate] = field(default_factory=dict)  # by group
    groups: dict[int, int] = field(default_factory=dict)  # of attention's blocks
    layers: list[LayerPass] = field(default_factory=list)  # yet to run
    seen: dict[tuple[int, int], Any] = field(default_factory=dict)  # by layer and block, what ran early read


class TensorDevice:
    kv: KvTensors  # once the engine has allocated them
    states: dict[int, StateTensors]  # likewise, by group

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.zeroings: deque[Callable[[], None]] = deque()
        self.steps: deque[StepPass] = deque()
        self._unjudged: StepPass | None = None  # it has run, and its attention's reads are yet to be fetched

    def run_early(self, step: StepPass, layers: list[LayerPass]) -> None:
        """For a step that a connector cuts into layers."""
        for each in layers:
            kv = self.kv.groups[each.group][each.layer]
            kv.write(each.slots, each.tags)
            pages = kv.snapshot(each.blocks)
            step.seen.update(zip([(each.layer, block) for block in each.blocks], pages, strict=True))

    def zero(self, blocks: Sequence[int]) -> None:
        self.zeroings.popleft()()

    def replay(self, pieces: Sequence[Piece]) -> None:
        """Only a ring needs it. vLLM schedules a private window's replay as ordinary tokens."""
        size = self._layout.block_size
        for piece, (number, group) in product(pieces, enumerate(self._layout.groups)):
            if group.kind == "ring" and piece.stamps:
                first = max(0, piece.start - group.window + 1)
                slots = piece.tables[number][0] * size + np.arange(first, piece.start) % size
                written = np.array(piece.stamps[first : piece.start], np.int64) | group_bits(number)
                for layer in self.kv.groups[number]:
                    layer.write(slots, written)

    def forward(self, pieces: Sequence[Piece]) -> list[Sampled]:
        """The runner has sampled these same tokens already. They only tell the checks what a step gave."""
        step = self._unjudged = self.steps.popleft()
        for group, update in step.states.items():
            self.states[group].write(update.blocks, update.tags)
        for each in step.layers:
            self.kv.groups[each.group][each.layer].write(each.slots, each.tags)
        results = []
        for piece in pieces:
            end, seed = len(piece.tokens), piece.sampling.drawn_with
            places = range(end - piece.samples, end)
            tokens = tuple([next_token(piece.tokens[at], at + 1, seed) for at in places])
            results.append(Sampled(tokens, (0.0,) * len(tokens)))
        return results

    def launch(self, pieces: Sequence[Piece]) -> Callable[[], list[Sampled]]:
        return self.forward(pieces).copy

    def keep_drafts(self, pieces: Sequence[Piece]) -> None:
        raise AssertionError("vLLM picks among its drafts' states itself")

    def read_tags(self, blocks: Sequence[int]) -> Callable[[], list[list[int]]]:
        ran, self._unjudged = self._unjudged, None
        step = ran or self.steps[0]
        if not ran and step.states:  # states are judged before their step
            return list(self._read_states(step, blocks)).copy
        found = []
        for group, run in groupby(blocks, step.groups.__getitem__):
            mine = list(run)
            snapshots = [layer.snapshot(mine) for layer in self.kv.groups[group]]
            for layer, snapshot in enumerate(snapshots) if ran and step.seen else ():
                for place, block in enumerate(mine):
                    snapshot[place] = step.seen.get((layer, block), snapshot[place])
            found.append((group, snapshots))
        return lambda: [page for each in found for page in self.kv.decode(*each)]

    def _read_states(self, step: StepPass, blocks: Sequence[int]) -> Iterator[list[int]]:
        """`blocks` has one for each request, group after group."""
        for place, (group, update) in enumerate(sorted(step.states.items())):
            count = len(update.reads)
            tags = self.states[group].read(blocks[place * count : (place + 1) * count])
            for tag, reads in zip(tags, update.reads, strict=True):
                yield [tag if reads else ZERO] * self._layout.block_size

    def corrupt(self, block: int, slot: int, rank: int = 0) -> None:
        self.kv.groups[self.steps[0].groups.get(block, min(self.kv.groups))][0].damage(block, slot, rank)
