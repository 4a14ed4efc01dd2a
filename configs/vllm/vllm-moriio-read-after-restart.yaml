# Decode reads a dead prefill worker's block numbers from the worker that has taken its address.
# See docs/vllm-findings.md.
version: 2
fails:
  finding: content/loaded-after-lease-ended
  releases: ['0.36']
runtime: sim
subject: vllm
model: tiny-dense
workers: {prefill: 2, decode: 2}
engine: {block_size: 2, blocks: 3, steps_in_flight: 1, prefix_cache: false}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1]
    max_tokens: 4
  - prompt_token_ids: [5, 4, 4, 1]
    max_tokens: 1
  - prompt_token_ids: [6, 4, 2, 3, 0, 6]
    max_tokens: 1
  - prompt_token_ids: [4, 1, 2]
    max_tokens: 1
  concurrency: 3
faults:
- {kind: kill, when: handoff, request: 2, worker: prefill}
- {kind: kill, when: prefill, request: 3}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MoRIIOConnector
      kv_connector_extra_config: {read_mode: true}
      kv_role: kv_producer
    decode:
      kv_connector: MoRIIOConnector
      kv_connector_extra_config: {read_mode: true}
      kv_role: kv_consumer
