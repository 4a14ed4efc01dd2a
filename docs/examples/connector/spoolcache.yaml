# PYTHONPATH=docs/examples/connector kvrig hunt docs/examples/connector/spoolcache.yaml
version: 2
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 8}  # it stores only between the steps of a prompt
vllm:
  harness: spoolcache_harness:SpoolCacheHarness
  kv_transfer_config:
    colocated:
      kv_connector: SpoolCacheConnector
      kv_connector_module_path: spoolcache.vllm.connector
      kv_role: kv_both
workload:
  synthetic: {requests: 8, prefix_tokens: 24, prefixes: 4, prompt_tokens: [2, 12], output_tokens: [2, 6]}
  concurrency: 2
  passes: 2
faults:
  - {kind: abort, when: decode, rate: 0.3}
search:
  vary: [pool, policies, workload, faults, timing]
