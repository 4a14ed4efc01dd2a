"""Reads what vLLM's scheduler still holds, and what its requests wait for, to explain a leak or a hang."""

from collections.abc import Mapping
from typing import Any

from vllm.v1.request import RequestStatus

from cluster.subjects.hosted.lanes import CopyOwner


def holdings(scheduler: Any) -> dict[str, int]:
    pool, connector = scheduler.kv_cache_manager.block_pool, scheduler.connector
    encoder = scheduler.encoder_cache_manager
    return {
        "blocks": len(pool.blocks) - 1 - pool.get_num_free_blocks(),  # less the null block
        "requests": len(scheduler.requests),
        "connector jobs": int(bool(connector and connector.has_pending_push_work())),
        "encoder cache slots": encoder.cache_size - encoder.num_freeable_slots,
    }


def held_blocks(scheduler: Any) -> list[int]:
    blocks = scheduler.kv_cache_manager.block_pool.blocks
    return [block.block_id for block in blocks if block.ref_cnt and not block.is_null]


def waits(scheduler: Any, attempts: Mapping[str, CopyOwner]) -> dict[int, str]:
    pool, found = scheduler.kv_cache_manager.block_pool, {}
    free = f"with {pool.get_num_free_blocks()} of {len(pool.blocks) - 1} blocks free"
    for request_id, request in scheduler.requests.items():
        loading = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        if loading and request_id not in scheduler.finished_recving_kv_req_ids:
            found[attempts[request_id].request.id] = "its connector to report the end of its load"
        elif not request.is_finished():
            step = f"a step from token {request.num_computed_tokens}"
            found[attempts[request_id].request.id] = f"{step}, as {request.status.name}, {free}"
    return found
