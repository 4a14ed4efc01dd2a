# A load that is reported again, after its request has ended, kills the engine. See docs/vllm-findings.md.
version: 2
fails:
  finding: crash/AssertionError-in-scheduler._update_from_kv_xfer_finished
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
engine: {block_size: 4, blocks: 6, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1]
    max_tokens: 3
faults:
- {kind: duplicate, when: decode, request: 0, target: completion, breaks_contract: true}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
