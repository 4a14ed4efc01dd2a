"""vLLM's `ExampleConnector`, which keeps each prompt's KV in files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from cluster.protocol.layout import Layout
from cluster.subjects.not_drawn import FOLDER
from cluster.subjects.vllm.connectors.drawing import Options
from cluster.subjects.vllm.connectors.harness import ShippedHarness, extra_config
from cluster.subjects.vllm.harness import Settings, SimulatedWorker


class Example(ShippedHarness):
    serves = ("ExampleConnector",)
    copies_in_a_thread = False
    share = 0  # it is wrong as soon as a prompt takes two steps, and vLLM says that it is for debugging
    options: ClassVar[Options] = {"shared_storage_path": FOLDER}

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        extra_config(settings)["shared_storage_path"] = worker.folder

    @contextmanager
    def server(self, users: list[Settings], layout: Layout) -> Iterator[None]:
        with tempfile.TemporaryDirectory(prefix="kvrig-") as folder:
            for each in users:
                extra_config(each)["shared_storage_path"] = folder
            yield
