"""Puts what the model really answered into the prompt of the turn that continues it."""

from collections.abc import Sequence

from msgspec.structs import replace

from cluster.protocol.results import RequestRecord
from cluster.protocol.workload import WorkItem


class Replies:
    def __init__(self, items: Sequence[WorkItem]) -> None:
        self._continued = {item.continues.index for item in items if item.continues}
        self._records: dict[int, RequestRecord] = {}  # of those, in the latest pass

    def fill_in(self, record: RequestRecord, item: WorkItem) -> None:
        """A turn that is sent before the earlier one has ended gets as much as there is of its reply."""
        if item.continues and (earlier := self._records.get(item.continues.index)):
            reply = tuple(earlier.tokens[: item.continues.reply_tokens])
            record.replies = (*earlier.replies, (earlier.prompt_tokens, reply))
        if record.index in self._continued:
            self._records[record.index] = record


def as_sent(item: WorkItem, record: RequestRecord) -> WorkItem:
    if not record.replies:
        return item
    prompt = list(item.prompt)
    for start, reply in record.replies:
        prompt[start : start + len(reply)] = reply
    return replace(item, prompt=tuple(prompt))
