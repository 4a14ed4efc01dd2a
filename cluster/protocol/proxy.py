"""The `proxy` section of a config: how the proxy before the prefill and decode workers behaves."""

from typing import Literal

from cluster.protocol.workload import Section

ProxyName = Literal["example", "careful", "llm-d", "smg", "vllm-router"]
Retry = Literal["decode", "both", "both_same_id", "none"]

_RETRIES: dict[ProxyName | None, Retry] = {"llm-d": "none", "smg": "both", "vllm-router": "none"}


class Proxy(Section, frozen=True, kw_only=True, omit_defaults=True):
    """A key that is unset is as the proxy that it is `like` has it."""

    like: ProxyName | None = None  # unset: the connector's own `example`
    dispatch: Literal["serial", "together", "decode_first"] | None = None
    ids: Literal["engine", "own"] | None = None  # by which it names the prefill request to the decode worker
    repeats_ids: bool | None = None  # all its clients send one `X-Request-Id`, and it passes that on
    cancels: bool | None = None  # it hangs up on one leg when the other, or the client, has gone
    retry: Retry | None = None  # what it sends again at a `retry` fault

    @property
    def surely_cancels(self) -> bool:
        """Whatever the connector."""
        return self.like == "careful" if self.cancels is None else self.cancels

    @property
    def retries(self) -> Retry:
        """A service mesh sends the decode leg again, even for a proxy that would not."""
        return self.retry or _RETRIES.get(self.like, "decode")
