"""Writes down what is asked of each vLLM engine, and what its scheduler does with each block."""

import re
from collections.abc import Iterable
from functools import partial
from itertools import count
from typing import Any

from cluster.protocol.messages import Submit
from cluster.standins.folder import without_folder
from cluster.standins.patching import after, around
from cluster.subjects.export.recorder import Recorder, variable
from cluster.subjects.export.script import prompt_literal
from cluster.subjects.vllm.arguments import engine_arguments, model_installers, worker_arguments
from cluster.subjects.vllm.export.own_harness import run_harness
from cluster.subjects.vllm.export.scripted_engine import Engine
from cluster.subjects.vllm.frontend import shared_part
from cluster.subjects.vllm.model.engine import runners_of
from cluster.subjects.vllm.node import VllmNode
from cluster.subjects.vllm.options import options_of


class VllmRecorder(Recorder):
    package = "vllm"
    engine_class = Engine

    def __init__(self) -> None:
        super().__init__()
        self.called: list[Any] = [Engine]  # the functions and classes that its lines name
        self.settings: dict[str, dict[str, Any]] = {}  # of each engine, by its variable
        self.arguments: dict[str, dict[str, Any]] = {}  # likewise, the rest of them
        self.model_installers: list[Any] = []
        self.handed_off: dict[tuple[str, int], tuple[str, int]] = {}  # by worker and request: name, length
        self._legs: dict[int, list[str]] = {}  # each request's ids in the simulator
        self._choices: dict[str, list[str]] = {}  # by such an id: those of its whole call on that worker
        self._labels: dict[str, str] = {}  # of the parts of those that both sides of a hand-off share
        self._names: dict[str, str] = {}  # of requests in the test, by their ids in the simulator

    def built(self, node: VllmNode) -> str:
        me, name = node.out.me, variable(node.out.me)
        self.arguments[name] = engine_arguments(node.config, node.layout, node.own_args.passed)
        self.model_installers = model_installers(node.config, node.layout)
        own = without_folder(worker_arguments(node.settings, node.place) | {"env": node.set_up.env})
        executor = own.pop("distributed_executor_backend", None)
        self.settings[name] = self.constants[name.upper()] = own
        words = [repr(str(me)), "model=model_folder(MODEL)", "**ARGS", f"**{name.upper()}"]
        if steps := [*_harness_steps(node), *node.set_up.steps]:
            words.append(f"steps=[{', '.join(map(self.expression, steps))}]")
        if executor:
            words.append(f"distributed_executor_backend={self.expression(executor)}")
        if node.core:  # or it died as it started
            self._follow(node)
        return f"Engine({', '.join(words)})"

    def expression(self, value: Any) -> str:
        if isinstance(value, partial):
            keywords = [f"{key}={each!r}" for key, each in value.keywords.items()]
            return f"partial({', '.join([self.expression(value.func), *keywords])})"
        self.called.append(value)
        return str(value.__name__)

    def _follow(self, node: VllmNode) -> None:
        me, loop, cache = node.out.me, node.frontend.loop, node.core.scheduler.kv_cache_manager

        def step(real: Any) -> Any:
            self.say(me, "step()")
            return real()

        def free(real: Any, blocks: Iterable[Any], *rest: Any, **more: Any) -> Any:
            blocks = list(blocks)
            self.note(me.name, [each.block_id for each in blocks], "freed")
            return real(blocks, *rest, **more)

        def taken(blocks: list[Any], *_: Any, **__: Any) -> None:
            self.note(me.name, [each.block_id for each in blocks], "taken")

        around(loop, "step", step)
        after(loop, "add", partial(self._added, node))
        after(loop, "abort", lambda _, name: self.say(me, f"abort({self._names[name]!r})"))
        after(loop, "reset", lambda _, __, preempt: self.say(me, f"reset({preempt=})"))
        after(loop, "evict", lambda _: self.say(me, "evict()"))
        around(cache.block_pool, "free_blocks", free)
        after(cache.block_pool, "get_new_blocks", taken)
        after(cache, "allocate_slots", partial(self._allocated, node))
        if zeroer := runners_of(node.core)[0].kv_block_zeroer:
            after(zeroer, "zero_block_ids", lambda _, blocks: self.note(me.name, blocks, "zeroed"))

    def _added(
        self,
        node: VllmNode,
        _: None,
        request_id: str,
        prompt: list[int],
        sampling: Any,
        *__: Any,
        on_added: Any = None,
        **more: Any,
    ) -> None:
        attempt = node.frontend.attempts[request_id]
        submit, self._choices[request_id] = attempt.submit, attempt.leg.request_ids
        # As vLLM's server names them: a part that both sides of a hand-off share, and eight digits.
        number = submit.request.id
        leg = self._legs.setdefault(number, [])
        leg += [request_id] * (request_id not in leg)
        shared = self._readable(shared_part(request_id), number)
        name = self._names[request_id] = f"{shared}-{leg.index(request_id):04d}{number:04d}"
        arguments = [repr(name), prompt_literal(prompt), f"max_tokens={sampling.max_tokens}"]
        if submit.handoff:
            self.handed_off[node.out.me.name, submit.request.id] = name, len(prompt)
        params = (sampling.extra_args or {}).get("kv_transfer_params")
        if (choice := submit.choice) and attempt.leg.params:
            of_call = self._params(node, submit, attempt.leg.params)
            sizes = f"prompts={len(choice.prompts)}, n={choice.n}"
            arguments.append(
                f"kv_transfer_params={self._server('for_choice')}({choice.number}, {of_call}, {sizes})"
            )
        elif params:
            arguments.append(f"kv_transfer_params={self._params(node, submit, params)}")
        if sampling.stop_token_ids:
            arguments.append(f"stop_token_ids={list(sampling.stop_token_ids)}")
        if sampling.temperature:
            arguments.append(f"temperature={sampling.temperature}, seed={sampling.seed}")
        arguments += [f"{key}={value!r}" for key, value in more.items() if value]
        self.say(node.out.me, f"add({', '.join(arguments)})")

    def _params(self, node: VllmNode, submit: Submit, params: dict[str, Any]) -> str:
        """An expression for them, which takes from the prefill engine what that returned."""
        handoff, source = submit.handoff or submit.earlier_turn, params.get("remote_request_id", "")
        if not (handoff and source in self._names):
            return self._constant_for(params, submit.request.id) + _with_transfer_id(params)
        drops = [each for each in node.config.faults if (each.kind, each.aim) == ("drop", "heartbeat")]
        if any(each.request == submit.request.id for each in drops):
            self.say(node.out.me, f"lost_heartbeats.add({self._names[source]!r})")
        prefill, names = variable(handoff.lease.issuer), [self._names[each] for each in self._choices[source]]
        if submit.choice and len(names) == submit.choice.count:
            returned = f"{self._server('returned_by')}({prefill}, {names}, n={submit.choice.n})"
        else:
            returned = f"{prefill}.handoff({self._names[source]!r})"
        return returned + _with_transfer_id(params)

    def _server(self, function: str) -> str:
        from cluster.subjects.vllm.export import choices  # the API server takes seconds to import

        return self.expression(getattr(choices, function))

    def _readable(self, name: str, request: int) -> str:
        """By the request's number, as in its story. A retry gets a name of its own."""

        def label(digits: re.Match[str]) -> str:
            names = (f"req{request}{f'_try{n + 1}' * bool(n)}" for n in count())
            return self._labels.setdefault(
                digits[0], next(n for n in names if n not in self._labels.values())
            )

        return re.sub(r"\d{6,}", label, name)

    def _constant_for(self, params: dict[str, Any], request: int) -> str:
        shared = without_folder({key: value for key, value in params.items() if key != "transfer_id"})
        if own_id := shared.get("remote_request_id"):
            shared["remote_request_id"] = self._readable(own_id, request)
        side = "TO_DECODE" if params.get("do_remote_decode") else "FROM_PREFILL"
        names = (f"{side}_{number}" if number else side for number in count())
        return next(name for name in names if self.constants.setdefault(name, shared) == shared)

    def _allocated(self, node: VllmNode, _: Any, request: Any, *__: Any, **___: Any) -> None:
        attempt = node.frontend.attempts[request.request_id]
        for table in node.core.scheduler.kv_cache_manager.get_block_ids(request.request_id):
            for entry, block in enumerate(table):
                events = self.blocks[node.out.me.name, block]
                if events and events[-1].what == "taken":
                    what = f"allocated to {self._names[request.request_id]}"
                    events[-1] = events[-1]._replace(what=what, owner=attempt, entry=entry)


def _harness_steps(node: VllmNode) -> list[partial[None]]:
    worker, harness = node.set_up, options_of(node.config).harness or ""
    own: dict[str, Any] = {"name": worker.name, "number": worker.number, "block_size": worker.block_size}
    return [
        partial(run_harness, harness=harness, settings=without_folder(each), **own)
        for each in node.own_settings
    ]


def _with_transfer_id(params: dict[str, Any]) -> str:
    return f" | {{'transfer_id': {params['transfer_id']!r}}}" if "transfer_id" in params else ""
