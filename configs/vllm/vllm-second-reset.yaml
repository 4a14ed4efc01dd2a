# A second reset, while the first one's flush is pending, kills the engine. See docs/vllm-findings.md.
version: 2
fails:
  finding: crash/AssertionError-in-scheduler.reset_cache
  releases: ['0.31', '0.33']
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
workers: {colocated: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 32, steps_in_flight: 1}
transfer: {lease_s: 0.5}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: OffloadingConnector
      kv_role: kv_both
      kv_connector_extra_config: {cpu_bytes_to_use: 1048576}
workload:
  requests:
  - prompt_token_ids: [0, 1, 4, 3, 3, 5, 3, 2, 3, 0, 5, 5, 1]
    max_tokens: 8
    at_ms: 0
faults:
- {kind: stall, when: queued, request: 0, target: transfer}
- {kind: reset, when: decode, request: 0, after: 1}
- {kind: reset, when: decode, request: 0, after: 1}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
