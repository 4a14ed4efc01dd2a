"""Does with an engine's statistics what vLLM's API server does: a connector's are logged and exported."""

from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm

from cluster.standins.patching import nothing

_LOGGED_EVERY = 3  # reports, where the server logs every 10 s


class ConnectorStats:
    def __init__(self, vllm_config: Any) -> None:
        registry = CollectorRegistry()  # its own, since the simulated servers share a process
        kinds = {"_gauge_cls": Gauge, "_counter_cls": Counter, "_histogram_cls": Histogram}
        exporter = type(
            "Exporter",
            (KVConnectorProm,),
            {k: staticmethod(partial(v, registry=registry)) for k, v in kinds.items()},
        )
        self._exporter = exporter(vllm_config, ["model_name", "engine"], {0: ["tag", "0"]})
        self._logging = KVConnectorLogging(vllm_config.kv_transfer_config)
        self._reports = 0

    def stepped(self, result: tuple[dict[int, Any] | None, bool]) -> None:
        for outputs in (result[0] or {}).values():
            if outputs.scheduler_stats and (stats := outputs.scheduler_stats.kv_connector_stats):
                self._logging.observe(stats)
                self._exporter.observe(stats, 0)
                self._reports += 1
                if self._reports % _LOGGED_EVERY == 0:
                    self._logging.log(log_fn=nothing)
