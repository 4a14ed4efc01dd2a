# LMCache's in-process connector. It needs the `lmcache` package, and vLLM 0.33.
# `kvrig run vllm-lmcache-in-process` runs it with faults; `kvrig hunt vllm-lmcache-in-process` searches.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 32}
transfer: {lease_s: 3}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: LMCacheConnectorV1Dynamic
      kv_connector_module_path: lmcache.integration.vllm.lmcache_connector_v1
      kv_role: kv_both
workload:
  synthetic: {requests: 16, prefix_tokens: 24, prefixes: 4, prompt_tokens: [2, 12], output_tokens: [2, 6]}
  concurrency: 2
faults:
  - {kind: abort, when: decode, rate: 0.3}
search:
  vary: [pool, policies, workload, faults, timing, options]
