"""Finds the request whose KV another one has read."""

from collections.abc import Sequence

from msgspec.structs import replace

from cluster.driver.replies import as_sent
from cluster.protocol import tags
from cluster.protocol.results import RequestRecord, Violation
from cluster.protocol.workload import WorkItem

_MOST_TOKENS = 1 << 20  # to hash for one violation, since a long trace has billions


def with_kv_owner(
    violation: Violation, records: Sequence[RequestRecord], items: Sequence[WorkItem]
) -> Violation:
    """It names nobody for the request's own later tokens, nor for a draft or a token that was dropped."""
    if (tag := violation.tag) is None:
        return violation
    length = tags.position_of(tag) + 1
    long_enough = [
        record
        for record in reversed(records)
        if record.index < len(items) and record.prompt_tokens + len(record.tokens) >= length
    ]
    long_enough.sort(key=lambda record: record.request != violation.request)
    for record in long_enough[: max(2, _MOST_TOKENS // length)]:
        item, stamps = as_sent(items[record.index], record), list[int]()
        tokens = [*item.prompt[:length], *record.tokens][:length]
        tags.extend_stamps(stamps, tags.as_seen(tokens, item.images), namespace=item.tenant.namespace)
        if tags.is_among(tag, stamps):
            is_own = record.request == violation.request
            return violation if is_own else replace(violation, kv_of=record.request)
    return violation
