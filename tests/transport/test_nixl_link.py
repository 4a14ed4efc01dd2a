"""The order of a NIXL link's calls, against a scripted agent: real NIXL cannot be made to fail on cue."""

import pytest
import torch

from cluster.transport import nixl
from cluster.transport.base import UnstoppableCopy


class Disconnected(RuntimeError):
    pass


class Agent:
    def __init__(self, states):
        self.calls = []
        self.meanwhile = lambda: None
        self._states = iter(states)

    def get_xfer_descs(self, rows, kind):
        return rows

    def initialize_xfer(self, *_):
        return "request"

    def transfer(self, request):
        self.calls.append("transfer")
        return "PROC"

    def check_xfer_state(self, request):
        self.meanwhile()
        self.calls.append(state := next(self._states))
        if error := {"disconnected": Disconnected, "raise": RuntimeError}.get(state):
            raise error(state)
        return state

    def release_xfer_handle(self, request):
        self.calls.append("released")

    def remove_remote_agent(self, peer):
        self.calls.append("forgotten")


def link(agent, kind="DRAM"):
    region = nixl._Region(0, 64, kind, 3)
    return nixl._NixlLink(agent, b"peer", region, region, (RuntimeError,), Disconnected)


def test_a_read_has_stopped_once_its_connection_has_closed():
    agent = Agent(["disconnected"])
    assert link(agent).pull([0], [0]) == 0
    assert agent.calls == ["transfer", "disconnected", "released"]


@pytest.mark.parametrize(
    ("verb", "failure"), [("pull", "ERR"), ("pull", "raise"), ("push", "raise"), ("push", "disconnected")]
)
def test_a_failed_copy_whose_bytes_may_yet_land_is_never_reported_as_ended(monkeypatch, verb, failure):
    monkeypatch.setattr(nixl, "_DEATH_S", 0)
    with pytest.raises(UnstoppableCopy):
        getattr(link(Agent([failure])), verb)([0], [0])


def test_a_dead_peer_is_forgotten_but_not_in_mid_copy():
    idle, busy = Agent([]), Agent(["ERR"])
    link(idle).cut()
    copying = link(busy)
    busy.meanwhile = copying.cut
    assert copying.push([0], [0]) == copying.push([0], [0]) == 0
    assert (idle.calls, busy.calls) == (["forgotten"], ["transfer", "ERR", "released", "forgotten"])


def test_a_gpu_pool_makes_its_device_current_first(monkeypatch):
    agent = Agent(["DONE"])
    monkeypatch.setattr(torch.cuda, "set_device", agent.calls.append)
    assert link(agent, "VRAM").pull([0], [0]) == 1
    assert agent.calls[:2] == [3, "transfer"]
