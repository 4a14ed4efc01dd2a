"""Latency and throughput, defined as in vLLM's serving benchmark: over the requests that finished."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cluster.protocol.config import Slo
from cluster.protocol.results import RequestRecord

STAGES = ("queue", "prefill", "decode_queue", "transfer", "decode")
MISSES = {"ttft": "TTFT", "tpot": "TPOT", "failed": "by failing"}


def ms(ns: float) -> float:
    return round(ns / 1e6, 6)


def ttft_ms(record: RequestRecord) -> float | None:
    return ms(record.token_ns[0] - record.arrival_ns) if record.token_ns else None


def tpot_ms(record: RequestRecord) -> float | None:
    """Time per output token after the first, so a request of one token has none."""
    stamps = record.token_ns
    return ms((stamps[-1] - stamps[0]) / (len(stamps) - 1)) if len(stamps) > 1 else None


def e2e_ms(record: RequestRecord) -> float | None:
    return ms(record.token_ns[-1] - record.arrival_ns) if record.token_ns else None


def time_split_ms(record: RequestRecord) -> dict[str, float] | None:
    """The stages add up to the end-to-end latency."""
    if not record.token_ns:
        return None
    before, after = record.token_ns[0] - record.arrival_ns, record.token_ns[-1] - record.token_ns[0]
    early_ns = min(before, record.decode_queue_ns + record.transfer_ns) if record.handoff_first else 0
    before, after = before - early_ns, after + early_ns
    queue, transfer = min(record.queue_ns, before), min(record.transfer_ns, after)
    waited = min(record.decode_queue_ns, after - transfer)
    stages = queue, before - queue, waited, transfer, after - waited - transfer
    return dict(zip(STAGES, map(ms, stages), strict=True))


def misses(record: RequestRecord, slo: Slo) -> list[str]:
    """The targets that it missed, or `failed`."""
    if record.status != "finished":
        return ["failed"]
    targets = {"ttft": (ttft_ms(record), slo.ttft_ms), "tpot": (tpot_ms(record), slo.tpot_ms)}
    return [name for name, (value, limit) in targets.items() if limit and (value or 0) > limit]


def arrival_window_s(records: Sequence[RequestRecord]) -> float:
    """From each pass's first arrival to its last, and one mean gap more, since n arrivals have n - 1."""
    passes = defaultdict(list)
    for record in records:
        passes[record.pass_number].append(record.arrival_ns)
    return sum((max(at) - min(at)) * len(at) / max(1, len(at) - 1) for at in passes.values()) / 1e9


def duration_ns(records: Sequence[RequestRecord]) -> int:
    """From the first arrival to the last token."""
    start_ns = min((record.arrival_ns for record in records), default=0)
    return max((record.token_ns[-1] - start_ns for record in records if record.token_ns), default=0)


def _slo_figures(records: Sequence[RequestRecord], slo: Slo, gpus: int, window_s: float) -> dict[str, Any]:
    """A request that failed misses the SLO. One that its client aborted does not count."""
    missed = [misses(record, slo) for record in records if record.status != "aborted"]
    met, wanted = missed.count([]), max(1, len(missed))
    return {
        "ttft_ms": slo.ttft_ms,
        "tpot_ms": slo.tpot_ms,
        "target": slo.attainment,
        "attainment": met / wanted,
        "missed": {name: sum(name in each for each in missed) / wanted for name in MISSES},
        "window_s": window_s,
        "goodput_per_gpu": round(met / gpus / window_s, 6) if window_s else 0.0,
    }


def distribution(values: ArrayLike) -> dict[str, float | None]:
    array = np.asarray(values, dtype=float)
    array = array[~np.isnan(array)]  # None became NaN
    names = ("mean", "p50", "p90", "p99")
    if not array.size:
        return dict.fromkeys(names)
    figures = (array.mean(), *np.percentile(array, (50, 90, 99)))
    return {name: round(float(figure), 6) for name, figure in zip(names, figures, strict=True)}


def run_metrics(
    records: Sequence[RequestRecord], slo: Slo | None, gpus: int, open_loop: bool = True
) -> dict[str, Any]:
    """The timing keys of `summary.json`. A closed loop or a single burst has no arrival window."""
    finished = [record for record in records if record.status == "finished"]
    duration_s = duration_ns(records) / 1e9
    # Tokens that arrive together, as accepted drafts do, are one output with no gap inside.
    gaps = np.concatenate([np.empty(0), *(np.diff(record.token_ns) for record in finished)])
    splits = [split for split in map(time_split_ms, finished) if split]

    def per_s(count: float) -> float:
        return round(count / duration_s, 6) if duration_s else 0.0

    return {
        "duration_s": duration_s,
        "output_tokens_per_s": per_s(sum(len(record.tokens) for record in finished)),
        "requests_per_s": per_s(len(finished)),
        "ttft_ms": distribution(np.array([ttft_ms(record) for record in finished], dtype=float)),
        "tpot_ms": distribution(np.array([tpot_ms(record) for record in finished], dtype=float)),
        "itl_ms": distribution(gaps[gaps > 0] / 1e6),
        "e2e_ms": distribution(np.array([e2e_ms(record) for record in finished], dtype=float)),
        "time_split_ms": {stage: distribution([s[stage] for s in splits])["mean"] for stage in STAGES},
        "slo": slo
        and _slo_figures(records, slo, gpus, (open_loop and arrival_window_s(records)) or duration_s),
    }
