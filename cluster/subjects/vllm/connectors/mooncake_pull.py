"""vLLM's Mooncake connector with which the decode worker reads the prefill worker's blocks."""

from typing import ClassVar

from cluster.subjects.vllm.connectors.drawing import Options
from cluster.subjects.vllm.connectors.mooncake import Mooncake


class MooncakePull(Mooncake):
    serves = ("MooncakePullConnector",)
    transfer = "batch_transfer_sync_read"
    options: ClassVar[Options] = {
        **Mooncake.options,
        **dict.fromkeys(
            ["transfer_mode", "layerwise_transfer_interval"], "only a write can go layer by layer"
        ),
    }

    def why_unavailable(self, release: int) -> str:
        return "it needs vLLM 0.36" if release < 36 else ""
