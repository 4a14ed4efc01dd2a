"""Attention in the drafter: it writes a tag into each slot, and checks those that earlier steps wrote.

The drafter's KV for a position depends on the next token too, so its tag is that of the next position.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from cluster.protocol.tags import POISON, ZERO, extend_stamps, group_bits, group_of, position_of
from cluster.standins.patching import after
from cluster.subjects.vllm.model.kv_tensors import LayerKv, tags_in
from cluster.subjects.vllm.model.rank_passes import rank_passes
from cluster.subjects.vllm.model.shards import dealing_of
from cluster.subjects.vllm.model.tag_model import TagMetadata

_DRAFTER_BITS = group_bits(6)  # no model has as many groups beside a drafter


class Misread(NamedTuple):
    request: str
    block: int
    position: int
    message: str


class DraftHost(Protocol):
    def drafting_for(self) -> list[tuple[str, Sequence[int]]]:
        """Each request of the step that has just been launched, with its stamps up to that step's end."""

    def launch_draft(self, layer: int, written: dict[int, str], kernel: Callable[[], list[Misread]]) -> None:
        """`written` has each block that the kernel writes, and for which request."""


class DraftPass:
    """A step's first pass takes the step's own tokens, and each later pass one guess for each request."""

    def __init__(self, host: DraftHost, layers: Sequence[LayerKv], block_size: int) -> None:
        self._host, self._size = host, block_size
        self._layers = {layer.number: layer for layer in layers}
        self._passes = 0  # in this step

    def step_began(self, *_: Any, **__: Any) -> None:
        self._passes = 0

    def begin(self, token_ids: list[int], positions: list[int]) -> None:
        self._tokens, self._positions = token_ids, positions

    def attend(self, group: int, layer: int, metadata: TagMetadata) -> None:
        rows, slots = self._host.drafting_for(), metadata.slot_mapping.numpy().copy()
        bounds = metadata.query_start_loc.tolist()[: len(rows) + 1]
        written, owners, reads = np.zeros(bounds[-1], np.int64), dict[int, str](), []
        for row, ((name, stamps), (low, high)) in enumerate(zip(rows, pairwise(bounds), strict=True)):
            for at in range(low, high):
                if not self._passes:
                    written[at] = _after(stamps, self._positions[at], self._tokens[at])
                if slots[at] >= 0:
                    owners[int(slots[at]) // self._size] = name
            if not self._passes:
                due = np.array(stamps[1 : self._positions[low] + 1], np.int64) | _DRAFTER_BITS
                reads.append((name, metadata.page_table[row].copy(), due))
        slots, written = slots[: bounds[-1]], written | _DRAFTER_BITS
        kernel = partial(self._run, self._layers[layer], slots[slots >= 0], written[slots >= 0], reads)
        self._host.launch_draft(layer, owners, kernel)

    def end(self) -> None:
        self._passes += 1

    def _run(self, kv: LayerKv, slots: Any, written: Any, reads: list[Any]) -> list[Misread]:
        kv.write(slots, written)
        found = []
        for name, table, due in reads:
            entries, offsets = np.divmod(np.arange(len(due)), self._size)
            held = tags_in(kv.read(table[entries] * self._size + offsets), kv.salts)
            for position in np.flatnonzero(held != due)[:1].tolist():
                block, what = int(table[entries[position]]), _in_words(int(held[position]), position)
                text = f"block {block}, slot {offsets[position]}: expected its KV for position {position}"
                found.append(Misread(name, block, position, f"{text}, found {what}"))
        return found


def _after(stamps: Sequence[int], position: int, token: int) -> int:
    known = list(stamps[: position + 1])
    extend_stamps(known, [token])
    return known[-1]


def _in_words(tag: int, position: int) -> str:
    if special := {ZERO: "zeros", POISON: "poison (never written)"}.get(tag):
        return special
    if tag == _DRAFTER_BITS:
        return "that of a guess"
    if tag < 0 or group_of(tag) != group_of(_DRAFTER_BITS):
        return "damaged KV"
    held = position_of(tag) - 1
    return "that of another prefix or next token" if held == position else f"KV for position {held}"


def listen_to_drafters(
    runners: list[Any], host: DraftHost, layers: Sequence[LayerKv], differ: Callable[[str], None]
) -> None:
    last = [each for each in runners if each.model.draft_layers]
    if not last:
        return
    dealing = dealing_of(last[0])
    listener = DraftPass(host, layers, dealing.block_size * dealing.shards)
    after(last[0], "prepare_inputs", listener.step_began)
    for runner, its_pass in zip(last, rank_passes(last, cast(Any, listener), differ), strict=True):
        runner.speculator.model.listen(its_pass)
