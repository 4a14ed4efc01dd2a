"""What a connector needs around it. `vllm.harness` names a subclass of `Harness`; see docs/connectors.md."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from cluster.standins.device.streams import Stream, copy_and_wait, current_stream, stream_by_handle
from cluster.standins.folder import ScenarioFolder
from cluster.standins.host import address_of_buffer
from cluster.standins.patching import find
from cluster.standins.world import Process

Settings = dict[str, Any]
"""A `kv_transfer_config`, or one of the connectors inside a `MultiConnector`'s."""


class SimulatedWorker:
    """A worker whose engine is about to be built."""

    def __init__(self, process: Process, name: str, number: int, block_size: int) -> None:
        self.name, self.number, self.block_size = name, number, block_size
        self.env: dict[str, str] = {}
        # For the shipped harnesses, which an exported test cannot import: functions, or partials of literals.
        self.steps: list[Callable[[Process], None]] = []
        self._process = process

    @property
    def folder(self) -> str:
        """It is empty as a scenario starts, and gone once that ends. All the workers share it."""
        return self._process.world.shared(ScenarioFolder).path

    def replace(self, name: str, value: object) -> None:
        """Gives this worker its own value of `module:name` or `module:Class.name`."""
        self._process.own(*find(name)[:2], value)

    def start_server(self, name: str, serve: Callable[[], object]) -> None:
        """Runs it in a process that outlives every worker, unless another worker has started that one."""
        world = self._process.world
        if not any(each.name == name for each in world.processes):
            server = world.process(name)
            server.spawn(serve, name)
            server.run(0)

    def address_of(self, buffer: Any) -> int:
        """Of host memory that is no tensor, such as a `bytearray`. Copies may touch it from now on."""
        return address_of_buffer(buffer)

    def copy(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int]) -> bool:
        """Copies bytes by address, on no stream, and blocks its thread. Says whether they all arrived."""
        return copy_and_wait(sources, targets, sizes)

    def copy_on_stream(
        self,
        sources: Sequence[int],
        targets: Sequence[int],
        sizes: Sequence[int],
        stream: Stream | int | None = None,
    ) -> None:
        """Queues such a copy on a stream, on the one with that handle, or on the current one."""
        on = stream_by_handle(stream) if isinstance(stream, int) else stream or current_stream()
        on.copy(sources, targets, sizes)


class Harness:
    """The defaults suit a store, and any connector that follows NIXL's proxy protocol."""

    serves: ClassVar[tuple[str, ...]] = ()  # names of connector classes, and so their subclasses too
    hands_off = False  # whether it is known to carry KV from a prefill worker to a decode worker

    def prefill_params(self, name: str, settings: Settings) -> dict[str, Any]:
        """The `kv_transfer_params` of a prefill request. `name` is common to both sides of one hand-off."""
        return {"do_remote_decode": True, "do_remote_prefill": False}

    def decode_params(self, name: str, returned: dict[str, Any] | None, settings: Settings) -> dict[str, Any]:
        """Those of its decode request. It is asked on the prefill worker, whose `settings` these are."""
        return returned or {}

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        """Before the worker's engine is built, each time that it starts. It may edit `settings`."""
