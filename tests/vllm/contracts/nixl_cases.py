import os
import time

import numpy as np
from sides import eventually, outcome

SIZE = 1 << 20
os.environ.update(
    UCX_TLS="tcp,self",
    UCX_NET_DEVICES="lo",
    UCX_MODULES="^ib,rdmacm",
    NIXL_LOG_LEVEL="FATAL",
    UCX_LOG_LEVEL="fatal",
)


class Agent:
    def __init__(self, name="peer", fill=7):
        import nixl

        self.agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=["UCX"]))
        self.pool, self.late = np.full(SIZE, fill, np.uint8), np.zeros(64, np.uint8)
        self.heard = []
        self.agent.register_memory([(self.pool.ctypes.data, SIZE, 0, "")], "DRAM")

    def handshake(self):
        metadata = self.agent.get_agent_metadata()
        self.agent.register_memory([(self.late.ctypes.data, 64, 0, "")], "DRAM")
        return metadata, self.pool.ctypes.data, self.late.ctypes.data

    def notifications(self):
        self.heard += [each.decode() for sent in self.agent.get_new_notifs().values() for each in sent]
        return self.heard


def cases(new_peer):
    peer, me = new_peer(Agent), Agent("me", fill=0)
    agent = me.agent
    metadata, theirs, late = peer.ask("handshake")
    name = agent.add_remote_agent(metadata)

    def read(message=b"", size=SIZE, source=theirs, kind="DRAM", device=0, operation="READ"):
        sides = [agent.get_xfer_descs([(at, size, device)], kind) for at in (me.pool.ctypes.data, source)]
        return agent.initialize_xfer(operation, *sides, name, message)

    def end_of(handle):
        eventually(lambda: outcome(agent.check_xfer_state, handle) != "PROC")
        return outcome(agent.check_xfer_state, handle)

    def has_heard(message):
        """Notifications keep their order, so one that is sent now shows what came before it."""
        marker = f"marker {time.monotonic_ns()}"
        agent.send_notif(name, marker.encode())
        assert eventually(lambda: marker in peer.ask("notifications"))
        return message in peer.ask("notifications")

    def landed():
        return bool(eventually(lambda: (me.pool == 7).all()))

    first = read()
    agent.transfer(first)
    yield "a read brings the peer's bytes", [end_of(first), landed()]

    me.pool[:], polled = 0, read(b"polled")
    with peer.frozen():
        yield "a transfer runs after its post", [agent.transfer(polled), agent.check_xfer_state(polled)]
        yield "posting a running handle again", outcome(agent.transfer, polled)
    yield "a notification before a poll", [landed(), has_heard("polled")]
    yield "a notification after a poll", [end_of(polled), has_heard("polled")]

    me.pool[:], released = 0, read(b"released")
    with peer.frozen():
        agent.transfer(released)
        yield (
            "releasing a running handle",
            [outcome(agent.release_xfer_handle, released), bool(me.pool.any())],
        )
    yield "what follows that release", [landed(), has_heard("released")]

    yield "the wrong type of memory", outcome(lambda: read(kind="VRAM"))
    yield "the wrong device", outcome(lambda: read(device=3))
    yield "memory past the registered", outcome(lambda: read(source=theirs + 1))
    yield "memory registered after the handshake", outcome(lambda: read(size=64, source=late))
    yield "an operation in lower case", outcome(lambda: read(operation="read"))
    yield "polling before the post", outcome(agent.check_xfer_state, read())

    running, unposted = read(), read()
    with peer.frozen():
        agent.transfer(running)
        peer.kill()
    yield "polling a transfer whose peer died", end_of(running)
    yield "notifying a dead peer", outcome(agent.send_notif, name, b"late")
    yield "posting to a dead peer", outcome(agent.transfer, unposted)
