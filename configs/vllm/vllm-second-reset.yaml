version: 2
fails:
  title: With Offloading, a second cache reset during a store kills the engine
  severity: crash
  finding: crash/AssertionError-in-scheduler.reset_cache
  releases: ['0.31', '0.33']
  fixed_in: '0.34'
  needs: Offloading, and two resets while a store is under way.
  conditions: [OffloadingConnector, 'fault:reset']
  cause: The second reset asserts that no flush is pending (0.33's `offloading/scheduler.py:2406`).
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
