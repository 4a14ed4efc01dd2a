import os
from contextlib import nullcontext

import numpy as np
from sides import RealPeer, eventually

MIB = 1 << 20
os.environ.update(MC_TCP_BIND_ADDRESS="127.0.0.1", MC_LOG_LEVEL="ERROR", MC_STORE_MEMCPY="0")


def cases(new_peer):
    from mooncake.store import MooncakeDistributedStore

    from cluster.subjects.vllm.connectors.mooncake_store import master_server

    with master_server() if new_peer is RealPeer else nullcontext("") as master:
        store, pool = MooncakeDistributedStore(), np.full(8 * MIB, 7, np.uint8)
        assert store.setup("127.0.0.1", "P2PHANDSHAKE", 16 * MIB, MIB, "tcp", "", master) == 0
        assert store.register_buffer(pool.ctypes.data, pool.nbytes) == 0

        def put(key, size=64, buffer=pool):
            return store.batch_put_from_multi_buffers([key], [[buffer.ctypes.data]], [[size]])[0]

        def get(key, size=64, buffer=pool):
            return store.batch_get_into_multi_buffers([key], [[buffer.ctypes.data]], [[size]])[0]

        yield "a put, and the same again", [put("a"), put("a")]
        pool[:] = 0
        yield "a get brings the bytes", [get("a"), bool((pool[:64] == 7).all())]
        yield "a look-up", store.batch_is_exist(["a", "b"])
        yield "a get of what is not there", get("b")
        yield "a get into too little room", get("a", size=32)
        yield "a put from a buffer that is not registered", put("c", buffer=np.zeros(64, np.uint8))
        yield "a get into a buffer that is not registered", get("a", buffer=np.zeros(64, np.uint8))
        yield "puts into a store that fills", [put(f"large {number}", 6 * MIB) for number in range(3)]
        yield "it has room later", eventually(lambda: put("large 2", 6 * MIB) == 0)
