"""Builds vLLM's `EngineCore` through the same arguments as `vllm serve`, and runs its loop."""

import json
import time
import traceback
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from cluster.protocol.tags import Images
from cluster.subjects.vllm.model.images import features_of
from cluster.subjects.vllm.model.worker import TagWorker

TAG_MODEL_ARGUMENTS: dict[str, Any] = {
    "load_format": "dummy",
    "enforce_eager": True,
    "enable_chunked_prefill": True,
    "worker_cls": f"{TagWorker.__module__}.{TagWorker.__name__}",
}


def build_engine(arguments: dict[str, Any]) -> Any:
    arguments = dict(arguments)
    data_rank = arguments.pop("data_rank", None)
    with engine_config(arguments) as vllm_config:
        if data_rank is not None:
            _take_data_rank(vllm_config, data_rank)
        collects_stats = vllm_config.observability_config.kv_cache_metrics  # only then, since they take time
        return EngineCore(vllm_config, Executor.get_class(vllm_config), collects_stats)


@contextmanager
def engine_config(arguments: dict[str, Any]) -> Iterator[Any]:
    """`hf_config` stands for the model's config.json. Peers compare the model's path, so that stays."""
    arguments = {"distributed_executor_backend": "uni"} | TAG_MODEL_ARGUMENTS | arguments
    for name, kind in ("kv_transfer_config", KVTransferConfig), ("kv_events_config", KVEventsConfig):
        arguments[name] = arguments.get(name) and kind(**arguments[name])
    if (drafter := arguments.get("speculative_config")) and drafter["method"] != "ngram_gpu":
        arguments["speculative_config"] = drafter | {"model": arguments["model"]}
    with ExitStack() as stack:
        if hf_config := arguments.pop("hf_config", None):
            folder = arguments["hf_config_path"] = stack.enter_context(TemporaryDirectory())
            Path(folder, "config.json").write_text(json.dumps(hf_config))
        yield EngineArgs(**arguments, skip_tokenizer_init=True).create_engine_config()


def _take_data_rank(vllm_config: Any, rank: int) -> None:
    """As `EngineCoreProc.run_engine_core` does. The engine's id has the rank in it already."""
    parallel = vllm_config.parallel_config
    parallel.data_parallel_rank_local = parallel.data_parallel_index = rank
    if vllm_config.model_config.is_moe:
        parallel.data_parallel_rank = rank
    else:
        parallel.reconfigure_for_independent_dp_rank()


def runners_of(core: Any) -> list[Any]:
    """By rank."""
    executor = core.model_executor
    wrappers = [rank.wrapper for rank in getattr(executor, "ranks", ())] or [executor.driver_worker]
    return [wrapper.worker.model_runner for wrapper in wrappers]


def leaf_connectors(connector: Any) -> Iterator[Any]:
    if any(kind.__name__ == "MultiConnector" for kind in type(connector).__mro__):
        for inner in connector._connectors:
            yield from leaf_connectors(inner)
    elif connector is not None:
        yield connector


class Pace(Protocol):
    """When the loop goes round, where the real one would spin."""

    def wait(self, until: Callable[[], object]) -> object: ...

    def take_step(self, loop: "EngineLoop", took_input: bool) -> None: ...


class EngineLoop:
    """As `EngineCoreProc`. What is asked of it waits in `inputs` for a gap between steps."""

    def __init__(self, core: Any, on_output: Callable[[Any], None]) -> None:
        self.core, self._on_output = core, on_output
        self.inputs: deque[Callable[[], object]] = deque()

    def add(
        self,
        name: str,
        prompt: list[int],
        sampling: Any,
        on_added: Callable[[Any], None],
        cache_salt: str | None = None,
        adapter: str | None = None,
        priority: int = 0,
        images: Images = (),
        resumable: bool = False,
    ) -> None:
        """An adapter has no weights to load. It reaches the scheduler, the hashes and the connectors."""
        lora = adapter and LoRARequest(adapter, 1 + zlib.crc32(ascii(adapter).encode()) // 4, adapter)

        def add_now() -> None:
            request = EngineCoreRequest(
                name,
                list(prompt),
                features_of(images) or None,
                sampling,
                None,
                time.time(),
                lora,
                cache_salt,
                None,
                priority=priority,
                resumable=resumable,
            )
            added, wave = self.core.preprocess_add_request(request)
            self.core.add_request(added, wave)
            on_added(added)

        self.inputs.append(add_now)

    def abort(self, name: str) -> None:
        """The API server puts an abort into both queues."""
        self.core.aborts_queue.put_nowait([name])
        self.inputs.append(partial(self.core.abort_requests, [name]))

    def reset(self, on_refusal: Callable[[], None], preempt: bool) -> None:
        """vLLM's scheduler refuses on purpose with a `RuntimeError`. Any other error is a bug."""

        def reset_now() -> None:
            try:
                self.core.reset_prefix_cache(reset_running_requests=preempt, reset_connector=True)
            except RuntimeError as error:
                raised_in = traceback.extract_tb(error.__traceback__)[-1]
                if raised_in.name != "reset_prefix_cache" or "/core/sched/" not in raised_in.filename:
                    raise
                on_refusal()

        self.inputs.append(reset_now)

    def evict(self) -> None:
        def evict_now() -> None:
            cache = self.core.scheduler.kv_cache_manager
            blocks = cache.block_pool.blocks
            cache.evict_blocks({each.block_id for each in blocks if not (each.ref_cnt or each.is_null)})

        self.inputs.append(evict_now)

    def run(self, pace: Pace) -> None:
        while True:
            took_input = bool(self.inputs)
            while self.inputs:
                self.inputs.popleft()()
            if self.core.scheduler.has_requests() or self.core.batch_queue:
                pace.take_step(self, took_input)
            else:
                pace.wait(lambda: self.inputs)

    def step(self) -> bool:
        """Says whether the model ran."""
        outputs, executed = self.core.step_fn()
        for batch in (outputs or {}).values():
            for output in batch.outputs:
                self._on_output(output)
        self.core.post_step(executed)
        return bool(executed)
