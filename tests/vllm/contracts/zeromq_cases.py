import threading
import time

import zmq
from sides import eventually, outcome

_QUIET_MS = 300  # how long to listen for what must not come


def cases(_):
    context, kept = zmq.Context(), []

    def opened(kind, owner=context, **options):
        kept.append(owner.socket(kind))
        for name, value in ({"linger": 0, "rcvtimeo": 20_000} | options).items():
            setattr(kept[-1], name, value)
        return kept[-1]

    def bound(kind, **options):
        sock = opened(kind, **options)
        return sock, f"tcp://127.0.0.1:{sock.bind_to_random_port('tcp://127.0.0.1')}"

    def connected(kind, address, **options):
        sock = opened(kind, **options)
        sock.connect(address)
        return sock

    def unbound():
        sock, address = bound(zmq.PULL)
        sock.close()
        time.sleep(0.1)  # it closes in the background
        return address

    def ending(linger):
        own, address = zmq.Context(), unbound()
        sock = connected(zmq.PUSH, address, owner=own, linger=linger)
        sock.send(b"last")
        sock.close()
        thread = threading.Thread(target=own.term, daemon=True)
        thread.start()
        return thread, address

    server, address = bound(zmq.REP)
    client = connected(zmq.REQ, address, req_relaxed=1, req_correlate=1)
    client.send(b"given up")
    first = server.recv()
    client.send(b"next")
    server.send(first)
    yield "a stale reply wakes a poll", bool(client.poll(20_000))
    yield "receiving a stale reply", outcome(client.recv, zmq.NOBLOCK)
    server.send(server.recv())
    yield "the reply after a stale one", client.recv().decode()

    yield "sending with no peer", outcome(connected(zmq.PUSH, unbound()).send, b"", zmq.NOBLOCK)
    immediate = connected(zmq.PUSH, unbound(), immediate=1)
    yield "sending with no peer, under IMMEDIATE", outcome(immediate.send, b"", zmq.NOBLOCK)

    thread, address = ending(linger=-1)
    thread.join(_QUIET_MS / 1000)
    yield "term blocks on a message for a dead peer", thread.is_alive()
    receiver = opened(zmq.PULL)
    receiver.bind(address)
    thread.join(20)
    yield "and returns once it is sent", [thread.is_alive(), receiver.recv_string()]
    thread, _ = ending(linger=50)
    thread.join(20)
    yield "term blocks past its LINGER", thread.is_alive()

    address = unbound()
    subscriber, publisher = connected(zmq.SUB, address, reconnect_ivl=1000), opened(zmq.PUB)
    subscriber.setsockopt(zmq.SUBSCRIBE, b"")
    time.sleep(0.1)  # its first try is refused, so it cannot have joined by the time of the first message
    publisher.bind(address)
    publisher.send(b"early")
    eventually(lambda: publisher.send(b"later") or subscriber.poll(10))
    yield "the first message that a slow joiner gets", subscriber.recv_string()

    for handover in 0, 1:
        router, address = bound(zmq.ROUTER, router_handover=handover)
        connected(zmq.DEALER, address, identity=b"same").send(b"first")
        router.recv_multipart()
        connected(zmq.DEALER, address, identity=b"same").send(b"second")
        served = router.poll(20_000 if handover else _QUIET_MS)
        yield f"a repeated identity is served, with ROUTER_HANDOVER={handover}", bool(served)
