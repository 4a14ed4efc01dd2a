"""Writes down what each engine asks of its scheduler, and what the worker tells it."""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from vllm.v1.executor import Executor
from vllm.v1.request import RequestStatus

from cluster.protocol.results import Violation
from cluster.protocol.subject import Replay
from cluster.standins.folder import without_folder
from cluster.standins.patching import around, watching
from cluster.subjects.export.recorder import reports_violation
from cluster.subjects.hosted.node import HostedNode
from cluster.subjects.vllm.node import VllmNode

LAYOUTS = "get_supported_kv_cache_layouts"
_LAYERS = (
    "get_kv_cache_layer_configs" if hasattr(Executor, "get_kv_cache_layer_configs") else "get_kv_cache_specs"
)


class Call(NamedTuple):
    method: str
    arguments: dict[str, Any]


@dataclass
class RecordedRequest:
    number: int  # in the scenario
    prompt_tokens: int
    params: dict[str, Any]
    answer: list[int] = field(default_factory=list)
    ended_at: int | None = None  # the number of calls up to its last token
    freed_unsent: bool = False  # at that token


class Recording:
    """Of one scheduler. It leaves out each report that breaks the connector's contract: the worker half
    is then at fault, and no change to the scheduler would mend the test."""

    def __init__(self, node: VllmNode, executor_answers: dict[str, Any]) -> None:
        self.executor_answers = executor_answers  # as the engine started, by method
        self.scheduler, self._attempts = node.core.scheduler, node.frontend.attempts
        self.worker, self.layout = node.out.me.name, node.layout  # the node is emptied as the run ends
        self.arguments = node.arguments()
        self.calls: list[Call] = []
        self.requests: dict[str, RecordedRequest] = {}  # by id in the simulator
        self.names: dict[str, str] = {}  # in the test, likewise
        self.over = self.raised = self.load_failed = self.awaits_worker = False
        self._inside = False
        self._sent: set[str] = set()
        self._legs = Counter[int]()
        for owner, method, note in (
            (self.scheduler, "add_request", self._add),
            (self.scheduler, "schedule", lambda *_: {}),
            (self.scheduler, "update_from_output", self._update),
            (self.scheduler, "finish_requests", self._finish),
            (self.scheduler, "reset_prefix_cache", self._reset),
            (self.scheduler.kv_cache_manager, "evict_blocks", lambda blocks: {"block_ids": set(blocks)}),
        ):
            around(owner, method, partial(self._called, method, note))

    def request_for(self, number: int | None, flag: str) -> str | None:
        """The last leg of that request whose `kv_transfer_params` have the flag."""
        legs = [key for key, each in self.requests.items() if each.number == number and each.params.get(flag)]
        return legs[-1] if legs else None

    def _called(self, method: str, note: Any, real: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._inside or self.over:
            return real(*arguments, **keywords)
        if (noted := note(*arguments, **keywords)) is not None:
            self.calls.append(Call(method, noted))
        self._inside = self.raised = True
        try:
            result = real(*arguments, **keywords)
        except RuntimeError:
            if method == "reset_prefix_cache":
                self.calls[-1] = self.calls[-1]._replace(method="refused_reset")
            raise
        finally:
            self._inside = False
        self.raised = False
        if method == "update_from_output":
            self._note_ends(result)
        self.awaits_worker = bool(self._loading() | self._finished())
        return result

    def _add(self, request: Any) -> dict[str, Any]:
        key, sampling = request.request_id, request.sampling_params
        params = without_folder(deepcopy(request.kv_transfer_params))
        if key not in self.requests:
            number = self._attempts[key].request.id
            self._legs[number] += 1
            self.names[key] = f"req{number}" + f"-{self._legs[number]}" * (self._legs[number] > 1)
            self.requests[key] = RecordedRequest(number, request.num_prompt_tokens, params or {})
        return {
            "req_id": key,
            "prompt": list(request.prompt_token_ids),
            "max_tokens": sampling.max_tokens,
            "stop": list(sampling.stop_token_ids or ()),
            "params": params,
            **{name: getattr(request, name) for name in ("priority", "cache_salt", "resumable")},
        }

    def _update(self, _: Any, output: Any) -> dict[str, Any]:
        for key, tokens in zip(output.req_ids, output.sampled_token_ids or (), strict=False):
            self.requests[key].answer += tokens[:1]
        if not (reports := output.kv_connector_output):
            return {}
        self._sent |= reports.finished_sending or set()
        self.load_failed |= bool(reports.failed_recving or reports.invalid_block_ids)
        received = set(reports.finished_recving or ()) & (self._loading() | self._finished())
        has_one_group = len(self.scheduler.kv_cache_config.kv_cache_groups) == 1
        lawful = {
            "finished_recving": received,
            "finished_sending": set(reports.finished_sending or ()) & self._finished() - received,
            "failed_recving": set(reports.failed_recving),
            "invalid_block_ids": set(reports.invalid_block_ids) if has_one_group else None,
            "kv_connector_worker_meta": deepcopy(reports.kv_connector_worker_meta),
        }
        return {name: value for name, value in lawful.items() if value}

    def _finish(self, ids: Any, status: Any) -> dict[str, Any] | None:
        live = [key for key in ids if key in self.scheduler.requests.keys() - self._finished()]
        return {"request_ids": live, "finished_status": status} if live else None

    def _reset(self, reset_running_requests: bool = False, reset_connector: bool = False) -> dict[str, Any]:
        return {"reset_running_requests": reset_running_requests, "reset_connector": reset_connector}

    def _note_ends(self, outputs: dict[int, Any]) -> None:
        for output in (each for batch in outputs.values() for each in batch.outputs):
            if output.finished and output.new_token_ids:
                request = self.requests[output.request_id]
                request.ended_at = len(self.calls)
                request.freed_unsent = output.request_id not in self.scheduler.requests.keys() | self._sent

    def _loading(self) -> set[str]:
        requests, status = self.scheduler.requests, RequestStatus.WAITING_FOR_REMOTE_KVS
        loading = {key for key, each in requests.items() if each.status == status}
        return loading.difference(self.scheduler.finished_recving_kv_req_ids)

    def _finished(self) -> set[str]:
        return {key for key, each in self.scheduler.requests.items() if each.is_finished()}


def record(replay: Replay) -> tuple[dict[str, Recording], list[Violation]]:
    """By worker, its last engine's, up to the first of the run's violations."""
    recordings: dict[str, Recording] = {}
    over = False

    def start(real: Any, node: VllmNode, *arguments: Any) -> None:
        answers: dict[str, Any] = {}

        def asked(method: str, ask: Any, executor: Any) -> Any:
            answer = ask(executor)
            answers[method] = deepcopy(answer)
            return answer

        with watching({(Executor, method): partial(asked, method) for method in (_LAYERS, LAYOUTS)}):
            real(node, *arguments)
        if node.core and not over:
            recordings[node.out.me.name] = Recording(node, answers)

    def turn_ended(_: int, __: Any, ___: Any, commands: Any) -> None:
        nonlocal over
        over |= reports_violation(commands)
        for each in recordings.values():
            each.over = over

    with watching({(HostedNode, "start"): start}):
        return recordings, replay(turn_ended).violations
