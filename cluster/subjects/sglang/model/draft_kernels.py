"""Stand-ins for the kernels of EAGLE's bookkeeping, where each request's drafts form one chain."""

from collections.abc import Callable
from typing import Any

import torch


def _build_chain(
    parents: Any, best: Any, lengths: Any, mask: Any, positions: Any, own: Any, following: Any, *_: object
) -> None:
    """Each draft follows the one before it, and has no sibling."""
    width = own.shape[1]
    positions.copy_((lengths[:, None] + torch.arange(width)).flatten())
    own.copy_(torch.arange(own.numel()).view_as(own))
    following[:, :-1] = torch.arange(1, width)


def _verify_chain(
    predicts: Any, accept_index: Any, accept_token_num: Any, candidates: Any, target_predict: Any, **_: object
) -> None:
    """A draft holds if those before it do, and the model would have sampled it."""
    width = candidates.shape[1]
    held = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    kept = torch.arange(width) <= held[:, None]
    accept_token_num.copy_(held)
    accept_index.copy_(torch.arange(kept.numel()).view_as(kept).where(kept, -1))
    predicts.copy_(target_predict.flatten().where(kept.flatten(), predicts))


def _take_last_tokens(accepted: Any, counts: Any, last: Any, stride: int) -> None:
    last.copy_(accepted.view(-1, stride).gather(1, counts.long()[:, None] - 1)[:, 0])


def _places(rows: Any, starts: Any, ends: Any) -> tuple[Any, Any]:
    """The row and the column of each entry in those stretches of the request table."""
    spans = zip(starts.numpy(), ends.numpy(), strict=True)
    columns = torch.tensor([column for start, end in spans for column in range(start, end)], dtype=torch.long)
    return rows.repeat_interleave(ends - starts), columns


def _read_slots(rows: Any, table: Any, starts: Any, ends: Any, slots: Any, _: int) -> None:
    slots.copy_(table[_places(rows, starts, ends)])


def _read_draft_slots(rows: Any, table: Any, starts: Any, slots: Any, width: int, _: int, count: int) -> None:
    _read_slots(rows, table, starts, starts + count, slots, width)


def _write_slots(rows: Any, table: Any, starts: Any, ends: Any, slots: Any, _: int) -> None:
    table[_places(rows, starts, ends)] = slots.to(table.dtype)


def _gather_rows(rows: Any, *buffers: Any) -> tuple[Any, ...]:
    return tuple(None if each is None else each[rows] for each in buffers)


_OPERATIONS = "sglang.kernels.ops.speculative"

DRAFT_KERNELS: dict[str, Callable[..., Any]] = {
    f"{_OPERATIONS}.spec_tree:sgl_build_tree_kernel_efficient_cpu": _build_chain,
    f"{_OPERATIONS}.spec_tree:sgl_verify_tree_greedy_cpu": _verify_chain,
    f"{_OPERATIONS}.eagle:fill_bonus_tokens_cpu": _take_last_tokens,
    f"{_OPERATIONS}.cache_locs:assign_extend_cache_locs_cpu": _read_slots,
    f"{_OPERATIONS}.cache_locs:assign_draft_cache_locs_contiguous_cpu": _read_draft_slots,
    "sglang.srt.mem_cache.allocation:assign_req_to_token_pool_cpu": _write_slots,
    "sglang.srt.managers.overlap_utils:gather_spec_extras": _gather_rows,
}
