"""vLLM's own `EngineCore`, stepped by hand."""

import json
import os
import socket
import tempfile
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
from vllm import SamplingParams, envs
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from .device import ACTIVE, CHANGED, PENDING, THREAD, Stream, skip
from .model import TOKENS, WRONG, next_token

MODEL = tempfile.TemporaryDirectory()


class Engine:
    def __init__(self, kv_layers, kv_transfer_config=None, env=(), **args):
        self.copies, self.failing, self.open, self.ended, ACTIVE[:] = [], set(), set(), {}, [self]
        self.stream = THREAD.stream = Stream()
        envs.disable_envs_cache()
        self.reserved = socket.socket()  # or gloo may draw the port first, and NIXL's start then hangs
        self.reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reserved.bind(("127.0.0.1", 0))
        os.environ.update(env, VLLM_NIXL_SIDE_CHANNEL_PORT=str(self.reserved.getsockname()[1]))
        os.environ["VLLM_RPC_BASE_PATH"] = tempfile.mkdtemp(dir=MODEL.name)
        kv_transfer_state._KV_CONNECTOR_AGENT = None  # vLLM keeps one worker half for the process
        model = {"architectures": ["HashModel"], "model_type": "llama", "max_position_embeddings": 1 << 20}
        model |= {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
        model |= {"num_hidden_layers": 2 * len(kv_layers), "kv_layers": 2 * kv_layers}
        model |= {"vocab_size": 256, "dtype": "bfloat16"}
        Path(MODEL.name, "config.json").write_text(json.dumps(model))
        args |= {"skip_tokenizer_init": True, "load_format": "dummy", "enforce_eager": True}
        args |= {"model": MODEL.name, "worker_cls": f"{__name__}.GpuWorkerOnCpu"}
        args["kv_transfer_config"] = kv_transfer_config and KVTransferConfig(**kv_transfer_config)
        config = EngineArgs(**args).create_engine_config()
        self.core = EngineCore(config, Executor.get_class(config), False)
        self.scheduler, self.connector = self.core.scheduler, kv_transfer_state._KV_CONNECTOR_AGENT

    def add(self, name, prompt, max_tokens, kv_transfer_params=None, **sampling):
        tokens = TOKENS[name] = list(prompt)
        for _ in range(max_tokens + 32):  # and drafts
            tokens.append(next_token(tokens[-1], len(tokens)))
        extra = json.loads(json.dumps({"kv_transfer_params": kv_transfer_params}))  # as a proxy passes them
        params = SamplingParams(max_tokens=max_tokens, temperature=0, extra_args=extra, **sampling)
        request = EngineCoreRequest(name, list(prompt), None, params, None, time.time(), None, None, None)
        self.core.add_request(*self.core.preprocess_add_request(request))
        self.open.add(name)

    def abort(self, name):
        self.core.abort_requests([name])
        self.open.discard(name)

    def evict(self):
        cache = self.scheduler.kv_cache_manager
        cache.evict_blocks({each.block_id for each in cache.block_pool.blocks[1:] if not each.ref_cnt})

    def reset(self):
        with suppress(RuntimeError):  # the engine lives on, and tells whoever asked
            self.core.reset_prefix_cache(reset_running_requests=True, reset_connector=True)

    def kill(self):
        for work in self.copies:
            work.finish(ok=False)

    def step(self, times=1):
        for _ in range(times):
            ACTIVE[:], THREAD.stream = [self], self.stream
            kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
            outputs, executed = self.core.step_fn()
            self.core.post_step(executed)
            for batch in (outputs or {}).values():
                self.ended |= {output.request_id: output for output in batch.outputs if output.finished}
            self.open -= self.ended.keys()
            let_threads_run()

    def handoff(self, name):
        """The `kv_transfer_params` that a prefill request returns."""
        for _ in range(50):
            self.step(name not in self.ended)
        return self.ended[name].kv_transfer_params

    def fail_copy(self, number):
        """For one that the next step starts and waits for."""
        self.failing.add(f"copy {number}")

    def finish_copy(self, number, ok=True):
        for work in self.copies[number : number + 1]:
            work.finish(ok)
        let_threads_run()


def let_threads_run():
    with CHANGED:
        CHANGED.notify_all()
    others, quiet = [psutil.Process(each.native_id) for each in threading.enumerate()[1:]], 0
    while others and quiet < 5:
        time.sleep(0.002)
        quiet = 0 if any(each.is_running() and each.status() == "running" for each in others) else quiet + 1


def run_to_end(*engines, wait_s=600, slow_copies=False):
    """Steps each engine while it has work, as its own loop does. Time passes once no request advances.
    Of two pieces of work that nothing orders, the later goes first. `slow_copies` end in order instead."""
    seen, quiet = set(), 0
    for turn in count():
        for work in PENDING[: turn % 3 == 2] if slow_copies else PENDING[::-1]:
            work.finish()
        busy = [each for each in engines if each.scheduler.has_requests() or each.core.batch_queue]
        if not (busy or PENDING) or quiet >= 30 + wait_s // 10:
            break
        for engine in busy:
            engine.step()
        now = {(name, r.num_computed_tokens) for e in engines for name, r in e.scheduler.requests.items()}
        seen, quiet = seen | now, quiet + 1 if now <= seen else 0
        skip(10 * (quiet > 30))
    for work in PENDING[::-1]:
        work.finish()
    assert not WRONG, "the KV cache is corrupted:\n" + "\n".join(WRONG[:20])
    hung = sorted(name for engine in engines for name in engine.open)
    assert not hung, f"{hung} never end; the engines hold {held(engines)} of their blocks"


def assert_at_rest(*engines):
    busy = any(each.scheduler.has_requests() or each.scheduler.kv_cache_manager.usage for each in engines)
    assert not busy, f"an engine has not come to rest; the engines hold {held(engines)} of their blocks"


def held(engines):
    return " and ".join(f"{each.scheduler.kv_cache_manager.usage:.1%}" for each in engines)
