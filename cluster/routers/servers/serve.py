"""Runs vLLM's own `vllm serve` command on the tag model. Importing this imports all that a server needs."""

import copy
import json
import os
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from vllm import ModelRegistry
from vllm.entrypoints.cli.main import main

from cluster.routers.servers.job import Job
from cluster.routers.servers.model import ServedTagModel
from cluster.routers.servers.watch import EngineWatch
from cluster.routers.words import MODEL_NAME, WRONG_KV
from cluster.standins.net.tcp import HOST
from cluster.standins.patching import value_of, wrap
from cluster.subjects.vllm.arguments import engine_arguments
from cluster.subjects.vllm.connectors.harness import extra_config
from cluster.subjects.vllm.connectors.nixl import use_loopback
from cluster.subjects.vllm.model.edges import install_tag_model
from cluster.subjects.vllm.model.engine import TAG_MODEL_ARGUMENTS
from cluster.subjects.vllm.model.fast_kernels import install_fast_kernels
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
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # so that the engine has all of the above
    sys.argv = ["vllm", "serve", *_flags(_arguments(job))]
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
    arguments["hf_overrides"] |= {"architectures": ["ServedTagModel"], "vocab_size": WRONG_KV + 1}
    return arguments | {
        "tokenizer": job.tokenizer,
        "served_model_name": MODEL_NAME,
        "host": HOST,
        "port": job.port,
        "distributed_executor_backend": "uni",
        "kv_transfer_config": transfer,
    }


def _flags(arguments: dict[str, Any]) -> Iterator[str]:
    yield arguments.pop("model")
    for key, value in arguments.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            yield from (f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value))
