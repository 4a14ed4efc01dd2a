"""`vllm.copies`: a worker half that carries out the copies that a user's function finds in the metadata."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from cluster.parts import load_object
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError, crash_in_words
from cluster.standins.device.streams import Stream, StreamEvent, current_stream
from cluster.standins.host import BatchCopy, this_host
from cluster.standins.patching import nothing, simulate_around
from cluster.standins.world import Process, this_thread
from cluster.subjects.vllm import Load, Store
from cluster.subjects.vllm.options import options_of


def play_worker_half(process: Process, config: Config, knows: Callable[[str], bool]) -> None:
    """In this worker, `vllm.connector` is built for the scheduler alone. `knows` tells its requests."""
    process.attached[CopyingWorker] = config, knows
    _install()


@cache
def _install() -> None:
    factory = "vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory"
    simulate_around({f"{factory}.get_connector_class": _connector_class})


def _connector_class(real: Any, transfer_config: Any) -> Any:
    kind, (config, _) = real(transfer_config), this_thread().process.attached.get(CopyingWorker, (None, None))
    if config is None or kind is not load_object("vllm.connector", options_of(config).connector or ""):
        return kind

    def one_half(_: type, vllm_config: Any, role: Any, kv_cache_config: Any) -> Any:
        half = CopyingWorker if role == base.KVConnectorRole.WORKER else kind
        return half(vllm_config, role, kv_cache_config)

    return type(kind.__name__, (kind,), {"__new__": one_half})


class CopyingWorker(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, self._knows = this_thread().process.attached[CopyingWorker]
        self._name = options_of(config).copies or ""
        self._copies_in = load_object("vllm.copies", self._name)
        self._layers = list(
            {layer.data_ptr(): layer for layer in kv_caches.values()}.values()
        )  # groups share
        self._slots: dict[int, torch.Tensor] = {}
        self._stream = Stream()
        self._orders: list[Load | Store] = []
        self._loads: list[tuple[str, BatchCopy]] = []
        self._stores: list[tuple[str, StreamEvent]] = []

    def bind_connector_metadata(self, metadata: Any) -> None:
        super().bind_connector_metadata(metadata)
        try:
            orders = list(self._copies_in(metadata) or ())
        except Exception as error:  # the function is no part of what is under test
            raise InputError(f"vllm.copies: {crash_in_words(error)}") from error
        self._orders = [self._checked(order) for order in orders]

    def start_load_kv(self, *_: Any, **__: Any) -> None:
        for load in [order for order in self._orders if isinstance(order, Load)]:
            in_pool, in_store, sizes = self._addresses(load)
            if load.blocking:
                self._behind_compute(in_store, in_pool, sizes).synchronize()
            else:
                self._loads.append((load.request_id, this_host().plan_copy(in_store, in_pool, sizes).start()))

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """vLLM calls it after each step, whether or not the model ran, so the step's stores start here."""
        orders, self._orders = self._orders, []
        for store in [order for order in orders if isinstance(order, Store)]:
            event = self._behind_compute(*self._addresses(store))
            if store.blocking:
                event.synchronize()
            else:
                self._stores.append((store.request_id, event))
        sent = {name for name, event in self._stores if event.query()}
        ended = [(name, batch) for name, batch in self._loads if batch.ok is not None]
        self._stores = [(name, event) for name, event in self._stores if not event.query()]
        self._loads = [each for each in self._loads if each not in ended]
        failed = {name for name, batch in ended if not batch.ok}
        return base.KVConnectorTransferResults(sent, {name for name, _ in ended}, failed)

    def _behind_compute(self, sources: list[int], targets: list[int], sizes: list[int]) -> StreamEvent:
        stream = self._stream
        stream.wait_stream(current_stream())
        stream.copy(sources, targets, sizes, may_raise=False)  # this half is kvrig's, and not under test
        return stream.record_event()

    def _addresses(self, order: Load | Store) -> tuple[list[int], list[int], list[int]]:
        """Of each layer's page, in the pool and in its slot, and their sizes. A new slot holds poison."""
        pages: list[tuple[torch.Tensor, torch.Tensor]] = []
        for block, slot in zip(order.blocks, order.slots, strict=True):
            if slot not in self._slots:
                shape = len(self._layers), self._layers[0][0].nbytes
                self._slots[slot] = torch.full(shape, 255, dtype=torch.uint8, pin_memory=True)
            pages += zip([layer[block] for layer in self._layers], self._slots[slot], strict=True)
        in_pool, in_store = ([page.data_ptr() for page in side] for side in zip(*pages, strict=True))
        return in_pool, in_store, [page.nbytes for _, page in pages]

    def _checked(self, order: Any) -> Load | Store:
        if not isinstance(order, Load | Store):
            problem = "which is neither a Load nor a Store"
        elif not len(order.blocks) == len(order.slots) > 0:
            problem = "which needs as many slots as blocks, and at least one"
        elif min(*order.blocks, *order.slots) < 0 or max(order.blocks) >= len(self._layers[0]):
            problem = "which has a negative slot, or a block outside the pool"
        elif not self._knows(order.request_id):
            problem = "which names no request of this worker"
        else:
            return order
        raise InputError(f"vllm.copies: {self._name} gave {order!r}, {problem}")

    wait_for_layer_load = save_kv_layer = wait_for_save = nothing
    # The scheduler's side, which is the user's.
    get_num_new_matched_tokens = update_state_after_alloc = build_connector_meta = nothing
    request_finished_all_groups = nothing
