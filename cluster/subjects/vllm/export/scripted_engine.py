"""vLLM's own `EngineCore`, stepped by the test."""

import atexit
import json
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from vllm import SamplingParams

from cluster.protocol.tags import as_seen, namespace_of
from cluster.protocol.tokens import next_token
from cluster.standins.folder import with_folder
from cluster.standins.host import Deliver, Host
from cluster.standins.patching import nothing
from cluster.standins.scripted import ScriptedHost, run_until
from cluster.standins.world import Process, wait_until
from cluster.subjects.vllm.export.checked_pass import CheckedPass
from cluster.subjects.vllm.model.edges import install_device, set_up_process
from cluster.subjects.vllm.model.engine import EngineLoop, build_engine
from cluster.subjects.vllm.nixl_messages import HEARTBEAT

_MOST_DRAFTS = 32


class Engine(ScriptedHost):
    def __init__(
        self,
        name: str,
        env: Mapping[str, str],
        steps: Sequence[Callable[[Process], None]] = (),
        **arguments: Any,
    ) -> None:
        super().__init__(name)
        atexit.register(self.process.kill)  # which deletes its files in /dev/shm
        install_device()
        env, arguments = with_folder((env, arguments), self.process.world)
        set_up_process(self.process, env, steps)
        self.core = self.process.call(build_engine, arguments)
        self.ended: dict[str, Any] = {}  # each request's last output
        self.lost_heartbeats: set[str] = set()  # by the request's name on its prefill worker
        self._open = Counter[str]()  # answers that are yet to end; each piece of a prompt has one
        self._prompts: dict[str, list[int]] = {}  # with their images in them
        self._tokens: dict[str, list[int]] = {}  # each request's prompt, and all that it will sample
        self._namespaces: dict[str, int] = {}
        self._loop = EngineLoop(self.core, self._output)
        self._pass = CheckedPass(self, self.core, self._tokens, self._namespaces)
        self.process.spawn(lambda: self._loop.run(self), "EngineCore")

    def add(
        self,
        name: str,
        prompt: list[int],
        max_tokens: int,
        kv_transfer_params: Any = None,
        stop_token_ids: Sequence[int] = (),
        temperature: float = 0,
        seed: int | None = None,
        **more: Any,
    ) -> None:
        """With `resumable`, it is a piece of a prompt. One more request of that name ends the pieces."""
        if more.get("resumable") or name not in self._prompts:
            self._prompts[name] = self._prompts.get(name, []) + as_seen(prompt, more.get("images", ()))
            self._open[name] += 1
            tokens = self._tokens[name] = list(self._prompts[name])
            for _ in range(max_tokens + _MOST_DRAFTS):
                tokens.append(next_token(tokens[-1], len(tokens), seed))
        self._namespaces[name] = namespace_of(more.get("cache_salt"), more.get("adapter"))
        kv_transfer_params = with_folder(kv_transfer_params, self.process.world)
        extra = json.loads(json.dumps({"kv_transfer_params": kv_transfer_params}))  # as a proxy passes them
        sampling = SamplingParams(
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
            extra_args=extra,
            stop_token_ids=list(stop_token_ids),
        )
        self._loop.add(name, prompt, sampling, nothing, **more)

    def abort(self, name: str) -> None:
        self._loop.abort(name)
        del self._open[name]

    def evict(self) -> None:
        self._loop.evict()

    def reset(self, preempt: bool) -> None:
        self._loop.reset(nothing, preempt)

    def forget_cached_blocks(self) -> None:
        """So that the next request loads what was stored."""
        self._loop.inputs.append(self.core.reset_prefix_cache)

    def handoff(self, name: str) -> dict[str, Any]:
        """The `kv_transfer_params` that a prefill request returns."""
        run_until(lambda: name in self.ended)
        return dict(self.ended[name].kv_transfer_params or {})

    def assert_none_failed(self) -> None:
        failed = [name for name, end in self.ended.items() if end.finish_reason.name == "ERROR"]
        assert not failed, f"{failed} ended with an error"

    def assert_handed_off(self, name: str, tokens: int) -> None:
        start = self._pass.first_positions.get(name, tokens)
        assert start >= tokens, f"{name} computes its prompt again, from token {start}"

    @staticmethod
    def is_numbered(channel: str, message: bytes) -> bool:
        return channel == "nixl" and not message.startswith(HEARTBEAT)

    def send(self, peer: Host, channel: str, message: bytes, deliver: Deliver) -> None:
        if channel == "nixl" and message.startswith(HEARTBEAT):
            names = message.removeprefix(HEARTBEAT).decode().split(",")
            message = (
                HEARTBEAT + ",".join(each for each in names if each not in self.lost_heartbeats).encode()
            )
        super().send(peer, channel, message, deliver)

    def positions(self) -> Collection[Hashable]:
        return [(name, each.num_computed_tokens) for name, each in self.core.scheduler.requests.items()]

    def unended(self) -> Collection[str]:
        return +self._open

    def holds(self) -> str:
        usage = self.core.scheduler.kv_cache_manager.usage
        return f"{usage:.1%} of its blocks" if usage or self.core.scheduler.has_requests() else ""

    def wait(self, until: Callable[[], object]) -> None:
        wait_until(until)

    def take_step(self, loop: EngineLoop, took_input: bool) -> None:
        if self.may_step(interrupted=lambda: loop.inputs):
            loop.step()

    def _output(self, output: Any) -> None:
        if output.finished:
            self.ended[output.request_id] = output
            self._open[output.request_id] -= 1
