"""vLLM's scheduler with nothing around it: the peer of `kvrig bench sim`."""

import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from cluster.protocol.config import Config
from cluster.protocol.layout import Layout
from cluster.protocol.workload import WorkItem
from cluster.standins.device.streams import Streams
from cluster.standins.host import Host
from cluster.standins.world import World
from cluster.subjects.vllm.arguments import engine_arguments
from cluster.subjects.vllm.model.engine import build_engine


def bare_steps_per_second(config: Config, layout: Layout, items: Sequence[WorkItem]) -> float:
    """Only `schedule` and `update_from_output` are timed. Each prompt must fit one step."""
    with closing(World()) as world:
        process = Streams(Host(world.process("vllm"))).host.process
        core = process.call(build_engine, engine_arguments(config, layout))
    scheduler, hasher = core.scheduler, core.request_block_hasher
    for number, item in enumerate(items):
        sampling = SamplingParams(max_tokens=item.max_tokens)
        scheduler.add_request(Request(str(number), list(item.prompt), sampling, None, block_hasher=hasher))
    steps, started = 0, time.perf_counter()
    while scheduler.has_unfinished_requests():
        plan = scheduler.schedule()
        scheduler.update_from_output(plan, _one_token_each(list(plan.num_scheduled_tokens)))
        steps += 1
    return steps / (time.perf_counter() - started)


def _one_token_each(ids: list[str]) -> Any:
    fields: dict[str, Any] = {"req_ids": ids, "sampled_token_ids": [[1] for _ in ids]}
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # it is gone from 0.34 on
        fields["req_id_to_index"] = {request_id: index for index, request_id in enumerate(ids)}
    return ModelRunnerOutput(**fields)
