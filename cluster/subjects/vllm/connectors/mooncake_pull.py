"""vLLM's Mooncake connector with which the decode worker reads the prefill worker's blocks."""

from cluster.subjects.vllm.connectors.mooncake import Mooncake


class MooncakePull(Mooncake):
    serves = ("MooncakePullConnector",)
    transfer = "batch_transfer_sync_read"

    def why_unavailable(self, release: int) -> str:
        return "it needs vLLM 0.36" if release < 36 else ""
