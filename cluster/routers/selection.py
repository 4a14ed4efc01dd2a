"""Which cases a config asks for, and the settings that they cannot run with."""

import difflib
from collections.abc import Iterator
from importlib.util import find_spec

from msgspec.structs import asdict

from cluster.driver.experiment import Experiment
from cluster.protocol.config import BUILTIN_MODELS, Config
from cluster.protocol.errors import InputError
from cluster.protocol.workload import Synthetic, Workload
from cluster.routers.cases import CASES, Case
from cluster.routers.command import check_command
from cluster.routers.stage import Stage, chat, completion
from cluster.routers.workload import GATES, KINDS
from cluster.subjects.groups import groups_of
from cluster.subjects.vllm.connectors.nixl import Nixl
from cluster.subjects.vllm.options import options_of
from cluster.subjects.vllm.transfer_config import connectors_of, harness_for

WORKLOAD, HEALED = "workload", "healed"

_FEWEST_BLOCKS = 128  # for each group
_SERVING_NEEDS = {  # beyond what the engine does
    "model_hosting_container_standards": "model-hosting-container-standards",
    "prometheus_fastapi_instrumentator": "prometheus-fastapi-instrumentator",
    "python_multipart": "python-multipart",
    "watchfiles": "watchfiles",
}
_MOST_WORKERS = 16
_MOST_REQUESTS = 10_000
# What the servers, the taps or the client would leave out in silence.
_UNUSED = ("ranks", "proxy", "offload", "placement", "capture_experts", "slo", "checks", "sweep", "repeats")


async def _healed(stage: Stage) -> None:
    """The suite then checks that the workers hold nothing."""
    for _ in stage.fleet.servers:
        await stage.ask(completion(stage.text()), chat(stage.text(), stream=True))


def case_names(config: Config) -> list[str]:
    assert config.router
    has_own = config.faults or config.workload != Workload(synthetic=Synthetic())
    names = config.router.cases or CASES
    own = [WORKLOAD] if has_own or WORKLOAD in names else []
    return [*(name for name in CASES if name in names), *own, HEALED]


def chosen_cases(config: Config, workload: Case) -> dict[str, Case]:
    every = CASES | {WORKLOAD: workload, HEALED: _healed}
    return {name: every[name] for name in case_names(config)}


def check_config(config: Config) -> None:
    assert config.router
    for message in _mistakes(config):
        raise InputError(message)
    check_command(config.router)


def check_installed() -> None:
    if missing := [package for module, package in _SERVING_NEEDS.items() if not find_spec(module)]:
        raise InputError(f"router: `vllm serve` needs {', '.join(missing)}; see docs/routers.md")


def check_workload(experiment: Experiment) -> None:
    if len(experiment.items) * experiment.config.workload.passes > _MOST_REQUESTS:
        raise InputError(
            f"workload: a router is sent at most {_MOST_REQUESTS:,} requests; set `workload.limit`"
        )
    if any(item.tenant.adapter for item in experiment.items):
        raise InputError("workload: the servers behind a router have no adapters; leave out `adapter`")


def _mistakes(config: Config) -> Iterator[str]:
    assert config.router
    if (config.subject, config.runtime) != ("vllm", "ray") or config.workers.colocated:
        yield "router: needs `subject: vllm`, `runtime: ray`, and prefill and decode workers"
    if len(config.workers.roles()) > _MOST_WORKERS:
        yield f"workers: at most {_MOST_WORKERS} run behind a router"
    if config.model not in BUILTIN_MODELS or {each.kind for each in groups_of(config)} - {"full", "window"}:
        yield "model: behind a router, use `tiny-dense`, with no other `groups` than `full` and `window`"
    usual = asdict(Config())
    for key in _UNUSED:
        if getattr(config, key) != usual[key]:
            yield f"{key}: does not apply with a `router`; leave it out"
    if options_of(config).args:
        yield "vllm.args: with a `router`, give only what `engine` has a key for, and under `all`"
    if config.engine.draft_tokens:
        yield "engine.draft_tokens: does not apply with a `router`; leave it out"
    if not 4 <= config.engine.block_size <= 128:
        yield "engine.block_size: the cases need one from 4 to 128"
    if config.engine.blocks < (fewest := _FEWEST_BLOCKS * len(groups_of(config))):
        yield f"engine.blocks: the cases need at least {fewest}"
    connectors = connectors_of(config)
    if len(connectors) != 2 or any(type(harness_for(each, config)) is not Nixl for each in connectors):
        yield "vllm.kv_transfer_config: behind a router, kvrig runs only NixlConnector, in its pull mode"
    for key in "kv_lease_duration", "bidirectional_kv_xfer":
        if any(key in each.get("kv_connector_extra_config", {}) for each in connectors):
            yield f"vllm.kv_transfer_config: `{key}` does not apply with a `router`; leave it out"
    names = [*CASES, WORKLOAD, HEALED]
    for name in config.router.cases or ():
        if name not in names:
            nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
            yield f"router.cases: there is no case {name!r}; did you mean `{nearest}`?"
    if config.faults and config.router.worker:
        yield "faults: they strike at the taps, and with `router.worker` no leg passes a tap"
    for index, fault in enumerate(config.faults):
        if fault.kind not in KINDS:
            yield f"faults.{index}.kind: with a `router` it must be one of {', '.join(KINDS)}"
        if fault.point not in GATES or (fault.kind == "retry" and fault.point != "handoff"):
            points = "handoff" if fault.kind == "retry" else f"one of {', '.join(GATES)}"
            yield f"faults.{index}.when: with a `router` it must be {points}"
        if fault.after_others or fault.target or (fault.after and fault.point != "decode"):
            yield f"faults.{index}: a `router` takes no `after_others`, `target`, or `after` before decode"
        if fault.worker and fault.kind != "kill":
            yield f"faults.{index}.worker: with a `router`, only a `kill` takes one"
