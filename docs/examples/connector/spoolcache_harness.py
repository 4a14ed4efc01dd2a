"""SpoolCache 0.3.0, a connector from another project, which keeps KV in files."""

import logging

from cluster.subjects.vllm.harness import Harness, Settings, SimulatedWorker

USERS_OF_THE_CHUNK_SIZE = ("vllm.connector", "token_mover", "token_files")

logging.getLogger("spoolcache").setLevel(logging.ERROR)  # it logs each store as a warning


class SpoolCacheHarness(Harness):
    serves = ("SpoolCacheConnector",)

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        settings["kv_connector_extra_config"]["spoolcache_path"] = f"{worker.folder}/{worker.name}"
        # It stores chunks of at least 256 tokens, and a hunt's prompts are shorter than that.
        for module in USERS_OF_THE_CHUNK_SIZE:
            worker.replace(f"spoolcache.{module}:aligned_chunk_tokens", lambda block_size: 2 * block_size)
        # Each start would hash all of vLLM's files, which takes seconds.
        worker.replace("spoolcache.vllm.compat:_installed_package_sha256", lambda roots: "0" * 64)
        # It calls this for a model that takes only text, and does not start if it raises, as it then does.
        worker.replace("vllm.config:ModelConfig.get_multimodal_config", lambda model: model.multimodal_config)
