# A write's timeout is reported for a request that never waited for it. See docs/vllm-findings.md.
version: 2
fails:
  finding: crash/AssertionError-in-scheduler._update_from_kv_xfer_finished
  releases: ['0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-moe
capture_experts: true
groups:
- {kind: full}
workers: {prefill: 1, decode: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 32}
transfer: {lease_s: 0.5}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [5]
    max_tokens: 4
    wants_experts: false
faults:
- {kind: pause, when: queued, request: 0, worker: decode, ms: 1500}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
