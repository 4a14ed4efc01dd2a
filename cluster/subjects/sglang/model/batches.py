"""A forward pass in kvrig's terms: what SGLang's batch asks for, and what the model answers."""

import zlib
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput

from cluster.protocol.tokens import ALPHABET, next_token
from cluster.subjects.sglang.model.kv_layers import KvLayer

_MISS_EVERY = 4  # positions: where the drafter guesses wrong


class Row(NamedTuple):
    """One request's share of a pass."""

    rid: str
    start: int
    fed: list[int]
    slots: list[list[int]]  # in each layer, for every position up to its end
    writes_its_row: bool  # its new KV goes to the slots that its row names
    drafts: int  # how many of its last tokens are guesses, which the model verifies
    guesses_from: int | None  # in a pass in which the drafter guesses: the first position that is not settled
    hidden: list[float]  # the state that a drafter is given for its first position

    @property
    def end(self) -> int:
        return self.start + len(self.fed)

    @property
    def kept(self) -> list[int]:
        """Its tokens, less the drafts that the model rejects."""
        count = len(self.fed) - self.drafts
        while count < len(self.fed) and self.fed[count] == next_token(
            self.fed[count - 1], self.start + count
        ):
            count += 1
        return self.fed[:count]


def rows_of(runner: Any, batch: Any, layers: list[KvLayer]) -> list[Row]:
    """The tables are read now, and the KV when the pass runs."""
    for number in range(len(layers)):  # as attention does, which waits for the host tier
        runner.token_to_kv_pool.get_key_buffer(number)
    fed, positions, mode = batch.input_ids.tolist(), batch.positions.tolist(), batch.forward_mode
    even = mode.is_decode() or mode.is_target_verify()
    counts = [len(fed) // len(batch.rids)] * len(batch.rids) if even else batch.extend_seq_lens_cpu
    table = runner.req_to_token_pool.req_to_token[batch.req_pool_indices, : max(positions) + 1].long()
    written = batch.out_cache_loc if batch.out_cache_loc_virtual is None else batch.out_cache_loc_virtual
    ids, written = table.tolist(), written.tolist()
    slots = [layer.to_slots(table.flatten()).view_as(table).tolist() for layer in layers]
    rows, at, is_drafter = [], 0, runner.is_draft_worker
    for place, (rid, count) in enumerate(zip(batch.rids, counts, strict=True)):
        start, end = positions[at], positions[at] + count
        row = Row(
            rid,
            start,
            fed[at : at + count],
            [each[place][:end] for each in slots],
            writes_its_row=written[at : at + count] == ids[place][start:end],
            drafts=count - 1 if mode.is_target_verify() else 0,
            guesses_from=int(batch.seq_lens[place]) if is_drafter and mode.is_decode() else None,
            hidden=batch.spec_info.hidden_states[at].tolist() if is_drafter else [],
        )
        rows.append(row)
        at += count
    return rows


def hidden_state(rid: str, position: int, token: int) -> list[float]:
    """It says whose it is, in numbers that every type of float keeps exactly."""
    digest = zlib.crc32(f"{rid} {position} {token}".encode())
    return [float(digest >> shift & 15) for shift in range(0, 32, 4)]


def output_of(runner: Any, batch: Any, rows: list[Row]) -> Any:
    """A drafter is fed each token a position early, and guesses the one after it."""
    shift = int(runner.is_draft_worker)
    every = [[(row.rid, at, token) for at, token in enumerate(row.fed, row.start + shift)] for row in rows]
    whole, last = [each for row in every for each in row], [row[-1] for row in every]
    sampled = (
        whole if batch.forward_mode.is_target_verify() or batch.forward_mode.is_draft_extend_v2() else last
    )
    tokens = [next_token(token, at + 1) + (shift and not at % _MISS_EVERY) for _, at, token in sampled]
    output = LogitsProcessorOutput(torch.eye(ALPHABET)[torch.tensor(tokens) % ALPHABET])
    if batch.capture_hidden_mode.need_capture():
        states = [hidden_state(*each) for each in (whole if batch.capture_hidden_mode.is_full() else last)]
        output.hidden_states = torch.tensor(states, dtype=runner.dtype)
    return output
