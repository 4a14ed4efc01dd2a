"""An example of a user's connector, and of the function that lets kvrig test it. See docs/connectors.md.

It saves a finished request's prompt blocks, and loads them for a later prompt that starts alike.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata

from cluster.subjects.vllm import Load, Store


@dataclass
class Plan(KVConnectorMetadata):
    """By request: the slot of each block."""

    loads: dict[str, dict[int, int]] = field(default_factory=dict)
    saves: dict[str, dict[int, int]] = field(default_factory=dict)


def copies(plan: Plan) -> Iterator[Load | Store]:
    for request_id, slots in plan.loads.items():
        yield Load(request_id, slots=list(slots.values()), blocks=list(slots))
    for request_id, slots in plan.saves.items():
        yield Store(request_id, blocks=list(slots), slots=list(slots.values()))


class PromptStore(KVConnectorBase_V1):
    """For a model with one full group. It never evicts."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.block_size = vllm_config.cache_config.block_size
        self.saved: dict[bytes, int] = {}  # the slot, by block hash
        self.saving: dict[str, dict[bytes, int]] = {}  # by request
        self.offered: dict[str, int] = {}  # the first block that each request would load
        self.loaded: set[str] = set()  # once is enough: a load that fails is not tried again
        self.slots = 0
        self.plan = Plan()

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        if request.request_id in self.loaded:
            return 0, False
        first = stop = self.offered[request.request_id] = num_computed_tokens // self.block_size
        while stop < len(request.block_hashes) and request.block_hashes[stop] in self.saved:
            stop += 1
        return (stop - first) * self.block_size, stop > first

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            first, (table,) = self.offered[request.request_id], blocks.get_block_ids()
            entries = range(first, first + num_external_tokens // self.block_size)
            self.plan.loads[request.request_id] = {
                table[entry]: self.saved[request.block_hashes[entry]] for entry in entries
            }
            self.loaded.add(request.request_id)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self.offered.pop(request.request_id, None)
        self.loaded.discard(request.request_id)
        whole = self.savable_tokens(request) // self.block_size
        new = [entry for entry in range(whole) if request.block_hashes[entry] not in self.saved]
        if not new:
            return False, None
        slots = dict(zip(new, range(self.slots, self.slots + len(new)), strict=True))
        self.slots += len(new)
        self.plan.saves[request.request_id] = {block_ids[entry]: slot for entry, slot in slots.items()}
        self.saving[request.request_id] = {request.block_hashes[entry]: slot for entry, slot in slots.items()}
        return True, None

    def savable_tokens(self, request: Any) -> int:
        """Only a request that ended by itself is sure to have computed its prompt."""
        return (
            int(request.num_prompt_tokens) if request.get_finished_reason().name in ("STOP", "LENGTH") else 0
        )

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        plan, self.plan = self.plan, Plan()
        return plan

    def update_connector_output(self, connector_output: Any) -> None:
        for request_id in connector_output.finished_sending or ():
            self.saved.update(self.saving.pop(request_id, {}))

    # The worker half, which kvrig plays.

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None: ...
    def wait_for_layer_load(self, *args: Any, **kwargs: Any) -> None: ...
    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None: ...
    def wait_for_save(self) -> None: ...
