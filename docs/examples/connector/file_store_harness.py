"""Gives `FileStore` a fresh folder, and does its native copies where kvrig can see them."""

from pathlib import Path

from cluster.subjects.vllm.harness import Harness, Settings, SimulatedWorker


class FileStoreHarness(Harness):
    serves = ("FileStore",)

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        def places(data: bytearray, size: int) -> range:
            start = worker.address_of(data)
            return range(start, start + len(data), size)

        def write_pages(path: Path, addresses: list[int], size: int) -> bool:
            data = bytearray(size * len(addresses))
            if copied := worker.copy(addresses, places(data, size), [size] * len(addresses)):
                path.write_bytes(data)
            return copied

        def read_pages(path: Path, addresses: list[int], size: int) -> bool:
            data = bytearray(path.read_bytes())
            return worker.copy(places(data, size), addresses, [size] * len(addresses))

        settings["kv_connector_extra_config"]["folder"] = f"{worker.folder}/{worker.name}"
        worker.replace("file_store:write_pages", write_pages)
        worker.replace("file_store:read_pages", read_pages)
