"""Writes a finding in vLLM as one pytest file."""

import json
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import vllm
from msgspec.structs import asdict

from cluster.check.hand_offs import tokens_due
from cluster.model.describe import describe
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.results import HOST_TABLE, Violation
from cluster.protocol.subject import ExportedTest, Replay
from cluster.protocol.tags import Images
from cluster.protocol.workload import Tenant
from cluster.standins.device import tensors
from cluster.subjects.export.places import places
from cluster.subjects.export.pytest_file import fails_with, last_assertions, source_of
from cluster.subjects.export.script import prompt_literal, shortened
from cluster.subjects.export.table_check import assert_no_request_in
from cluster.subjects.hosted.node import LONGEST_WAIT_S
from cluster.subjects.vllm.arguments import MODEL_FOLDER
from cluster.subjects.vllm.defaults import max_model_len
from cluster.subjects.vllm.export.recorder import VllmRecorder
from cluster.subjects.vllm.export.table_check import tables_of
from cluster.subjects.vllm.installed import OFFLINE
from cluster.subjects.vllm.model.edges import install_torch_operations
from cluster.subjects.vllm.options import options_of
from cluster.subjects.vllm.transfer_config import connectors_of, harness_for, leaves, settings_for
from cluster.subjects.vllm.waits import IDLE_WAIT_S

_GROUPS = {
    "full": "full attention{dtype}",
    "window": "a sliding window of {window}{dtype}",
    "private_window": "a sliding window of {window}{dtype}, with `bounded_replay`",
    "ring": "a circular buffer{dtype}",
    "recurrent": "Mamba-2 states",
}


def export(config: Config, violation: Violation, replay: Replay) -> ExportedTest:
    if options_of(config).copies:
        raise InputError("kvrig plays this connector's worker half, so there is no real code to export")
    if any(fault.breaks_contract for fault in config.faults):
        raise InputError(
            "a fault of the repro breaks vLLM's contract, so it shows no bug of vLLM's to export"
        )
    layout, recorder = describe(config).layout, VllmRecorder()
    recorder.record(replay)
    model, arguments = _shared_arguments(config, recorder)
    recorder.constants |= {"MODEL": model | {"max_position_embeddings": 1 << 20}, "ARGS": arguments}
    asks_for_cuda = any(
        "kv_connector_module_path" in each or harness.own or harness.asks_for_cuda(each)
        for each in connectors_of(config)
        for harness in [harness_for(each, config)]
    )
    on_device = asks_for_cuda or recorder.ran(tensors.queue_operation)
    installers = recorder.model_installers + [install_torch_operations] * on_device
    lines = [f"{recorder.expression(install)}()" for install in installers]
    lines += shortened(recorder.lines, violation)
    source = source_of(
        recorder,
        violation,
        [*lines, *_ending(recorder, violation, config), *last_assertions(violation)],
        engine=f"vLLM {vllm.__version__}",
        variables=OFFLINE | {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"},
        first_import="vllm.v1.worker.cpu.shm",
        called=[
            *recorder.called,
            *[assert_no_request_in, tables_of] * violation.rule.startswith(HOST_TABLE),
        ],
    )
    needs = list(_needs(config, model, arguments, recorder.settings))
    return ExportedTest(source, needs, places(recorder, violation, layout.block_size), fails_with(violation))


def _shared_arguments(config: Config, recorder: VllmRecorder) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's config, and what all engines are given. The rest joins each engine's own settings."""
    first, *others = recorder.arguments.values()
    shared = {name: value for name, value in first.items() if all(each.get(name) == value for each in others)}
    for engine, arguments in recorder.arguments.items():
        recorder.settings[engine] |= {name: value for name, value in arguments.items() if name not in shared}
    del shared["model"]
    plain = json.loads((MODEL_FOLDER / "config.json").read_text(encoding="utf-8"))
    model = shared.pop("hf_config", None) or plain | shared.pop("hf_overrides")
    return model, shared | {
        "max_model_len": max_model_len(config)
    } if "max_model_len" not in first else shared


def _ending(recorder: VllmRecorder, violation: Violation, config: Config) -> Iterator[str]:
    """What was stored or cached wrongly does harm only at a hit, so the block's owners are asked again."""
    options = ["wait_s=0"] * (violation.rule == "unexplained-expiry")  # no lease may have to run out
    if violation.rule == "unexplained-wait":
        killed = any(fault.kind == "kill" for fault in config.faults)
        options.append(f"wait_s={LONGEST_WAIT_S if killed else IDLE_WAIT_S}")
    end = f"run_to_end({', '.join(options + ['in_order=True'] * (violation.check == 'progress'))})"
    yield end
    if violation.worker not in recorder.alive:
        return
    name, role = recorder.alive[violation.worker], config.workers.roles()[violation.worker]
    if violation.check == "outcome":
        yield f"{name}.assert_none_failed()"
    if violation.rule == "unexplained-recompute":
        request, length = recorder.handed_off[violation.worker, violation.request or 0]
        yield f"{name}.assert_handed_off({request!r}, tokens={tokens_due(length, config.engine.block_size)})"
    if violation.rule.startswith(HOST_TABLE):
        yield f"assert_no_request_in(tables_of({name}), {violation.rule.removeprefix(f'{HOST_TABLE}-')!r})"
    in_pool = violation.rule == "cached-too-soon"
    stores = not all(harness_for(each, config).hands_off for each in leaves(settings_for(config, role)))
    if violation.check not in ("race", "publish") or not (stores or in_pool):
        return
    size, whole = config.engine.block_size, dict[tuple[tuple[int, ...], Tenant, Images], None]()
    if violation.check == "race":
        owned = [event for event in recorder.blocks[violation.worker, violation.block or 0] if event.owner][
            -2:
        ]
    else:
        entry = (violation.position or 0) // size
        events = [e for (at, _), events in recorder.blocks.items() if at == violation.worker for e in events]
        owned = [
            e for e in events if e.owner and e.owner.request.id == violation.request and e.entry == entry
        ]
    for event in owned:
        known, request = event.owner.tokens, event.owner.request
        for blocks in event.entry + 1, len(known) // size:  # a window is often stored only at a prompt's end
            if event.entry < blocks <= len(known) // size:
                images = tuple(each for each in request.images if each[1] < blocks * size)
                length = max([blocks * size, *[offset + count for _, offset, count in images]])
                whole[tuple(known[:length]), request.tenant, images] = None
    for number, (tokens, tenant, shown) in enumerate(whole):
        keys = asdict(tenant) | {"images": shown}
        sender = "".join(f", {key}={value!r}" for key, value in keys.items() if value)
        if not in_pool:
            yield f"{name}.forget_cached_blocks()"
        yield f"{name}.add('again{number}', {prompt_literal([*tokens, 0])}, max_tokens=1{sender})"
        yield end


def _needs(
    config: Config, model: dict[str, Any], arguments: dict[str, Any], engines: dict[str, dict[str, Any]]
) -> Iterator[str]:
    if groups := model.get("tag_groups"):
        yield "KV cache groups: " + "; ".join(
            _GROUPS[each["kind"]].format(
                window=each["window"], dtype=f" in {each['dtype']}" * bool(each["dtype"])
            )
            for each in groups
        )
    else:
        yield f"The KV cache specs of `{model['architectures'][0]}`, with {model['num_hidden_layers']} layers"
    yield "Engine arguments: " + ", ".join(f"`{name}={value!r}`" for name, value in arguments.items())
    for engine, settings in engines.items():
        for name, value in settings.items():
            text = repr(value).replace("`", "\\x60")
            yield f"`{name}` of `{engine}`: `{text}`"
    if any("lmcache" in harness_for(each, config).packages for each in connectors_of(config)):
        yield f"The `lmcache` package, {version('lmcache')}"
