"""What a proxy puts into each leg of a request: its id, and its `kv_transfer_params`."""

from copy import deepcopy
from typing import Any

import msgspec

from cluster.protocol.config import Config
from cluster.protocol.messages import Submit
from cluster.subjects.vllm.handoff import VllmHandoff
from cluster.subjects.vllm.harness import Settings
from cluster.subjects.vllm.model.engine import leaf_connectors
from cluster.subjects.vllm.transfer_config import hand_off_connector, harness_for, leaves, proxy_of

Params = dict[str, Any]


class Leg:
    """One HTTP request to one worker. Each of its choices is a request in the engine."""

    def __init__(self, submit: Submit, name: str, transfer: str, params: Params | None) -> None:
        self.name = name  # its `X-Request-Id`
        self.transfer = transfer  # what the proxy calls its hand-off, where the connector asks for that
        self.count = submit.choice.count if submit.choice else 1
        self.request_ids: list[str] = []  # of the choices that have arrived
        self.broken = False  # a choice was aborted or failed, which ends them all
        self.returned: Params | None = None  # in its response
        self.params = params  # in its body
        self._finished, self._call = 0, None
        if choice := submit.choice:
            from cluster.subjects.vllm.calls import Call  # the API server takes seconds to import

            self._call = Call(name, choice.prompts, choice.n, submit.request.sampling.drawn_with, params)

    def engine_request(self, submit: Submit) -> tuple[str, Params | None]:
        """Its id less the random digits, and its own copy of the parameters, which a connector edits."""
        if self._call and submit.choice:
            return deepcopy(self._call.engine_request(submit.choice.number))
        return self.name, self.params

    def seed(self, submit: Submit) -> int | None:
        if self._call and submit.choice:
            return self._call.seed(submit.choice.number)
        return submit.request.sampling.drawn_with

    def finished(self, submit: Submit, returned: Params | None) -> bool:
        """Says whether that was its last choice."""
        self._finished += 1
        if self._call and submit.choice:
            self._call.finished(submit.choice.number, returned)
        if last := self._finished == self.count:
            self.returned = self._call.returned() if self._call else returned
        return last


class LegParams:
    def __init__(self, core: Any, settings: Settings | None, config: Config) -> None:
        own, self._proxy = hand_off_connector(settings, config), proxy_of(config)
        self._settings = own | {"engine_id": (settings or {}).get("engine_id")}
        built = zip(leaves(settings), leaf_connectors(core.scheduler.connector), strict=True)
        self._connector = next((connector for each, connector in built if each is own), None)
        self.harness = harness_for(self._settings, config)
        self.renews_leases = self.harness.renews_leases(self._settings)

    def leg(self, submit: Submit) -> Leg:
        request, handoff = submit.request, submit.handoff
        transfer, params = f"{request.attempt:06d}", None
        if self._proxy.retry == "both_same_id":  # a retry with more output is another prompt
            transfer = f"{request.id:04d}{len(request.output):02d}"
        if isinstance(submit.earlier_turn, VllmHandoff):
            params = msgspec.json.decode(submit.earlier_turn.kv_transfer_params, type=dict)
        elif submit.prefill_only:
            params = self.harness.prefill_params(transfer, self._settings)
        elif isinstance(handoff, VllmHandoff):
            transfer = handoff.transfer
            if handoff.tokens == len(request.prompt) + len(request.output):  # or a retry has outgrown it
                params = msgspec.json.decode(handoff.kv_transfer_params, type=dict)
        return Leg(submit, "client" if self._proxy.repeats_ids else transfer, transfer, params)

    def for_decode(self, prefill: Leg, early: bool) -> Params:
        made_up = early or self._proxy.ids == "own"
        ahead = self.harness.known_ahead(self._connector, prefill.name) if made_up else None
        return self.harness.decode_params(prefill.transfer, ahead or prefill.returned, self._settings)
