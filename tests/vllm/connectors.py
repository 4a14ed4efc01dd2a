"""Small connectors in the styles that people write them in. Import it once vLLM has been prepared."""

import asyncio
import tempfile
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata

from cluster.subjects.vllm.example import PromptStore
from cluster.subjects.vllm.real.example import PinnedPromptStore


class Blocks(KVConnectorMetadata):
    def __init__(self):
        self.loads, self.saves = {}, {}  # block hash by block


class Layerwise(KVConnectorBase_V1):
    """It loads before a step, and saves each layer of a first chunk as soon as that has run."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.size = vllm_config.cache_config.block_size
        self.known, self.admitted, self.pages = set(), {}, {}

    def get_num_new_matched_tokens(self, request, computed):
        hashes = request.block_hashes[computed // self.size : (request.num_tokens - 1) // self.size]
        hits = next((n for n, each in enumerate(hashes) if each not in self.known), len(hashes))
        return hits * self.size, False

    def update_state_after_alloc(self, request, blocks, count):
        self.admitted[request.request_id] = request, count

    def build_connector_meta(self, output):
        plan = Blocks()
        for new in output.scheduled_new_reqs:
            (request, count), (table,) = self.admitted[new.req_id], new.block_ids
            start, stop = (
                new.num_computed_tokens,
                new.num_computed_tokens + output.num_scheduled_tokens[new.req_id],
            )
            for entry in range((start - count) // self.size, start // self.size):
                plan.loads[table[entry]] = request.block_hashes[entry]
            for entry in range(start // self.size, min(stop, request.num_prompt_tokens) // self.size):
                plan.saves[table[entry]] = request.block_hashes[entry]
        self.known.update(plan.saves.values())
        self.admitted.clear()
        return plan

    def register_kv_caches(self, kv_caches):
        self.layers = kv_caches

    def start_load_kv(self, *_, **__):
        loads = self._get_connector_metadata().loads
        for name, layer in self.layers.items() if loads else ():
            layer[list(loads)] = torch.stack([self.get(name, key) for key in loads.values()]).to(layer.device)

    def save_kv_layer(self, name, layer, *_, **__):
        if saves := self._get_connector_metadata().saves:
            for key, page in zip(saves.values(), self.to_host(layer, list(saves)), strict=True):
                self.put(name, key, page)

    def to_host(self, layer, blocks):
        return layer[blocks].cpu()

    def put(self, name, key, page):
        self.pages[name, key] = page

    def get(self, name, key):
        return self.pages[name, key]

    def wait_for_layer_load(self, name): ...
    def wait_for_save(self): ...


class NeverBlocks(Layerwise):
    """All is queued on the compute stream, whose order is all that it needs."""

    def to_host(self, layer, blocks):
        return layer.index_select(0, torch.tensor(blocks, device=layer.device)).to("cpu", non_blocking=True)

    def start_load_kv(self, *_, **__):
        for block, key in self._get_connector_metadata().loads.items():
            for name, layer in self.layers.items():
                page = self.get(name, key).to(layer.device, non_blocking=True)
                layer.index_copy_(0, torch.tensor([block]), page.unsqueeze(0))


class OnDisk(Layerwise):
    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self.folder = tempfile.TemporaryDirectory()

    def put(self, name, key, page):
        with Path(self.folder.name, name + key.hex()).open("wb") as file:
            torch.save(page.clone(), file)

    def get(self, name, key):
        return torch.load(Path(self.folder.name, name + key.hex()))


class RemembersTheLatest(Layerwise):
    """Its table of ended requests is bounded."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.latest = OrderedDict()

    def request_finished(self, request, blocks):
        self.latest[request.request_id] = request.num_tokens
        if len(self.latest) > 1000:
            self.latest.popitem(last=False)
        return False, None


class OnThreads(PromptStore):
    """A pool's threads wait for the step, and then make blocking copies on a stream of their own."""

    def register_kv_caches(self, kv_caches):
        self.layers, self.pages, self.stream = list(kv_caches.values()), {}, torch.cuda.Stream()
        self.pool, self.running = ThreadPoolExecutor(2), ({}, {})

    def start_load_kv(self, *_, **__):
        plan, step = self._get_connector_metadata(), torch.cuda.current_stream().record_event()
        for futures, orders, copy in zip(
            self.running, (plan.saves, plan.loads), (self.save, self.load), strict=True
        ):
            futures.update({name: self.submit(step, copy, slots) for name, slots in orders.items()})

    def submit(self, step, copy, slots):
        return self.pool.submit(lambda: step.synchronize() or self.copy_all(copy, slots))

    def copy_all(self, copy, slots):
        with torch.cuda.stream(self.stream):
            for block, slot in slots.items():
                copy(block, slot)

    def save(self, block, slot):
        self.pages[slot] = torch.stack([layer[block] for layer in self.layers]).cpu()

    def load(self, block, slot):
        for layer, page in zip(self.layers, self.pages[slot], strict=True):
            layer[block] = page

    def get_finished(self, finished):
        ended = [{name for name, future in futures.items() if future.done()} for futures in self.running]
        for futures, names in zip(self.running, ended, strict=True):
            for name in names:
                futures.pop(name).result()
        return tuple(ended)


class OnAnEventLoop(OnThreads):
    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def submit(self, step, copy, slots):
        async def later():
            while not step.query():
                await asyncio.sleep(0.01)
            self.copy_all(copy, slots)

        return asyncio.run_coroutine_threadsafe(later(), self.loop)


# Each of the rest has one mistake.


class GathersOnASideStream(Layerwise):
    def to_host(self, layer, blocks):
        with torch.cuda.stream(torch.cuda.Stream()):
            return super().to_host(layer, blocks)


class ReadsBeforeItArrives(NeverBlocks):
    def put(self, name, key, page):
        super().put(name, key, page.clone())


class MixesUpLayers(OnDisk):
    def get(self, name, key):
        return super().get(next(iter(self.layers)), key)


class OnlyHookedLayers(Layerwise):
    def register_kv_caches(self, kv_caches):
        self.layers = {}

    def save_kv_layer(self, name, layer, *_, **__):
        super().save_kv_layer(name, self.layers.setdefault(name, layer))


class SortsLayerNames(Layerwise):
    """As text, layer 10 comes before layer 2."""

    def get(self, name, key):
        return super().get(list(self.layers)[sorted(self.layers).index(name)], key)


class _KeyedByTokens:
    def __init__(self, request, size, more):
        self._request, tokens = request, tuple(request.all_token_ids)
        self.block_hashes = [
            (tokens[: size * (entry + 1)], more) for entry in range(len(request.block_hashes))
        ]

    def __getattr__(self, name):
        return getattr(self._request, name)


class IgnoresSalt(PinnedPromptStore):
    """It serves one tenant's KV to another."""

    def keyed(self, request):
        images = tuple((each.identifier, each.mm_position.offset) for each in request.mm_features)
        return _KeyedByTokens(request, self.block_size, images)

    def get_num_new_matched_tokens(self, request, computed):
        return super().get_num_new_matched_tokens(self.keyed(request), computed)

    def update_state_after_alloc(self, request, blocks, count):
        return super().update_state_after_alloc(self.keyed(request), blocks, count)

    def request_finished(self, request, blocks):
        return super().request_finished(self.keyed(request), blocks)


class IgnoresImages(IgnoresSalt):
    """It serves one image's KV for another."""

    def keyed(self, request):
        adapter = request.lora_request and request.lora_request.lora_name
        return _KeyedByTokens(request, self.block_size, (request.cache_salt, adapter))


class RemembersEveryRequest(Layerwise):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.lengths = {}

    def request_finished(self, request, blocks):
        self.lengths[request.request_id] = request.num_tokens
        return False, None


class EndsWhenQueued(OnThreads):
    def load(self, block, slot):
        for layer, page in zip(self.layers, self.pages[slot].pin_memory(), strict=True):
            layer[block].copy_(page, non_blocking=True)


class LosesAnErrorInAFuture(OnThreads):
    def save(self, block, slot):
        super().save(block, slot)
        self.pool.submit(self.count_bytes, slot + 1)

    def count_bytes(self, slot):
        return self.pages[slot].nbytes
