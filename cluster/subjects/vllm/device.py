"""The device behind the real worker. What the model runner launches is carried out when its turn comes."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from cluster.protocol.device import Piece
from cluster.protocol.events import Sampled
from cluster.protocol.layout import Layout
from cluster.protocol.tags import ZERO, group_bits
from cluster.protocol.tokens import next_token
from cluster.subjects.vllm.model.kv_tensors import KvTensors
from cluster.subjects.vllm.model.shape import LAYERS_PER_GROUP
from cluster.subjects.vllm.model.state_tensors import StateTensors


@dataclass
class LayerPass:
    """One layer of one group in one step, as the runner's own slot mapping and block tables have it."""

    layer: int
    slots: Any
    tags: Any
    blocks: list[int]
    may_run_early: bool = True  # a ring is checked before its step, so it waits for the step's end


@dataclass
class StateUpdate:
    """What the Mamba layers do in one step, for each request."""

    blocks: list[int]
    reads: list[bool]  # otherwise the kernel starts from zero, whatever the block holds
    tags: Any


@dataclass
class StepPass:
    states: StateUpdate | None = None
    layers: list[LayerPass] = field(default_factory=list)  # yet to run
    seen: dict[tuple[int, int], Any] = field(default_factory=dict)  # by layer and block, what ran early read


class TensorDevice:
    kv: KvTensors  # once the engine has allocated them
    states: StateTensors  # likewise, with Mamba layers

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.zeroings: deque[Callable[[], None]] = deque()
        self.steps: deque[StepPass] = deque()
        self._seen: dict[tuple[int, int], Any] = {}
        self._step_has_run = False  # and its attention's reads are yet to be judged

    def run_early(self, step: StepPass, layers: list[LayerPass]) -> None:
        """For a step that a connector cuts into layers."""
        for each in layers:
            self.kv.write(each.layer, each.slots, each.tags)
            pages = self.kv.snapshot(each.layer, each.blocks)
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
                for layer in range(LAYERS_PER_GROUP):
                    self.kv.write(layer, slots, written)

    def forward(self, pieces: Sequence[Piece]) -> list[Sampled]:
        """The runner has sampled these same tokens already. They only tell the checks what a step gave."""
        step = self.steps.popleft()
        self._seen, self._step_has_run = step.seen, True
        if step.states:
            self.states.write(step.states.blocks, step.states.tags)
        for each in step.layers:
            self.kv.write(each.layer, each.slots, each.tags)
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
        ran, self._step_has_run = self._step_has_run, False
        if not ran and self.steps and (update := self.steps[0].states):  # states are judged before their step
            found = zip(self.states.read(blocks), update.reads, strict=True)
            return [[tag if reads else ZERO] * self._layout.block_size for tag, reads in found].copy
        snapshots = [self.kv.snapshot(layer, blocks) for layer in range(LAYERS_PER_GROUP)]
        seen, self._seen = self._seen, {}
        for layer, snapshot in enumerate(snapshots) if seen else ():
            for place, block in enumerate(blocks):
                snapshot[place] = seen.get((layer, block), snapshot[place])
        return lambda: self.kv.decode(snapshots)

    def corrupt(self, block: int, slot: int, rank: int = 0) -> None:
        self.kv.damage(block, slot, rank)
