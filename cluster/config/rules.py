"""The rules that tie one config key to another."""

from itertools import pairwise

from msgspec.structs import asdict

from cluster.config.schema import BadKey, split_key
from cluster.protocol.config import BUILTIN_MODELS, Config, Workers
from cluster.protocol.cost import Cost
from cluster.protocol.faults import (
    CALL_KINDS,
    LASTING_KINDS,
    RANK_KINDS,
    TARGETS,
    WORKER_KINDS,
    Fault,
    points,
)
from cluster.protocol.layout import Group
from cluster.protocol.tags import MAX_POSITIONS
from cluster.protocol.workload import INPUT_KEYS, MAX_REQUESTS, InlineRequest, Workload
from cluster.subjects.registry import SUBJECTS, subject_for


def check_rules(config: Config) -> None:
    _check_workers(config.workers)
    _check_workload(config.workload)
    check_cost(config.cost)
    if config.cost.gpu and config.model in BUILTIN_MODELS and config.runtime == "sim":
        raise BadKey(("cost", "gpu"), "needs a real model: set `model` to a hub id or a config.json's folder")
    _check_engine(config)
    if config.fewest_gpus:
        _check_gpu_search(config)
    if config.groups is not None:
        _check_groups(config.groups)
    for index, fault in enumerate(config.faults):
        _check_fault(index, fault)
        _check_rank(index, fault, config)
        breaks = fault.kind == "error" or (fault.kind, fault.aim) == ("duplicate", "completion")
        if fault.breaks_contract and not (breaks and (config.subject, config.runtime) == ("vllm", "sim")):
            raise BadKey(
                ("faults", index, "breaks_contract"),
                "is for an `error`, or a `duplicate` of a completion, on vLLM in the simulator",
            )
    parties = {"driver": "driver", **config.workers.roles()}
    for index, delay in enumerate(config.cost.delays):
        for key, name in ("sender", delay.sender), ("receiver", delay.receiver):
            if name not in (None, *parties, *parties.values()):
                known = ", ".join(dict.fromkeys([*parties.values(), *list(parties)[:9]]))
                raise BadKey(("cost", "delays", index, key), f"must be one of {known}, not {name!r}")
    if config.runtime not in subject_for(config).runtimes:
        raise BadKey(("subject",), f"{config.subject} runs only in the simulator; set `runtime: sim`")
    _check_other_subjects(config)
    _check_needs_standins(config)
    _check_clients(config)
    if config.slo and not (config.slo.ttft_ms or config.slo.tpot_ms):
        raise BadKey(("slo",), "needs `ttft_ms`, `tpot_ms` or both")
    for key, values in (config.sweep or {}).items():
        if not values:
            raise BadKey(("sweep", key), "needs at least one value")


def _check_other_subjects(config: Config) -> None:
    for name in sorted(SUBJECTS.keys() - {config.subject}):
        if section := getattr(config, name, None):
            defaults = asdict(type(section)())
            for key, value in asdict(section).items():
                if value != defaults[key] and key != "allow_untested":  # which changes nothing that is tested
                    raise BadKey((name, key), f"needs `subject: {name}`, or nothing of it would be tested")


def _check_engine(config: Config) -> None:
    engine = config.engine
    if engine.draft_acceptance is not None and config.runtime != "sim":
        raise BadKey(
            ("engine", "draft_acceptance"), "stands for a drafter in the simulator; set `runtime: sim`"
        )
    for key, is_set in (
        (("engine", "draft_acceptance"), engine.draft_acceptance is not None),
        (("engine", "max_chunk_tokens"), engine.max_chunk_tokens),
        (("cost", "data_parallel_attention"), config.cost.data_parallel_attention),
    ):
        if is_set and config.subject != "builtin":
            raise BadKey(key, f"is for kvrig's own engine, but the subject is {config.subject}")


def _check_needs_standins(config: Config) -> None:
    keys: list[tuple[str | int, ...]] = [("thread_order",)] if config.thread_order else []
    keys += [("faults", index, "kind") for index, each in enumerate(config.faults) if each.kind in CALL_KINDS]
    keys += [
        ("search", "faults", index) for index, kind in enumerate(config.search.kinds) if kind in CALL_KINDS
    ]
    if keys and not subject_for(config).runs_on_standins:
        raise BadKey(
            keys[0], "acts on the threads, sockets or libraries of vLLM or SGLang, in `runtime: sim`"
        )


def _check_clients(config: Config) -> None:
    plain = InlineRequest(prompt_token_ids=(0,), max_tokens=1)
    subject, cause = subject_for(config), f"`subject: {config.subject}` does not take it"
    for key, value in asdict(config.proxy).items():
        if value is not None and key not in subject.proxy_keys:
            raise BadKey(("proxy", key), cause)
    for index, request in enumerate(config.workload.requests or ()):
        for key, value in asdict(request.tenant).items():
            if value and key not in subject.tenant_keys:
                raise BadKey(("workload", "requests", index, key), cause)
        for key in INPUT_KEYS:
            if getattr(request, key) != getattr(plain, key) and key not in subject.request_keys:
                raise BadKey(("workload", "requests", index, key), cause)
        for key, number, reason in request.misfits():
            raise BadKey(("workload", "requests", index, key, number), reason)


def _check_gpu_search(config: Config) -> None:
    if config.runtime != "sim":
        raise BadKey(("fewest_gpus",), "searches in the simulator; set `runtime: sim`")
    if not (config.slo and config.slo.attainment):
        raise BadKey(("fewest_gpus",), "needs an `slo` with an `attainment`, such as 0.9")
    for key in config.sweep or ():
        if split_key(key)[:1] in (("workers",), ("ranks",), ("fewest_gpus",), ("runtime",)):
            raise BadKey(("sweep", key), "cannot be swept while `fewest_gpus` chooses the workers and ranks")


def check_cost(cost: Cost) -> None:
    if cost.gpu and (not cost.steps_are_default or cost.gpus_per_worker > 1):
        raise BadKey(
            ("cost", "gpu"), "says what steps cost, so leave out the coefficients and gpus_per_worker"
        )
    for key in ("weight_dtype", "expert_parallel", "data_parallel_attention"):
        if getattr(cost, key) not in ("auto", False, ()) and not cost.gpu:
            raise BadKey(("cost", key), "needs `cost.gpu`, since no other costs look at the model")
    for index, (before, point) in enumerate(pairwise(cost.curve), 1):
        if point.tokens <= before.tokens:
            raise BadKey(("cost", "curve", index, "tokens"), f"must be above the {before.tokens} before it")


def _check_workers(workers: Workers) -> None:
    if workers.colocated and (workers.prefill or workers.decode):
        raise BadKey(("workers",), "`colocated` replaces both roles; leave out `prefill` and `decode`")
    for role in ("prefill", "decode"):
        if not workers.colocated and not getattr(workers, role):
            raise BadKey(("workers", role), "must be at least 1, unless `workers.colocated` is")


def _check_groups(groups: tuple[Group, ...]) -> None:
    if not groups:
        raise BadKey(("groups",), "needs at least one group")
    for index, group in enumerate(groups):
        if any(earlier.kind == group.kind for earlier in groups[:index]):
            raise BadKey(("groups", index, "kind"), f"a model has at most one `{group.kind}` group")
        if group.kind == "full" and group.window:
            raise BadKey(("groups", index, "window"), "a `full` group keeps every token, so it has no window")
        if group.kind == "recurrent" and group.window:
            raise BadKey(
                ("groups", index, "window"), "a `recurrent` group keeps one state, so it has no window"
            )
        if group.kind not in ("full", "recurrent") and not 1 <= group.window <= MAX_POSITIONS:
            raise BadKey(
                ("groups", index, "window"), f"must be from 1 to {MAX_POSITIONS} in a `{group.kind}`"
            )


def _check_fault(index: int, fault: Fault) -> None:
    def refuse(key: str, cause: str) -> BadKey:
        return BadKey(("faults", index, key), cause)

    if fault.at_ms is not None:
        if fault.kind == "reject":
            raise refuse("at_ms", "a worker rejects a request as it arrives; use `when`")
        if fault.when or fault.after or fault.after_others:
            raise refuse("at_ms", "takes the place of `when`, `after` and `after_others`; leave those out")
    elif fault.point not in points(fault.kind):
        raise refuse("when", f"for `{fault.kind}` it must be one of {', '.join(points(fault.kind))}")
    if fault.target and fault.kind not in TARGETS:
        raise refuse("target", f"`{fault.kind}` has no target; only {', '.join(TARGETS)} do")
    if fault.target and fault.target not in TARGETS[fault.kind]:
        raise refuse("target", f"for `{fault.kind}` it must be one of {', '.join(TARGETS[fault.kind])}")
    if fault.worker and fault.kind not in WORKER_KINDS:
        raise refuse(
            "worker", f"`{fault.kind}` strikes a request; only {', '.join(WORKER_KINDS)} take a worker"
        )
    if fault.rate is not None and fault.request is not None:
        raise refuse("rate", "set either `rate` or `request`, not both")
    if fault.for_ms and fault.kind not in LASTING_KINDS:
        raise refuse("for_ms", f"`{fault.kind}` strikes once; only {', '.join(LASTING_KINDS)} go on")
    if not fault.preempt and fault.kind != "reset":
        raise refuse("preempt", "is for a `reset`")
    if fault.ms < 0 and fault.kind != "clock_skew":
        raise refuse("ms", "must be at least 0; only `clock_skew` takes a negative one")


def _check_rank(index: int, fault: Fault, config: Config) -> None:
    if fault.rank is None:
        return
    key, ranks = ("faults", index, "rank"), config.ranks_in_reach(fault)
    if fault.kind not in RANK_KINDS:
        raise BadKey(key, f"`{fault.kind}` cannot strike one rank; only {', '.join(RANK_KINDS)} can")
    if fault.rank >= ranks:
        raise BadKey(key, f"must be below {ranks}, the number of `ranks` of the workers that it can strike")


def _check_workload(workload: Workload) -> None:
    def refuse(key: str, cause: str) -> BadKey:
        return BadKey(("workload", *key.split(".")), cause)

    sources = [key for key in ("file", "synthetic", "requests") if getattr(workload, key) is not None]
    if len(sources) > 1:
        raise refuse(sources[1], f"set only one of `{sources[0]}` and `{sources[1]}`")
    for key in ("columns", "start_s", "duration_s", "time_unit", "hash_block_tokens"):
        if getattr(workload, key) and not workload.file:
            raise refuse(key, "says how to read `workload.file`, which is not set")
    if workload.columns and workload.columns.prompt and workload.columns.prompt_tokens:
        raise refuse("columns.prompt_tokens", "set only one of `prompt` and `prompt_tokens`")
    if workload.start_s == "busiest" and not workload.duration_s:
        raise refuse("start_s", "`busiest` needs `duration_s`")
    if workload.warm_up_s and workload.concurrency and not workload.has_window:
        raise refuse("warm_up_s", "goes by arrival times, which a closed loop has only for a file's window")
    if workload.shots and not workload.file:
        raise refuse("shots", "needs a prompt file in `workload.file`")
    if workload.synthetic:
        if workload.rate and workload.synthetic.rate:
            raise refuse("rate", "set only one of `rate` and `synthetic.rate`")
        if workload.synthetic.requests * (workload.turns or 1) > MAX_REQUESTS:
            raise refuse("turns", f"makes more than the limit of {MAX_REQUESTS:,} requests")
        for key in ("prompt_tokens", "output_tokens"):
            if isinstance(length := getattr(workload.synthetic, key), tuple) and length[0] > length[1]:
                raise refuse(f"synthetic.{key}", "a range must be [lowest, highest]")
    if workload.requests is not None:
        if not workload.requests:
            raise refuse("requests", "needs at least one request")
        for key in ("rate", "burstiness", "time_scale", "length_scale", "turns", "warm_up_s"):
            if getattr(workload, key) != getattr(Workload(), key):
                raise refuse(key, "does not apply to `requests`, which are run as written")
        for index, request in enumerate(workload.requests):
            if request.experts_from > min(map(len, request.all_prompts)):
                raise BadKey(("workload", "requests", index, "experts_from"), "lies past the prompt's end")
