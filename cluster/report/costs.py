"""Says where a simulated run's times come from, and warns where that is not its model."""

from collections.abc import Iterator
from typing import Any

from cluster.driver.experiment import Experiment
from cluster.driver.sizing import gpu_blocks, with_pool
from cluster.protocol.config import FROM_GPU
from cluster.protocol.cost import Cost
from cluster.report.accuracy import EXPECTED_ERROR, outside_measured


def describe_costs(experiment: Experiment) -> dict[str, Any] | None:
    config, layout = experiment.config, experiment.layout
    if config.runtime != "sim":
        return None
    cost, shape = config.cost, layout.shape
    own_bytes = shape.kv_bytes_per_token if shape else layout.page_bytes // layout.block_size
    costs: dict[str, Any] = {
        "steps": _source(cost) + (f", times {cost.step_scale:g}" if cost.step_scale != 1 else ""),
        "expected_error": None,
        "kv_bytes_per_token": cost.kv_bytes_per_token or own_bytes,
    }
    if shape:
        parameters, weight_bytes = shape.weights.parameters, shape.weights.bytes
        costs |= {"state_bytes": shape.state_bytes, "parameters": parameters, "weight_bytes": weight_bytes}
    if cost.gpu:
        roles = config.rank_counts
        costs["pool_blocks"] = {role: with_pool(config, layout, role).engine.blocks for role in roles}
        costs["expected_error"] = EXPECTED_ERROR["colocated" if config.workers.colocated else "disaggregated"]
        costs["outside_measured"] = list(outside_measured(experiment))
    return costs


def _source(cost: Cost) -> str:
    if cost.gpu:
        return f"the model's shape on {cost.gpu if isinstance(cost.gpu, str) else 'the GPU in cost.gpu'}"
    if cost.steps_are_default:
        return "the default coefficients, which know nothing of the model or a GPU"
    return "the coefficients of the config or its profile"


def cost_warnings(experiment: Experiment) -> list[str]:
    config, layout = experiment.config, experiment.layout
    roles = config.rank_counts
    if config.runtime != "sim":
        return (
            ["cost.gpu is for the simulator; these times are this cluster's own"] if config.cost.gpu else []
        )
    if config.cost.gpu:
        return list(_gpu_warnings(experiment))
    if layout.shape:
        return [
            f"step times and the pool's size do not come from {config.model}: any model would get the same. "
            "Set cost.gpu, unless the costs were measured on this one"
        ]
    if config.slo and any(config.ranks.of(role) > config.cost.gpus_per_worker for role in roles):
        return ["more ranks make no step quicker here; that takes a real model and cost.gpu"]
    return []


def _gpu_warnings(experiment: Experiment) -> Iterator[str]:
    config, engine = experiment.config, experiment.config.engine
    for what in outside_measured(experiment):
        yield f"no measured run had {what}, so the error may be larger than expected"
    if engine.draft_tokens and engine.draft_acceptance is None:
        yield "made-up tokens decide which drafts are accepted; set engine.draft_acceptance"
    for role in config.rank_counts:
        if engine.blocks != FROM_GPU and engine.blocks > (
            most := gpu_blocks(config, experiment.layout, role)
        ):
            yield f"engine.blocks is {engine.blocks:,}, but a {role} worker's GPUs hold only {most:,}"
