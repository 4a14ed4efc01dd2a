"""Users' harnesses, and a connector that needs each part of one. Import it once vLLM has been prepared."""

import os
from pathlib import Path

import torch
import zmq
from vllm.platforms import current_platform

from cluster.subjects.vllm.harness import Harness
from cluster.subjects.vllm.real.example import PinnedPromptStore

CUDA_AT_IMPORT = torch.cuda.is_available()
FOLDERS, SERVED, SEEN = [], [], {}
ADDRESS = "tcp://127.0.0.1:7000"


def launch_kernel(sources, targets, size, stream):
    raise OSError("there is no such library here")


class NativeStore(PinnedPromptStore):
    """It signs in with a server, writes a file, and copies with a kernel of its own."""

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        layer, config = self.layers[0], self._vllm_config
        staged = torch.ones(4, dtype=torch.float16).cuda()
        SEEN.update(
            devices={layer.device, staged.device, config.device_config.device, self.stream.device},
            answers={layer.is_cuda, current_platform.is_cuda(), torch.cuda.is_available(), CUDA_AT_IMPORT},
            staged=staged.cpu().tolist(),
        )
        socket = zmq.Context().socket(zmq.REQ)
        socket.connect(os.environ["STORE_SERVER"])
        socket.send(config.kv_transfer_config.engine_id.encode())
        socket.recv()
        self.folder = Path(config.kv_transfer_config.kv_connector_extra_config["folder"])

    def save(self, block, slot):
        (self.folder / str(slot)).touch()
        self.pages[slot] = torch.empty(len(self.layers), self.layers[0][0].nbytes, dtype=torch.uint8)
        self.copy([layer[block] for layer in self.layers], self.pages[slot])

    def load(self, slot, block):
        assert (self.folder / str(slot)).exists()
        self.copy(self.pages[slot], [layer[block] for layer in self.layers])

    def copy(self, *ends):
        sources, targets = [[each.data_ptr() for each in end] for end in ends]
        launch_kernel(sources, targets, self.layers[0][0].nbytes, self.stream.cuda_stream)


class NativeStoreOnAnotherStream(NativeStore):
    def copy(self, *ends):
        ordered, self.stream = self.stream, torch.cuda.Stream()
        super().copy(*ends)
        self.stream = ordered


def serve():
    socket, names = zmq.Context().socket(zmq.REP), []
    SERVED.append(names)
    socket.bind(ADDRESS)
    while True:
        names.append(socket.recv().decode())
        socket.send(b"")


class NativeHarness(Harness):
    serves = ("NativeStore",)

    def simulate(self, settings, worker):
        def launch(sources, targets, size, stream):
            worker.copy_on_stream(sources, targets, [size] * len(sources), stream)

        FOLDERS.append((worker.folder, os.listdir(worker.folder)))
        settings["kv_connector_extra_config"]["folder"] = worker.folder
        worker.env["STORE_SERVER"] = ADDRESS
        worker.start_server("store", serve)
        worker.replace(f"{__name__}:launch_kernel", launch)


class ForgetsTheBlocks(Harness):
    serves = ("NixlConnector",)

    def decode_params(self, name, returned, settings):
        SEEN["returned"] = returned
        return {}


class ReplacesNothing(NativeHarness):
    def simulate(self, settings, worker):
        worker.replace("json:no_such_name", None)


class Raises(NativeHarness):
    def simulate(self, settings, worker):
        raise KeyError("mine")
