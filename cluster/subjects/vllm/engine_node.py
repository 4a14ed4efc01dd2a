"""A vLLM engine as a worker's node, on any runtime."""

import copy
from collections import Counter
from typing import Any

from vllm.config import KVTransferConfig

from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.events import ComputeDone, Event, TimerFired
from cluster.protocol.ids import Address, Role
from cluster.protocol.layout import Group, Layout
from cluster.protocol.messages import Message
from cluster.standins.errors import SimulatorError
from cluster.subjects.hosted.lanes import CopyOwner
from cluster.subjects.hosted.node import EngineNode
from cluster.subjects.vllm.arguments import engine_arguments, model_installers, worker_arguments
from cluster.subjects.vllm.device import TensorDevice
from cluster.subjects.vllm.draft_launches import DraftLaunches
from cluster.subjects.vllm.failed_loads import FailedLoads
from cluster.subjects.vllm.frontend import Frontend, PieceDue
from cluster.subjects.vllm.holdings import held_blocks, holdings, waits
from cluster.subjects.vllm.honoured_args import sorted_args
from cluster.subjects.vllm.launches import ComputeStream, Launches
from cluster.subjects.vllm.leases import LeaseWatch
from cluster.subjects.vllm.listener import EngineListener
from cluster.subjects.vllm.model.draft_pass import listen_to_drafters
from cluster.subjects.vllm.model.engine import runners_of
from cluster.subjects.vllm.model.kv_tensors import kv_tensors_of
from cluster.subjects.vllm.model.state_tensors import state_tensors_of
from cluster.subjects.vllm.options import options_of
from cluster.subjects.vllm.parallelism import place_of
from cluster.subjects.vllm.transfer_config import harness_for, leaves, settings_for


class VllmEngineNode(EngineNode):
    package = "vllm"
    device: TensorDevice
    core: Any = None  # until it is built

    def __init__(self, config: Config, layout: Layout, me: Address, role: Role) -> None:
        super().__init__(config, layout, me)
        self.device = TensorDevice(layout)
        self.settings = copy.deepcopy(settings_for(config, role))
        self.own_args = sorted_args(config, role)
        self.place = place_of(config, me.name)
        self.connectors = [(each, harness_for(each, config)) for each in leaves(self.settings)]
        for settings, harness in self.connectors:
            harness.take_place(settings, self.place)
        if self.settings:
            server = Address(self.place.server, 0 if options_of(config).keeps_engine_id else me.incarnation)
            self.settings.setdefault("engine_id", str(server).replace("#", "-"))
            self.settings["engine_id"] += f"_dp{self.place.data_rank}" * (self.place.split.data > 1)
            self.settings.setdefault("kv_load_failure_policy", config.transfer.on_failure)
            try:
                KVTransferConfig(**copy.deepcopy(self.settings))
            except ValueError as error:
                raise InputError(f"vllm.kv_transfer_config.{role}: {error}") from None
        for install in model_installers(config, layout):
            install()

    def arguments(self) -> dict[str, Any]:
        shared = engine_arguments(self.config, self.layout, self.own_args.passed)
        return shared | worker_arguments(self.settings, self.place)

    def attach(self, core: Any, stream: ComputeStream) -> None:
        if len(self.layout.groups) > 1 and core.vllm_config.scheduler_config.disable_hybrid_kv_cache_manager:
            raise InputError("groups: this connector takes one KV cache group, since it lacks `SupportsHMA`")
        runners = runners_of(core)
        self.device.kv, self.device.states = kv_tensors_of(runners), state_tensors_of(runners)
        made = tuple(Group(each["kind"], each["window"]) for each in runners[0].model.groups)
        if (made, core.vllm_config.cache_config.block_size) != (
            self.layout.groups,
            self.config.engine.block_size,
        ):
            raise SimulatorError(f"vLLM made other KV cache groups or blocks than kvrig expects: {made}")
        _check_stages(runners, self.layout)
        self.frontend = frontend = Frontend(core, self.settings, self.out, self.layout, self.config)
        self.launches = Launches(self.layout, self.out, self.lanes, stream, self.device, frontend.attempts)
        named = [(settings["kv_connector"], harness) for settings, harness in self.connectors]
        self.listener = EngineListener(core, named, frontend, self.launches, self.layout, self.out)
        self.leases = LeaseWatch(self.config, frontend, self.out)
        self._failed_loads = FailedLoads(core, self.lanes)
        self._drafts = DraftLaunches(self.launches, frontend.attempts, self.out, self.discards)
        listen_to_drafters(runners, self._drafts, self.device.kv.drafter, self.listener.ranks_differ)
        self.core = core

    def event(self, event: Event) -> None:
        match event:
            case TimerFired(PieceDue() as due):
                self.frontend.receive(due)
            case ComputeDone():
                self._drafts.report()
        super().event(event)

    def message(self, message: Message) -> None:
        self.leases.message(message)
        self.frontend.receive(message)

    def discards(self, op: int, block: int | None) -> bool:
        return self._failed_loads.may_read(op, block)

    def owner_of(self, block: int) -> CopyOwner | None:
        return self.listener.owners.get(block, (None,))[0]

    def holdings(self) -> dict[str, int]:
        return holdings(self.core.scheduler) | {"copies": self.lanes.copies} if self.core else {}

    @property
    def blocks_in_use(self) -> int:
        pool = self.core.scheduler.kv_cache_manager.block_pool
        return int(pool.num_gpu_blocks - 1 - pool.get_num_free_blocks())

    def waits(self) -> dict[int, str]:
        return waits(self.core.scheduler, self.frontend.attempts) if self.core else {}

    def held_blocks(self) -> list[int]:
        return held_blocks(self.core.scheduler) if self.core else []


def _check_stages(runners: list[Any], layout: Layout) -> None:
    """Copies are told apart by attention's pages, so each state must lie over one."""
    for runner in runners if layout.has_state and runners[0].use_pp else ():
        counts = Counter(layer.group for layer in runner.model.layers)
        attention = [count for group, count in counts.items() if layout.groups[group].kind != "recurrent"]
        if max(counts.values()) > max(attention, default=0):
            raise InputError(
                "vllm.args: `pipeline_parallel_size` leaves a stage with fewer attention layers than it has "
                "of one Mamba group, which kvrig cannot follow"
            )
