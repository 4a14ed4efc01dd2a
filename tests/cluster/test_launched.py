"""A cluster that `ray up` starts from the shipped file, on hosts that are closed network namespaces.

The tests share it and run in order: the later ones take it apart.
"""

import shutil
import time
from contextlib import closing

import pytest

from cluster.transport.tcp.link import SILENCE_S
from tests.support.checkpoints import write_checkpoint
from tests.support.command import kvrig, read_lines, read_summary
from tests.support.hosts import CHECKOUT, Hosts, skip_unless_hosts_can_be_built
from tests.support.live import PATIENCE_S, wait_for

LAUNCHER = "configs/ray/on-premises.yaml"
NODES = ("head", "worker1", "worker2")
ACTOR = "ray::WorkerActo"  # as the kernel cuts the name
AWAIT_NODES = """
import ray, time
ray.init("auto")
while sum(node["Alive"] for node in ray.nodes()) < 3:
    time.sleep(0.2)
"""
EXPERIMENT = """
model: ./model
device: cpu
workload: {synthetic: {requests: 16, prompt_tokens: 400, output_tokens: 8}}
"""


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    skip_unless_hosts_can_be_built()
    folder = tmp_path_factory.mktemp("experiment")
    write_checkpoint(folder / "model", max_shard_size="100KB")
    (folder / "config.yaml").write_text(EXPERIMENT)
    return folder


@pytest.fixture(scope="module")
def hosts(experiment, tmp_path_factory):
    """Only the head has the experiment and its model, and the workers cannot import kvrig."""
    with closing(Hosts(tmp_path_factory.mktemp("hosts"))) as hosts:
        hosts.up("laptop", *NODES)
        shutil.copytree(experiment, hosts.path("head", "/tmp/experiment"))
        # `ray up` hashes every file in its folder, and the environments in this one are gigabytes.
        clone = hosts.path("laptop", "/tmp/clone")
        shutil.copytree(CHECKOUT, clone, ignore=shutil.ignore_patterns(".venv*", ".git", ".*_cache", "runs"))
        (clone / ".venv").mkdir()
        (clone / ".venv/pyvenv.cfg").touch()
        hosts.run("laptop", "env", "--chdir=/tmp/clone", "ray", "up", "--yes", LAUNCHER)
        hosts.start("laptop", "ray", "dashboard", LAUNCHER)  # it ends with its host
        yield hosts


@pytest.fixture(scope="module")
def tokens_on_one_machine(experiment, hosts):
    """This runs while the head is starting the workers."""
    done = kvrig("run", experiment / "config.yaml", "--out", experiment / "run")
    assert done.returncode == 0, done.stdout + done.stderr
    hosts.run("head", "python", "-c", AWAIT_NODES)
    return tokens(experiment / "run")


def tokens(folder):
    return [row["output_token_ids"] for row in read_lines(folder / "requests.jsonl")]


def submit(hosts, name):
    command = f"kvrig run /tmp/experiment/config.yaml --set placement.roles=different_nodes --out /tmp/{name}"
    return hosts.start(
        "laptop", "ray", "job", "submit", "--address=http://127.0.0.1:8265", "--", *command.split()
    )


def fetch(hosts, job, name):
    output, _ = job.communicate(timeout=PATIENCE_S)
    assert job.returncode == 0 and "PASSED" in output, output
    hosts.run("laptop", "ray", "rsync-down", LAUNCHER, f"/tmp/{name}", "/tmp/")
    return hosts.path("laptop", f"/tmp/{name}")


def cut_in_mid_transfer(hosts, name):
    """Submit a job over slow links, and once KV is queued on one, cut off a worker's host, never the head."""

    def kv_is_queued():
        sockets = [line.split() for node in NODES for line in hosts.run(node, "ss", "-Htnp").splitlines()]
        return job.poll() is not None or any(ACTOR in each[-1] and int(each[2]) > 30_000 for each in sockets)

    for node in NODES:
        hosts.do("throttle", node, "1mbit")
    job = submit(hosts, name)
    wait_for(kv_is_queued, "a transfer")
    assert job.poll() is None, job.stdout.read()
    victim = next(node for node in NODES[1:] if ACTOR in hosts.programs(node))
    hosts.do("cut", victim)
    for node in NODES:
        hosts.do("throttle", node, "off")
    return job, victim


def test_the_head_gets_the_checkout_without_its_environment(hosts):
    copied = {each.name for each in hosts.path("head", "/run/home/kvrig").iterdir()}
    assert {"pyproject.toml", "cluster"} <= copied and ".venv" not in copied


def test_a_job_on_two_hosts_goes_over_tcp_and_gives_the_same_tokens(hosts, tokens_on_one_machine):
    folder = fetch(hosts, submit(hosts, "plain"), "plain")
    summary = read_summary(folder)
    assert len({worker["node"] for worker in summary["workers"]}) == 2
    assert summary["transports"] == {"decode-0 <- prefill-0": "tcp"}
    assert tokens(folder) == tokens_on_one_machine
    assert not any(list(hosts.path(node, "/tmp").glob("kvrig*")) for node in NODES)


def test_a_link_that_is_cut_in_mid_transfer_and_heals_loses_no_request(hosts, tokens_on_one_machine):
    job, victim = cut_in_mid_transfer(hosts, "cut")
    time.sleep(SILENCE_S + 4)  # the length of the outage: the transfer gives up, and Ray does not
    hosts.do("heal", victim)
    folder = fetch(hosts, job, "cut")
    assert read_summary(folder)["transfers"]["failed"] > 0
    assert tokens(folder) == tokens_on_one_machine


def test_a_worker_whose_node_is_killed_moves_to_another_and_no_request_is_lost(hosts, tokens_on_one_machine):
    job, victim = cut_in_mid_transfer(hosts, "kill")
    hosts.do("kill", victim)
    folder = fetch(hosts, job, "kill")
    assert any("node" in notice and "lost" in notice for notice in read_summary(folder)["notices"])
    assert tokens(folder) == tokens_on_one_machine


def test_ray_down_leaves_nothing(hosts):
    hosts.run("laptop", "ray", "down", "--yes", LAUNCHER)
    for node in filter(hosts.is_up, NODES):
        wait_for(lambda node=node: set(hosts.programs(node)) <= {"hosts.sh", "sleep", "sshd", "bash"}, node)
        assert not list(hosts.path(node, "/dev/shm").iterdir())
