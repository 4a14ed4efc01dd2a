"""Counts what an idle scheduler still holds.

SGLang checks its own pools too. But that check can be switched off, takes a locked page of the cache for one
that is accounted for, and leaves out the host pool and the transfer's metadata.
"""

from typing import Any


def held_without_a_request(scheduler: Any) -> dict[str, int]:
    cache, stats = scheduler.tree_cache, scheduler.pool_stats_observer.get_pool_stats()
    locked = cache.full_protected_size() if stats.windows else cache.protected_size()
    used = stats.full_capacity - stats.full_available_size - stats.full_evictable_size
    for window in stats.windows:
        locked += cache.window_protected_size(window.sub_pool)
        used += window.capacity - window.available_size - window.evictable_size
    metadata = getattr(scheduler, "req_to_metadata_buffer_idx_allocator", None)
    return {
        "slots": used - locked,
        "locked slots": locked,
        "host slots": _backed_up(cache),
        "metadata rows": metadata.size - metadata.available_size() if metadata else 0,
    }


def _backed_up(cache: Any) -> int:
    """Without a radix cache, only retracted requests have a use for the host pool."""
    group = getattr(cache, "host_pool_group", None)
    if group is None or cache.supports_prefix_sharing():
        return 0
    return sum(entry.host_pool.size - entry.host_pool.available_size() for entry in group.entries)
