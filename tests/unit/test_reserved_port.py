"""The port that a live vLLM worker picks before its engine listens there."""

import errno
import socket
import sys

import pytest

from cluster.subjects.vllm.connectors.servers import HOST, reserve_port


@pytest.mark.skipif(sys.platform != "linux", reason="SO_REUSEADDR means something else here")
def test_a_reserved_port_is_taken_and_yet_its_own_server_can_listen_there():
    port = reserve_port()
    with socket.socket() as other, pytest.raises(OSError) as refusal:
        other.bind((HOST, port))
    assert refusal.value.errno == errno.EADDRINUSE
    with socket.create_server((HOST, port)) as server, socket.create_connection((HOST, port)) as client:
        accepted, peer = server.accept()
        accepted.close()
        assert peer == client.getsockname()
