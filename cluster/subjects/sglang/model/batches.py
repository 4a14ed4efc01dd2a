"""A forward pass in kvrig's terms: what SGLang's batch asks for, and what the model answers."""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput

from cluster.protocol.tokens import next_token
from cluster.subjects.sglang.model.kv_layers import KvLayer


class Row(NamedTuple):
    """One request's share of a pass."""

    rid: str
    start: int
    fed: list[int]
    slots: list[list[int]]  # in each layer, for every position up to its end
    writes_its_row: bool  # its new KV goes to the slots that its row names

    @property
    def end(self) -> int:
        return self.start + len(self.fed)


def rows_of(runner: Any, batch: Any, layers: list[KvLayer]) -> list[Row]:
    """The tables are read now, and the KV when the pass runs."""
    for number in range(len(layers)):  # as attention does, which waits for the host tier
        runner.token_to_kv_pool.get_key_buffer(number)
    ends, fed = batch.seq_lens.tolist(), batch.input_ids.tolist()
    counts = batch.extend_seq_lens_cpu if batch.forward_mode.is_extend() else [1] * len(ends)
    table = runner.req_to_token_pool.req_to_token[batch.req_pool_indices, : max(ends)].long()
    written = batch.out_cache_loc if batch.out_cache_loc_virtual is None else batch.out_cache_loc_virtual
    ids, written = table.tolist(), written.tolist()
    slots = [layer.to_slots(table.flatten()).view_as(table).tolist() for layer in layers]
    rows, at = [], 0
    for place, (rid, end, count) in enumerate(zip(batch.rids, ends, counts, strict=True)):
        in_row = written[at : at + count] == ids[place][end - count : end]
        rows.append(
            Row(rid, end - count, fed[at : at + count], [each[place][:end] for each in slots], in_row)
        )
        at += count
    return rows


def output_of(rows: list[Row]) -> Any:
    """The tokens that the pass will sample stand for its logits."""
    return LogitsProcessorOutput(torch.tensor([[next_token(row.fed[-1], row.end)] for row in rows]))
