"""One SGLang server, with a scheduler for each rank: how it is built, what it is sent, and what it says."""

import os
import sys
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import zmq
from sglang.srt import environ, runtime_context
from sglang.srt.disaggregation.common.conn import CommonKVBootstrapServer
from sglang.srt.distributed.device_communicators import mooncake_transfer_engine
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components import shm_tag_exchange
from sglang.srt.managers.scheduler_components.ipc_channels import SchedulerIpcChannels
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs

from cluster.standins.device.collectives import RanksOutOfStep
from cluster.standins.device.streams import current_stream
from cluster.standins.patching import nothing
from cluster.standins.world import Process, SimThread
from cluster.subjects.sglang.model.batches import Row
from cluster.subjects.sglang.model.holdings import held_without_a_request
from cluster.subjects.sglang.model.kv_layers import KvLayer, layers_of
from cluster.subjects.sglang.model.ranks import meet, on_each_rank, rank_number

_EVERYTHING = 1 << 30
_FIRST_ROOM = 6 * 10**15  # so that no other number in a table is taken for a room
_READ_DIRECTLY = {"SGLANG_DISAGG_CUSTOMIZED_INFO_MAX_BYTES"}  # from `os.environ`
SCHEDULER_CONSTANTS = ("TEST_RETRACT", "TEST_RETRACT_INTERVAL")  # read on import; each worker gets its own

Launch = Callable[[list[Row], bool], None]
"""Queues a forward pass for all the ranks, and is told whether it is the drafter's."""


def generate_request(
    room: int,
    tokens: Sequence[int],
    count: int,
    stop: Sequence[int],
    priority: int | None,
    port: int | None,
    cache_salt: str | None = None,
    adapter: str | None = None,
) -> Any:
    """As the tokenizer manager sends it. `port` is that of its prefill worker's bootstrap server."""
    params = SamplingParams(
        max_new_tokens=count, temperature=0, stop_token_ids=list(stop) or None, ignore_eos=not stop
    )
    params.normalize(None)
    bootstrap = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": _FIRST_ROOM + room}
    return io_struct.TokenizedGenerateReqInput(
        rid=rid_of(room),
        input_ids=array("q", tokens),
        sampling_params=params,
        stream=True,
        priority=priority,
        cache_salt=cache_salt,
        lora_id=adapter,
        return_logprob=False,
        logprob_start_len=-1,
        top_logprobs_num=0,
        **dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")),
        **(bootstrap if port else {}),
    )


def rid_of(room: int) -> str:
    """SGLang aborts by prefix, so no id may begin another."""
    return f"{room}."


def number_of(bootstrap_room: int) -> int:
    return bootstrap_room - _FIRST_ROOM


def outputs_in(output: Any) -> Iterator[tuple[str, tuple[int, ...], dict[str, Any] | None]]:
    """Of what the scheduler sends towards its clients: each request's id, new tokens and reason to end."""
    if isinstance(output, io_struct.AbortReq):
        yield output.rid, (), output.finished_reason or {"type": "abort", "message": "aborted"}
    elif isinstance(output, io_struct.BatchTokenIDOutput):
        bounds = output.output_ids_offsets
        for place, (rid, reason) in enumerate(zip(output.rids, output.finished_reasons, strict=True)):
            yield rid, tuple(output.output_ids_flat[bounds[place] : bounds[place + 1]]), reason


class RankScheduler:
    def __init__(self) -> None:
        self.scheduler: Any = None
        self.layers: list[KvLayer] = []
        self.draft_layers: list[KvLayer] = []  # one, with a drafter

    def build(self, given: dict[str, Any]) -> None:
        for name in SCHEDULER_CONSTANTS:
            setattr(sys.modules[Scheduler.__module__], name, getattr(environ.envs, f"SGLANG_{name}").get())
        number = rank_number()
        ranks = runtime_context.SpawnRanks(world_rank=number, dp_rank=None, gpu_id=0)
        self.context = context = runtime_context.create_context(
            ServerArgs(**given), role="scheduler", ranks=ranks
        )
        runtime_context._CONTEXT, runtime_context._PARALLEL = context, context.parallel
        arguments = context.server_args
        if arguments.disaggregation_mode == "prefill" and not number:
            CommonKVBootstrapServer(arguments.host, arguments.disaggregation_bootstrap_port)
        scheduler = Scheduler(arguments, PortArgs("", "", "", 0, "", None, None))
        self.scheduler, self.layers = scheduler, layers_of(scheduler)
        if scheduler.draft_worker:
            self.draft_layers = [KvLayer(scheduler.draft_worker.draft_worker.draft_runner, 0)]

    def queues(self) -> dict[Any, list[Any]]:
        return dict(self.scheduler.request_lists()) if self.scheduler else {}

    def requests(self) -> list[Any]:
        """All that it knows of, in any of its queues."""
        return [request for queue in self.queues().values() for request in queue]

    def find(self, rid: str) -> Any:
        return next((request for request in self.requests() if request.rid == rid), None)

    def row_of(self, rid: str) -> Any:
        """The ids of the slots that it holds for a request, if any."""
        request = self.find(rid)
        if request is None or not request.kv.holds_kv:
            return None
        table = self.scheduler.req_to_token_pool.req_to_token
        return table[request.kv.req_pool_idx, : request.kv.kv_allocated_len]


class Server:
    """The real loop spins. A subclass says when this one goes round."""

    def __init__(self, on_output: Callable[[Any], None], launch: Launch) -> None:
        self.ranks: list[RankScheduler] = []
        self.loops: list[SimThread] = []  # by rank
        self._launch, self._on_output = launch, on_output
        self._orders, self._evicts = 0, False
        self._inbox: deque[Any] = deque()

    @property
    def scheduler(self) -> Any:
        """That of the first rank, which takes the requests and gives the output."""
        return self.ranks[0].scheduler if self.ranks else None

    def start(self, process: Process, arguments: dict[str, Any], variables: dict[str, str]) -> None:
        """With its own values of what is global to a process in SGLang."""
        process.attached[Server] = self
        process.own(environ, "os", SimpleNamespace(environ=variables, getenv=variables.get, path=os.path))
        for name in variables.keys() & _READ_DIRECTLY:
            process.own(os.environ, name, variables[name])
        process.own(mooncake_transfer_engine, "_mooncake_transfer_engine", None)
        process.own(shm_tag_exchange, "_EXCHANGES", {})
        for name in "_CONTEXT", "_PARALLEL":
            process.own(runtime_context, name, getattr(runtime_context, name))
        for name in SCHEDULER_CONSTANTS:
            process.own(sys.modules[Scheduler.__module__], name, None)
        if arguments.get("speculative_algorithm"):
            arguments = arguments | {"speculative_draft_model_path": arguments["model_path"]}
        self.ranks = [RankScheduler() for _ in range(arguments["tp_size"])]
        process.call(on_each_rank, [partial(rank.build, arguments) for rank in self.ranks])
        self.loops = [process.spawn(rank.scheduler.run_event_loop, "scheduler") for rank in self.ranks]
        for thread, rank in zip(self.loops, process.ranks, strict=False):
            thread.rank = rank

    def this_rank(self) -> RankScheduler:
        return self.ranks[rank_number()]

    def forward(self, rows: list[Row], of_drafter: bool) -> None:
        """The ranks sum their outputs in each layer. So the pass begins once each one's stream has come to
        it, and ends on all of them at once."""
        stream = current_stream()
        brought = meet("a forward pass", (rows, stream, stream.record_event()))
        if rows != brought[0][0]:
            raise RanksOutOfStep(f"rank {rank_number()} runs other tokens than rank 0, or in other slots")
        if not rank_number():
            for ready in [event for _, theirs, event in brought if theirs is not stream]:
                stream.wait_event(ready)
            self._launch(rows, of_drafter)
        done = meet("the launch of a forward pass", stream.record_event())[0]
        if stream is not brought[0][1]:
            stream.wait_event(done)

    def send(self, message: object) -> None:
        self._inbox.append(message)
        self._orders += 1

    def evict(self) -> None:
        """SGLang has no message for this, so its loop does it between two passes."""
        self._evicts = True
        self._orders += 1

    def queues(self) -> dict[Any, list[Any]]:
        return self.ranks[0].queues() if self.ranks else {}

    def requests(self) -> list[Any]:
        """Those of the first rank that has any."""
        return next(filter(None, (rank.requests() for rank in self.ranks)), [])

    def list_of(self, rid: str) -> str | None:
        """The name of the queue that a request is in."""
        lists = self.queues().items()
        return next((kind.name for kind, queue in lists if any(each.rid == rid for each in queue)), None)

    def pages_in_use(self) -> int:
        size = self.scheduler.page_size
        return sum(-(-each.kv.kv_allocated_len // size) for each in self.requests() if each.kv.holds_kv)

    def holdings(self) -> dict[str, int]:
        if requests := self.requests():
            return {"requests": len(requests)}
        held = Counter[str]()
        for rank in self.ranks:
            with runtime_context.use_context(rank.context):
                held.update(held_without_a_request(rank.scheduler))
        return dict(held)

    def channels(self) -> Any:
        """In place of its sockets to the tokenizer and detokenizer."""
        socket = SimpleNamespace(
            recv_pyobj=lambda flags: self._receive(),
            recv=lambda flags: io_struct.msgpack_encode(self._receive()),
        )
        take = nothing if rank_number() else self._on_output
        sender = SimpleNamespace(send_output=lambda output, recv_obj=None: take(output))
        return SchedulerIpcChannels(
            recv_from_tokenizer=socket,
            send_to_tokenizer=sender,
            send_to_detokenizer=sender,
            send_metrics_from_scheduler=None,
        )

    def begin_pass(self) -> None:
        meet("the end of a pass of its loop")
        evicts = False
        if not rank_number():
            self.wait_for_pass()
            evicts, self._evicts = self._evicts, False
        if meet("the next pass of its loop", evicts)[0]:
            scheduler = self.this_rank().scheduler
            windows = dict.fromkeys(scheduler.token_to_kv_pool_allocator.window_pool_names(), _EVERYTHING)
            scheduler.tree_cache.evict(EvictParams(num_tokens=_EVERYTHING, window_num_tokens=windows))

    def wait_for_pass(self) -> None:
        raise NotImplementedError

    def sleep(self, seconds: float) -> None:
        """In place of `time.sleep`, in every thread of its ranks."""
        raise NotImplementedError

    def _receive(self) -> Any:
        if not self._inbox:
            raise zmq.Again
        return self._inbox.popleft()
