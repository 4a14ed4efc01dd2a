# Decode reads a dead prefill worker's block numbers from the worker that has taken its address.
# See docs/vllm-findings.md.
version: 2
fails:
  finding: content/wrong-load
  releases: ['0.36']
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 24, max_seqs: 1, steps_in_flight: 1}
transfer: {lease_s: 0.5, on_failure: fail}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1]  # it needs no read, and keeps decode busy until prefill is back
    max_tokens: 50
  - prompt_token_ids: [6, 4, 2, 3, 0, 6]
    max_tokens: 1
faults:
- {kind: kill, when: handoff, request: 1, worker: prefill}
groups:
- {kind: full}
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
