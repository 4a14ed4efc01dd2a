"""How far a prediction from `cost.gpu` is likely to be off, and where nothing was measured to tell.

`cluster.experiments.calibrate.held_out` prints the figures, and a test holds them to it.
"""

from collections.abc import Iterator

from cluster.driver.experiment import Experiment

EXPECTED_ERROR = {
    "colocated": {"tpot": {"median": 0.14, "p90": 0.42}, "ttft": {"median": 0.55, "p90": 1.47}},
    "disaggregated": {"tpot": {"median": 0.13, "p90": 0.31}, "ttft": {"median": 0.75, "p90": 0.98}},
}
STEP_ERROR = max(errors["tpot"]["median"] for errors in EXPECTED_ERROR.values())

_GPUS = ("h100", "h200", "b200", "b300", "gb200", "gb300")
_BILLIONS = (8, 750)
_LONGEST_PROMPT = 15_000
_MOST_RANKS, _MOST_DATA_PARALLEL_RANKS = 16, 32
_MOST_RANKS_WITHOUT_EXPERTS = 8


def outside_measured(experiment: Experiment) -> Iterator[str]:
    """Each thing in this set-up that no measured run had."""
    config, shape, gpu = experiment.config, experiment.layout.shape, experiment.config.cost.data_sheet
    assert shape and gpu
    if config.cost.gpu not in _GPUS:
        yield f"a GPU other than {', '.join(_GPUS)}"
    if not _BILLIONS[0] <= shape.weights.parameters / 1e9 <= _BILLIONS[1]:
        yield f"a model of under {_BILLIONS[0]}B or over {_BILLIONS[1]}B parameters"
    if any(layers.window for layers in shape.attention):
        yield "layers with a window"
    if not shape.eight_bit_math and shape.weights.bytes < 1.9 * shape.weights.parameters:
        yield "quantised weights with 16-bit activations"
    if config.engine.draft_tokens:
        yield "drafts"
    if any(len(item.prompt) > _LONGEST_PROMPT for item in experiment.items):
        yield f"prompts of over {_LONGEST_PROMPT:,} tokens"
    for role in config.rank_counts:
        split = config.parallelism(role)
        most = _MOST_DATA_PARALLEL_RANKS if split.data_parallel_attention else _MOST_RANKS
        if split.ranks > (most := most if shape.experts else _MOST_RANKS_WITHOUT_EXPERTS):
            yield f"a {role} worker of over {most} ranks"
        elif split.ranks > gpu.gpus_per_node and not (split.expert_parallel and split.ranks <= _MOST_RANKS):
            yield f"a {role} worker across nodes, other than {_MOST_RANKS} ranks with expert parallelism"
