"""An example of a user's connector, with both halves as it would ship. See docs/connectors.md.

It adds a worker half to `PromptStore`, which copies blocks to and from pinned memory on a stream of its own.
"""

from typing import Any

import torch

from cluster.subjects.vllm.example import PromptStore


class PinnedPromptStore(PromptStore):
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.layers = list(kv_caches.values())
        self.pages: dict[int, torch.Tensor] = {}  # by slot
        self.stream = torch.cuda.Stream()
        self.loads: dict[str, torch.Event] = {}  # by request, until they end
        self.saves: dict[str, torch.Event] = {}

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        plan = self._get_connector_metadata()
        self.stream.wait_stream(torch.cuda.current_stream())  # a step in flight may still use the blocks
        with torch.cuda.stream(self.stream):
            for request_id, slots in plan.saves.items():
                for block, slot in slots.items():
                    self.save(block, slot)
                self.saves[request_id] = self.stream.record_event()
            for request_id, slots in plan.loads.items():
                for block, slot in slots.items():
                    self.load(slot, block)
                self.loads[request_id] = self.stream.record_event()

    def save(self, block: int, slot: int) -> None:
        shape, dtype = (len(self.layers), *self.layers[0].shape[1:]), self.layers[0].dtype
        self.pages[slot] = torch.empty(shape, dtype=dtype, pin_memory=True)
        for layer, page in zip(self.layers, self.pages[slot], strict=True):
            page.copy_(layer[block], non_blocking=True)

    def load(self, slot: int, block: int) -> None:
        for layer, page in zip(self.layers, self.pages[slot], strict=True):
            layer[block].copy_(page, non_blocking=True)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        return self.take_ended(self.saves), self.take_ended(self.loads)

    def take_ended(self, events: dict[str, torch.Event]) -> set[str]:
        ended = {request_id for request_id, event in events.items() if event.query()}
        for request_id in ended:
            del events[request_id]
        return ended
