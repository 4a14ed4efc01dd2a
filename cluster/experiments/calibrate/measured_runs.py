"""Reads AIConfigurator's table of measured closed-loop runs, each as the config that predicts it."""

import csv
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from cluster.config.file import with_values
from cluster.driver.experiment import prepare_model
from cluster.driver.sizing import check_size, with_page_size
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.layout import Layout
from cluster.protocol.workload import WorkItem

# By a part of the table's name for it. DeepSeek-R1 and V3 have one shape, so they are left out together.
_MODEL_FOLDERS = {
    "DeepSeek": "deepseek-ai--DeepSeek-V3",
    "GLM-5": "zai-org--GLM-5",
    "Llama-3.1-8B": "meta-llama--Meta-Llama-3.1-8B",
    "MiniMax-M2.5": "MiniMaxAI--MiniMax-M2.5",
    "Qwen3-32B": "Qwen--Qwen3-32B",
    "Qwen3-235B": "Qwen--Qwen3-235B-A22B-FP8",
    "Qwen3.5-397B": "Qwen--Qwen3.5-397B-A17B",
}
_WEIGHTS = {"": "bfloat16", "fp8": "fp8", "fp8_block": "fp8", "nvfp4": "fp4"}
# The table does not give the engines' settings, so every run is taken to have these.
_ENGINE = {"max_batched_tokens": 8192, "max_seqs": 1024, "block_size": 64, "prefix_cache": False}
_LINK_GBPS = 400
_REQUESTS_PER_CLIENT = 3  # the fewest whose median is neither of the first burst nor of the last drain

Row = dict[str, str]


class MeasuredRun(NamedTuple):
    model: str
    engine: str  # with its version
    config: Config
    layout: Layout  # for its shape and its page's size
    ttft_ms: float
    tpot_ms: float

    @property
    def disaggregated(self) -> bool:
        return bool(self.config.workers.prefill)

    @property
    def ranks(self) -> int:
        """Of a worker that decodes."""
        return self.config.ranks.of("decode" if self.disaggregated else "colocated")

    @property
    def clients(self) -> int:
        return self.config.workload.concurrency or 0

    @property
    def lengths(self) -> tuple[int, int]:
        """Of each prompt and each output."""
        sizes = self.config.workload.synthetic
        assert sizes and isinstance(sizes.prompt_tokens, int) and isinstance(sizes.output_tokens, int)
        return sizes.prompt_tokens, sizes.output_tokens


def measured_runs(folder: Path) -> tuple[list[MeasuredRun], Counter[str]]:
    """Each measurement once. Also counts the rows that are left out, by the reason."""
    with (folder / "profiles/aiconfigurator_silicon_part.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    runs: dict[tuple[float, float], MeasuredRun] = {}
    left_out = Counter[str]()
    layouts: dict[tuple[str, str], Layout] = {}
    for row in rows:
        if not (row["batch_size"] or row["decode_batch_size"]):
            left_out["give neither the clients nor the workers"] += 1
        elif (row["mode"], row["system"], row["backend_version"]) == ("agg", "gb200", ""):
            # Sizes such as 20, 28 and 52 divide no heads, so they must be both roles' GPUs added up.
            left_out["give a whole disaggregated rack as one worker"] += 1
        elif _figures(row) in runs:
            left_out["repeat another row"] += 1
        else:
            try:
                runs[_figures(row)] = _run(row, folder, layouts)
            except InputError:
                left_out["have weights that kvrig finds too large for their GPUs"] += 1
    return list(runs.values()), left_out


def _figures(row: Row) -> tuple[float, float]:
    return round(float(row["silicon_ttft_ms"]), 6), round(float(row["silicon_tpot_ms"]), 6)


def _run(row: Row, folder: Path, layouts: dict[tuple[str, str], Layout]) -> MeasuredRun:
    model = next(name for name in _MODEL_FOLDERS if name in row["model_path"])
    prefixes = {"colocated": ""} if row["mode"] == "agg" else {"prefill": "prefill_", "decode": "decode_"}
    workers = {role: _worker(row, prefix) for role, prefix in prefixes.items()}
    clients = [*workers.values()][-1].clients
    weights = _WEIGHTS[row["gemm_quant_mode"]]
    prompt, output = int(row["isl"]), int(row["osl"])
    requests = {"requests": clients * _REQUESTS_PER_CLIENT, "prompt_tokens": prompt, "output_tokens": output}
    values: dict[str, Any] = {
        "runtime": "sim",
        "checks": False,
        "model": str(folder / "models" / _MODEL_FOLDERS[model]),
        "workers": {role: worker.number for role, worker in workers.items()},
        "ranks": {role: worker.ranks for role, worker in workers.items()},
        "engine": _ENGINE,
        "cost": {
            "gpu": row["system"].removesuffix("_sxm"),
            "weight_dtype": weights,
            "kv_cache_dtype": "auto" if weights == "bfloat16" else "fp8",
            "expert_parallel": [role for role, worker in workers.items() if worker.expert_parallel],
            "data_parallel_attention": [role for role, worker in workers.items() if worker.data_parallel],
            "link_gbps": _LINK_GBPS,
        },
        "workload": {"synthetic": requests, "concurrency": clients},
    }
    config = with_values(Config(), values)
    one = [WorkItem(prompt=range(prompt), max_tokens=output)]  # it sizes the pool as all of them would
    if (model, weights) not in layouts:
        layouts[model, weights] = prepare_model(config).layout
    layout = with_page_size(config, layouts[model, weights], one)
    check_size(config, layout, one)
    return MeasuredRun(model, f"{row['backend']} {row['backend_version']}", config, layout, *_figures(row))


class _Workers(NamedTuple):
    number: int
    ranks: int
    expert_parallel: bool
    data_parallel: bool
    clients: int


def _worker(row: Row, prefix: str) -> _Workers:
    sizes = (f"{name}_size" for name in ("batch", "tp", "attention_dp", "moe_tp", "moe_ep"))
    count, batch, tp, dp, expert_tp, ep = (
        int(row.get(prefix + column) or 0) or 1 for column in ("num_workers", *sizes)
    )
    dp_is_given = row[prefix + "attention_dp_size"]
    dp = dp if dp_is_given else max(1, expert_tp * ep // tp)
    ranks = tp * dp
    # Some rows multiply two sizes that name the same GPUs, so that 8 ranks with their experts spread over
    # them read as 64. The table itself shows it: it has many of those measurements again, with 8.
    if dp_is_given and ep > 1 and expert_tp == ep:
        ranks = ep
    elif tp == dp > 1 and ep == ranks:
        ranks = tp
    return _Workers(count, ranks, ep > 1, dp > 1 and tp == 1, count * batch * dp)
