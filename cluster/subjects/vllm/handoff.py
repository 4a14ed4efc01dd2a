"""vLLM's hand-off. It passes through the driver, which on Ray does not import vLLM."""

from cluster.protocol.messages import Admission, Handoff


class VllmHandoff(Handoff, frozen=True, kw_only=True):
    transfer: str  # what the proxy calls it
    request_id: str  # on the prefill worker
    kv_transfer_params: bytes  # as JSON, which is how a proxy passes them on
    admission: Admission  # on the prefill worker
