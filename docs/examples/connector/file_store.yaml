# PYTHONPATH=docs/examples/connector kvrig hunt docs/examples/connector/file_store.yaml
version: 2
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 32}
vllm:
  harness: file_store_harness:FileStoreHarness
  kv_transfer_config:
    colocated: {kv_connector: FileStore, kv_connector_module_path: file_store, kv_role: kv_both}
workload:
  synthetic: {requests: 12, prefix_tokens: 24, prefixes: 4, prompt_tokens: [2, 12], output_tokens: [2, 6]}
  concurrency: 2
faults:
  - {kind: transfer_fail, rate: 0.3}
search:
  vary: [pool, policies, workload, faults, timing]
