import os

import numpy as np

SIZE = 4096
os.environ.update(MC_TCP_BIND_ADDRESS="127.0.0.1", MC_LOG_LEVEL="ERROR")


class Engine:
    def __init__(self, fill=7):
        from mooncake.engine import TransferEngine

        self.engine, self.pool = TransferEngine(), np.full(SIZE, fill, np.uint8)
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert self.engine.register_memory(self.pool.ctypes.data, SIZE) == 0

    def handshake(self):
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.pool.ctypes.data


def cases(new_peer):
    peer, me = new_peer(Engine), Engine(fill=0)
    engine, mine = me.engine, me.pool.ctypes.data
    name, theirs = peer.ask("handshake")

    def read(source=theirs, size=SIZE):
        return engine.batch_transfer_sync_read(name, [mine], [source], [size])

    yield "a read brings the peer's bytes", [read(), bool((me.pool == 7).all())]
    yield "memory past the registered", read(source=theirs + 1)
    yield "lists of unlike lengths", engine.batch_transfer_sync_read(name, [mine], [theirs], [1, 1])
    yield "registering memory twice", engine.register_memory(mine + 1, 8)
    yield "probing a live peer", engine.send_probe(name)
    peer.kill()
    yield "reading a dead peer", read()
    yield "probing a dead peer fails", engine.send_probe(name) < 0
