import asyncio
import contextlib
import socket
import threading
import time

import httpx2
import psutil
import pytest
import requests
import uvicorn
import zmq
import zmq.asyncio
from aiohttp import web
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from cluster.standins.errors import SimulatorError


def open_socket(context, kind, **options):
    sock = context.socket(kind)
    for name, value in ({"linger": 0, "rcvtimeo": 5000} | options).items():
        setattr(sock, name, value)
    return sock


def conversation(context, address):
    seen = []

    def attempt(act, *arguments):
        try:
            seen.append(act(*arguments))
        except zmq.ZMQError as error:
            seen.append(error.errno)

    early = open_socket(context, zmq.REQ, identity=b"early")
    early.connect(address + "a")
    early.send(b"before the bind")
    attempt(early.send, b"out of turn")
    router = open_socket(context, zmq.ROUTER, router_mandatory=1)
    router.bind(address + "a")
    attempt(router.recv_multipart)
    attempt(router.recv, zmq.NOBLOCK)
    attempt(router.send_multipart, [b"nobody", b"lost"])
    router.send_multipart([b"early", b"", b"one", b"two"])
    attempt(early.recv)
    attempt(early.getsockopt, zmq.RCVMORE)
    attempt(early.recv)

    rep, dealer = open_socket(context, zmq.REP), open_socket(context, zmq.DEALER)
    rep.bind(address + "b")
    dealer.connect(address + "b")
    dealer.send_multipart([b"hop", b"", b"ask"])
    attempt(rep.poll, 5000)
    attempt(rep.recv_string)
    rep.send_json({"a": 1})
    attempt(dealer.recv_multipart)

    impatient = open_socket(context, zmq.REQ, req_relaxed=1, req_correlate=1)
    impatient.connect(address + "b")
    impatient.send(b"given up on")
    late = rep.recv()
    impatient.send(b"asked next")
    rep.send(late)
    rep.send(rep.recv())
    attempt(impatient.recv)

    monitor = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    rep.close()
    seen.append(monitor.recv_multipart()[0][:2])
    context.destroy()
    return seen


def test_zeromq_behaves_as_the_real_library_does(world, tmp_path_factory):
    address = f"ipc://{tmp_path_factory.mktemp('z')}/"
    assert world.process("p").call(conversation, zmq.Context(), address) == conversation(
        zmq.Context(), address
    )


def test_a_message_wakes_another_process_and_its_death_is_noticed(world):
    async def serve():
        router = open_socket(zmq.asyncio.Context(), zmq.ROUTER, rcvtimeo=-1)
        router.bind("tcp://0.0.0.0:5600")
        while True:
            await router.send_multipart(await router.recv_multipart())

    server, client = world.process("server"), world.process("client")
    server.spawn(lambda: asyncio.run(serve()))
    server.run(0)
    sock = client.call(open_socket, zmq.Context(), zmq.REQ)
    sock.connect("tcp://localhost:5600")
    client.call(sock.send, b"echo")
    assert world.woken() == [server]
    assert client.call(sock.recv) == b"echo"
    server.kill()
    client.call(sock.send, b"anyone?")
    with pytest.raises(zmq.Again):
        client.call(sock.recv)
    assert world.now_ns == 5 * 10**9


def serve_with_uvicorn():
    async def double(request):
        return JSONResponse(2 * await request.json())

    app = Starlette(routes=[Route("/double", double, methods=["POST"])])
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    threading.Thread(target=server.run, args=([socket.create_server(("0.0.0.0", 8998))],)).start()
    while not server.started:
        time.sleep(0.01)


def serve_with_aiohttp():
    async def double(request):
        return web.json_response(2 * await request.json())

    app, loop = web.Application(), asyncio.new_event_loop()
    app.router.add_post("/double", double)
    runner = web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "0.0.0.0", 8998).start())
    threading.Thread(target=loop.run_forever).start()


def post_with_async_httpx(url, **keywords):
    async def post():
        async with httpx2.AsyncClient() as client:
            return await client.post(url, **keywords)

    return asyncio.run(post())


@pytest.mark.parametrize("serve", [serve_with_uvicorn, serve_with_aiohttp])
@pytest.mark.parametrize("post", [requests.post, httpx2.post, post_with_async_httpx])
def test_real_servers_answer_real_clients_with_no_socket(world, serve, post):
    def ask(path="double"):
        return post(f"http://127.0.0.1:8998/{path}", json=21, timeout=3)

    before = psutil.Process().net_connections()
    server, client = world.process("server"), world.process("client")
    server.call(serve)
    assert client.call(ask).json() == 42
    assert client.call(ask, "missing").status_code == 404
    assert all(each in before for each in psutil.Process().net_connections())
    server.paused = True
    with pytest.raises((requests.Timeout, httpx2.TimeoutException)):
        client.call(ask)
    server.kill()
    with pytest.raises((requests.ConnectionError, httpx2.ConnectError)):
        client.call(ask)


def test_a_plain_connection_is_refused_as_a_gap_of_the_simulator(world):
    def main():
        with contextlib.suppress(Exception):
            socket.create_connection(("127.0.0.1", 9))

    with pytest.raises(SimulatorError, match="plain TCP"):
        world.process("p").call(main)
