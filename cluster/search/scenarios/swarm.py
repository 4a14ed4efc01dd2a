"""The swarm: expands a seed into a scenario that has most features off. Most are tiny, and some large."""

from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.search.scenarios import setups
from cluster.search.scenarios.faults import draw_faults
from cluster.search.scenarios.inputs import draw_inputs
from cluster.search.scenarios.requests import draw_workload, fitted
from cluster.search.scenarios.setups import Shape
from cluster.search.scenarios.tenants import draw_tenants
from cluster.subjects.registry import subject_for

_SHAPES: dict[Shape, float] = {
    "tiny": 79, "busy": 3, "crowded": 5, "real": 6, "wide": 3, "long": 3, "many": 1,
}  # fmt: skip


def scenario(base: Config, number: int, attempt: int = 0) -> Config:
    """`base` has its requests inline, unless they may vary. Each `attempt` gives another for the number."""
    rng, vary = Random(f"{base.seed}/{number}/{attempt}"), base.search.vary
    opening = number < subject_for(base).space.busy_opening
    shapes: dict[Shape, float] = {**_SHAPES, "busy": 200} if opening else _SHAPES
    shape: Shape = rng.choices(list(shapes), list(shapes.values()))[0] if "workload" in vary else "tiny"
    config = replace(base, runtime="sim", checks=True)
    if "layout" in vary:
        config = setups.draw_ranks(setups.draw_layout(config, rng, shape), rng, shape)
    if "groups" in vary:
        config = setups.draw_groups(config, rng, shape)
    if "policies" in vary:
        config = setups.draw_policies(config, rng, shape)
    config = subject_for(config).space.nearest_supported(config, rng)
    if "timing" in vary:
        config = setups.draw_timing(config, rng)
    if "workload" in vary:
        config = subject_for(config).space.suit_workload(draw_workload(config, rng, shape), rng)
    for _ in range(rng.choice([0, 0, 0, 0, 0, 1, 1, 3]) if "timing" in vary else 0):
        config = setups.add_delay(config, rng)
    config = fitted(config)
    if "pool" in vary:
        config = setups.draw_pool(config, rng, shape)
    if "faults" in vary:
        config = draw_faults(config, rng, shape)
    if "workload" in vary:
        config = draw_tenants(config, rng)
    config = subject_for(config).space.draw_clients(config, rng)
    return (
        draw_inputs(config, Random(f"{base.seed}/{number}/{attempt}/inputs"))
        if "workload" in vary
        else config
    )
