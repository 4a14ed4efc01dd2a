"""Which node each worker gets, and what a user is told when there is no room."""

import msgspec
import pytest

from cluster.protocol.config import Config
from cluster.protocol.errors import RunError
from cluster.protocol.layout import Group, Layout
from cluster.runtime.live.placement import PlacementPlanner, RayNode

GIB = 1 << 30
LAYOUT = Layout(groups=(Group("full"),), block_size=16, page_bytes=1 << 20, vocab_size=9, max_context=99)


def node(name, cpus=8, gpus=0, gib=64):
    return RayNode(name, name, cpus, gpus, gib * GIB)


def planner(**settings):
    """Each pool takes 1 GiB."""
    return PlacementPlanner(msgspec.convert({"engine": {"blocks": 1024}, **settings}, Config), LAYOUT)


def homes(assignments):
    return {name: assignment.node.id for name, assignment in assignments.items()}


def test_each_worker_gets_a_whole_gpu_where_there_are_enough():
    assignments, notices = planner().plan([node("a", gpus=1), node("b", gpus=2)])
    assert [(assignment.node.id, assignment.gpus) for assignment in assignments.values()] == [
        ("b", 1),
        ("b", 1),
    ]
    assert not notices


def test_auto_falls_to_a_share_of_the_cores_and_says_why():
    assignments, notices = planner().plan([node("a", cpus=7, gpus=1)])
    assert [(assignment.gpus, assignment.threads) for assignment in assignments.values()] == [(0, 3), (0, 3)]
    assert "2 GPUs needed, 1 free" in notices[0]


def test_more_workers_than_cores_share_them():
    assignments, _ = planner(workers={"colocated": 3}).plan([node("a", cpus=2)])
    assert sum(assignment.cpus for assignment in assignments.values()) <= 2
    assert {assignment.threads for assignment in assignments.values()} == {1}


def test_workers_spread_before_they_share_cores():
    assert set(homes(planner().plan([node("a", cpus=1), node("b", cpus=1)])[0]).values()) == {"a", "b"}


def test_cuda_with_too_few_gpus_is_refused_with_the_numbers():
    with pytest.raises(RunError, match=r"device: cuda: 2 GPUs needed, 1 free; placement\.share_gpu"):
        planner(device="cuda").plan([node("a", gpus=1)])


def test_cpu_leaves_the_gpus_alone():
    assignments, notices = planner(device="cpu").plan([node("a", gpus=2)])
    assert not notices and not any(assignment.gpus for assignment in assignments.values())


def test_workers_share_a_gpu_only_when_asked_and_only_if_they_must():
    sharing = planner(device="cuda", placement={"share_gpu": True})
    assert [assignment.gpus for assignment in sharing.plan([node("a", gpus=1)])[0].values()] == [0.5, 0.5]
    assert [assignment.gpus for assignment in sharing.plan([node("a", gpus=2)])[0].values()] == [1, 1]


def test_pools_and_offload_tiers_that_exceed_the_memory_are_refused():
    with pytest.raises(RunError, match=r"2 workers each need 2\.00 GiB of memory, but a has 3\.00 GiB free"):
        planner(offload={"blocks": 1024}).plan([node("a", gib=3)])


def test_roles_are_kept_on_different_nodes():
    apart = planner(placement={"roles": "different_nodes"}, workers={"prefill": 1, "decode": 3})
    assignments, _ = apart.plan([node("small", gpus=1), node("large", gpus=4)])
    assert homes(assignments) == {
        "prefill-0": "small",
        "decode-0": "large",
        "decode-1": "large",
        "decode-2": "large",
    }
    with pytest.raises(RunError, match="different_nodes needs two nodes, and there is one"):
        apart.plan([node("a")])


def test_roles_are_kept_on_one_node():
    together = planner(placement={"roles": "same_node"}, device="cuda")
    with pytest.raises(RunError, match="same_node cannot be met on 2 nodes"):
        together.plan([node("a", gpus=1), node("b", gpus=1)])
    assert set(homes(together.plan([node("a", gpus=1), node("b", gpus=2)])[0]).values()) == {"b"}


def test_a_worker_whose_node_is_gone_moves_only_where_the_rule_allows():
    apart = planner(placement={"roles": "different_nodes"})
    assignments, _ = apart.plan([node("a"), node("b")])
    left = node(assignments["prefill-0"].node.id, cpus=0)
    assert apart.move("decode-0", assignments, [left]) is None
    assert apart.move("decode-0", assignments, [left, node("c")]).node.id == "c"
    assert planner().move("decode-0", assignments, [left]).node == left


@pytest.mark.parametrize(("device", "cause"), [("cpu", "device is cpu"), ("auto", "2 GPUs needed, 0 free")])
def test_the_cuda_transport_without_gpus_is_refused(device, cause):
    with pytest.raises(RunError, match=f"cuda needs GPUs.*{cause}"):
        planner(device=device, transfer={"transport": "cuda"}).plan([node("a")])


def test_each_rank_gets_a_gpu_and_a_workers_ranks_share_a_node():
    ranked = planner(ranks={"prefill": 2, "decode": 4}, device="cuda")
    assignments, _ = ranked.plan([node("a", gpus=2), node("b", gpus=4)])
    assert {name: (each.node.id, each.ranks, each.gpus) for name, each in assignments.items()} == {
        "decode-0": ("b", 4, 1),
        "prefill-0": ("a", 2, 1),
    }
    with pytest.raises(RunError, match="the ranks of a worker must share a node"):
        ranked.plan([node("a", gpus=3), node("b", gpus=3)])
    with pytest.raises(RunError, match="6 GPUs needed, 4 free"):
        ranked.plan([node("a", gpus=4)])


def test_more_processes_than_memory_holds_are_refused_however_small_their_pools():
    workers, ranks = {"prefill": 1024, "decode": 1024}, {"prefill": 4, "decode": 4}
    with pytest.raises(RunError, match="8,192 processes need at least"):
        planner(workers=workers, ranks=ranks, engine={"blocks": 1}).plan([node("a")])
