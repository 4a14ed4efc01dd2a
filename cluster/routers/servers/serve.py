"""Runs vLLM's own `vllm serve` command on the tag model. Importing this imports all that a server needs."""

import copy
import os
import runpy
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from typing import Any

from vllm import ModelRegistry
from vllm.entrypoints.cli.main import main

from cluster.routers.servers.job import Job
from cluster.routers.servers.model import ServedTagModel
from cluster.routers.servers.watch import EngineWatch
from cluster.routers.words import MODEL_NAME, WRONG_KV
from cluster.standins.net.tcp import HOST
from cluster.standins.patching import assign, provide, value_of, wrap
from cluster.subjects.vllm.arguments import engine_arguments
from cluster.subjects.vllm.connectors.harness import extra_config
from cluster.subjects.vllm.connectors.nixl import use_loopback
from cluster.subjects.vllm.model.edges import install_tag_model
from cluster.subjects.vllm.model.engine import TAG_MODEL_ARGUMENTS
from cluster.subjects.vllm.model.fast_kernels import install_fast_kernels
from cluster.subjects.vllm.serve_line import flags
from cluster.subjects.vllm.transfer_config import settings_for

_NIXL_REST_US = 50_000
_LEASE_S = 86_400  # the suite says when one expires, so that a slow machine changes no verdict

for _module in "vllm.entrypoints.cli.serve", "vllm.v1.engine.async_llm":
    import_module(_module)
install_tag_model()
install_fast_kernels()
ModelRegistry.register_model("ServedTagModel", ServedTagModel)


def serve(job: Job) -> None:
    def watched(loop: Callable[[Any], None], core: Any) -> None:
        EngineWatch(core, job.notes_socket)
        loop(core)

    wrap({"vllm.v1.engine.core:EngineCoreProc.run_busy_loop": watched})
    use_loopback(job.side_channel_port)
    value_of("vllm.distributed.nixl_utils:NixlWrapper")  # vLLM must be the first to import NIXL
    wrap({"nixl._bindings:nixlAgent": _resting_agent})
    assign({"vllm.v1.engine.utils:get_mp_context": lambda: get_context("fork")})  # so it keeps all of this
    os.environ.update(job.env)
    if job.worker:
        if not find_spec("torchvision"):  # Dynamo's worker imports this, which only images need
            package = import_module("transformers.models.qwen2_vl").__name__
            provide(f"{package}.image_processing_qwen2_vl", smart_resize=None)
        sys.argv = [*job.worker, "--model", job.model, *flags(_arguments(job))]
        runpy.run_module(job.worker[0], run_name="__main__")
    else:
        address = {"host": HOST, "port": job.port}
        sys.argv = ["vllm", "serve", job.model, *flags(_arguments(job) | address)]
        main()


def _resting_agent(agent: Callable[[str, Any], Any], name: str, settings: Any) -> Any:
    """Left alone, NIXL's progress thread takes a whole core. With a delay it sleeps until UCX has news."""
    settings.pthrDelay = _NIXL_REST_US
    return agent(name, settings)


def _arguments(job: Job) -> dict[str, Any]:
    transfer = copy.deepcopy(settings_for(job.config, job.role)) or {}
    transfer.setdefault("kv_load_failure_policy", job.config.transfer.on_failure)
    extra_config(transfer)["kv_lease_duration"] = _LEASE_S
    extra_config(transfer).setdefault("num_threads", 0)
    arguments = engine_arguments(job.config, job.layout) | TAG_MODEL_ARGUMENTS
    del arguments["model"]
    arguments["hf_overrides"] |= {"architectures": ["ServedTagModel"], "vocab_size": WRONG_KV + 1}
    return arguments | {
        "served_model_name": MODEL_NAME,
        "distributed_executor_backend": "uni",
        "kv_transfer_config": transfer,
    }
