"""Expands a config's `workload` section into the requests that the driver sends."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import astuple, replace

from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.layout import Layout
from cluster.protocol.workload import GREEDY, Choice, Sampling, WorkItem, Workload
from cluster.workload.formats import open_workload
from cluster.workload.lazy_prompt import TokenSource
from cluster.workload.prompts import prompt_items
from cluster.workload.row_prompts import Encoder
from cluster.workload.synthetic import synthetic_items
from cluster.workload.traces import trace_items
from cluster.workload.windows import Window


class Loaded(NamedTuple):
    items: list[WorkItem]
    made_up: bool  # only the lengths are real: a trace, or a synthetic workload
    notices: list[str]
    heavy_windows: Sequence[Window] = ()


def load_workload(config: Config, layout: Layout, encoder: Encoder) -> Loaded:
    workload = config.workload
    if workload.requests is not None:
        return Loaded(inline_items(config), False, [])
    source = TokenSource(layout.vocab_size, config.seed)
    chosen, made_up = None, True
    if workload.file is None:
        items = synthetic_items(config, source)
    else:
        file, form = open_workload(Path(workload.file), workload.columns)
        if made_up := bool(form.prompt):
            if workload.shots or workload.turns:
                raise InputError(f"{workload.file} is a trace, with no text for workload.shots or turns")
            items, chosen = trace_items(config, file, form, source)
        elif workload.length_scale != 1:
            raise InputError(f"{workload.file} holds real prompts, which workload.length_scale cannot scale")
        else:
            items, chosen = prompt_items(config, file, form, encoder, source, layout.eos_tokens)
    items = _with_warm_up(workload, _with_settings(config, _in_time_order(items)))
    return Loaded(items, made_up, chosen.notices() if chosen else [], chosen.heavy_windows if chosen else ())


def _with_warm_up(workload: Workload, items: list[WorkItem]) -> list[WorkItem]:
    """A window's warm-up comes before it, at negative times. Any other workload warms up on its own start."""
    if not workload.warm_up_s:
        return items
    end_ns = 0 if workload.has_window else round(workload.warm_up_s * workload.time_scale * 1e9)
    if items[-1].at_ns < end_ns:
        last_s = items[-1].at_ns / workload.time_scale / 1e9
        raise InputError(
            f"workload.warm_up_s leaves nothing to measure: the last request is at {last_s:,g} s"
        )
    return [replace(item, at_ns=item.at_ns - items[0].at_ns, warm_up=item.at_ns < end_ns) for item in items]


def _in_time_order(items: list[WorkItem]) -> Iterator[WorkItem]:
    """Later turns fall among other conversations, so the items that they refer to are numbered anew."""
    order = sorted(range(len(items)), key=lambda index: items[index].at_ns)
    places = sorted(range(len(items)), key=order.__getitem__)
    for item in map(items.__getitem__, order):
        continues = item.continues and replace(item.continues, index=places[item.continues.index])
        yield replace(item, continues=continues, waits_for=tuple(places[index] for index in item.waits_for))


def inline_items(config: Config) -> list[WorkItem]:
    """The requests spelled out in `workload.requests`. It reads no file and needs no model.

    Each keeps its index, which faults name. Its other choices are numbered after the last of them.
    """
    requests = (config.workload.requests or ())[: config.workload.limit]
    plain = (
        WorkItem(
            prompt=request.prompt_token_ids,
            max_tokens=request.max_tokens,
            at_ns=round(request.at_ms * 1e6),
            stop_tokens=request.stop_token_ids,
            experts_from=request.experts_from,
            tenant=request.tenant,
            images=tuple(map(astuple, request.images)),
            pieces=request.pieces,
            origin=f"workload.requests.{index}",
        )
        for index, request in enumerate(requests)
    )
    items = _with_settings(config, plain)
    for index, request in enumerate(requests):
        if temperature := request.temperature or config.workload.temperature:
            seed = _seed(config, index) if request.seed is None else request.seed
            items[index] = replace(items[index], sampling=Sampling(temperature, config.workload.top_p, seed))
        if not request.wants_experts:
            items[index] = replace(items[index], experts_from=None)
        if request.prompts or request.n > 1:
            first, *others = _choices(items[index], request.all_prompts, request.n)
            items[index] = replace(first, other_choices=tuple(range(len(items), len(items) + len(others))))
            items += others
    return items


def _choices(item: WorkItem, prompts: tuple[tuple[int, ...], ...], n: int) -> Iterator[WorkItem]:
    for number in range(len(prompts) * n):
        sampling = item.sampling
        if sampling.temperature:
            sampling = replace(sampling, seed=(sampling.seed + number % n) % (1 << 63))
        yield replace(item, prompt=prompts[number // n], sampling=sampling, choice=Choice(prompts, n, number))


def _seed(config: Config, index: int) -> int:
    return hash((config.seed, index)) % (1 << 63)


def _with_settings(config: Config, items: Iterable[WorkItem]) -> list[WorkItem]:
    """Applies what holds for every source: the output cap, sampling and the capture of experts."""
    workload = config.workload

    def sampling(index: int) -> Sampling:
        if not workload.temperature:
            return GREEDY
        return Sampling(workload.temperature, workload.top_p, _seed(config, index))

    return [
        replace(
            item,
            max_tokens=min(item.max_tokens, workload.max_tokens or item.max_tokens),
            sampling=sampling(index),
            experts_from=(item.experts_from or 0) if config.capture_experts else None,
        )
        for index, item in enumerate(items)
    ]
